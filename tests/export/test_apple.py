import pytest
import torch

from drafthead import Decoder, InputError, load_head
from tests.helpers import editing_config, editing_tensors, save_apple_head


@pytest.mark.parametrize(
    ("exit_dim", "layers", "rnn"), [(64, 2, True), (80, 1, False), (64, 11, True), (80, 0, True)]
)
def test_each_of_apples_tensors_goes_to_its_place(tmp_path, exit_dim, layers, rnn):
    tensors = save_apple_head(tmp_path, exit_dim, layers, rnn)
    head = load_head(tmp_path)
    assert torch.equal(head.output(0), tensors.pop(f"lm_head.{layers}.weight"))
    for i, block in enumerate(head.blocks):
        assert torch.equal(block.weight, tensors.pop(f"lm_head.{i}.linear.weight"))
        assert torch.equal(block.bias, tensors.pop(f"lm_head.{i}.linear.bias"))
    assert all(torch.equal(head.get_parameter(name), t) for name, t in tensors.items())
    assert (head.rnn, head.token_ids) == (rnn, None)


def test_a_head_that_names_no_base_model_runs_on_any_of_its_sizes(tiny, tmp_path):
    save_apple_head(tmp_path)
    with editing_config(tmp_path) as config:
        config["num_lookback_tokens"] = 3  # in some of Apple's configs, and unused
    decoders = Decoder(tiny, load_head(tmp_path), {"nodes": 16}), Decoder(tiny)
    ours, plain = (decoder.generate("hello", max_new_tokens=12) for decoder in decoders)
    assert ours.token_ids == plain.token_ids


def test_a_head_of_other_sizes_is_refused(tiny, tmp_path):
    save_apple_head(tmp_path, hidden=16)
    with pytest.raises(InputError, match="hidden_size 16"):
        Decoder(tiny, load_head(tmp_path))


def test_a_missing_key_is_named(tmp_path):
    save_apple_head(tmp_path)
    with editing_config(tmp_path) as config:
        del config["exit_dim"]
    with pytest.raises(InputError, match="lacks the key 'exit_dim'"):
        load_head(tmp_path)


def test_a_missing_tensor_is_named(tmp_path):
    save_apple_head(tmp_path)
    with editing_tensors(tmp_path) as tensors:
        del tensors["rnn_w.weight"]
    with pytest.raises(InputError, match=r"lacks the tensor rnn_w\.weight"):
        load_head(tmp_path)


def test_tensors_that_the_config_leaves_unused_are_refused(tmp_path):
    save_apple_head(tmp_path)
    with editing_config(tmp_path) as config:
        config["rnn"] = False
    with pytest.raises(InputError, match=r"rnn_u\.weight"):
        load_head(tmp_path)
