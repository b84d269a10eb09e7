import pytest
import torch

from drafthead import Decoder, InputError, load_head
from drafthead.models.loading.pretrained import load_pretrained
from tests.export.exporting import config_of, draft_logits, export
from tests.helpers import (
    editing_config,
    editing_tensors,
    random_head,
    random_prompts,
    save_apple_head,
    without_stops,
)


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


def with_draft_vocabulary(head, size):
    """A trained head, cut down to some of its output rows."""
    cut = type(head)(head.base, **head.options | {"draft_vocab_size": size})
    ids = torch.randperm(head.base.vocab_size)[:size]
    rows = {"token_ids": ids, "lm_head.weight": head.output(0)[ids]}
    cut.load_state_dict(head.state_dict() | rows)
    return cut


@pytest.mark.parametrize(("exit_dim", "layers", "rnn"), [(64, 11, True), (80, 0, False)])
def test_a_head_of_apples_comes_back_as_it_was(tmp_path, exit_dim, layers, rnn):
    from safetensors.torch import load_file

    tensors = save_apple_head(tmp_path / "theirs", exit_dim, layers, rnn)
    out, _ = export(tmp_path, "apple", "head=theirs")
    torch.testing.assert_close(load_file(out / "model.safetensors"), tensors, rtol=0, atol=0)
    assert config_of(tmp_path / "theirs").items() <= config_of(out).items()


@pytest.mark.parametrize(("exit_dim", "dtype"), [(64, "float32"), (40, "float32"), (80, "float16")])
def test_a_draft_vocabulary_keeps_its_probabilities(tiny, tmp_path, exit_dim, dtype):
    head = random_head(tiny, exit_dim=exit_dim, draft_vocab_size=20)
    out, _ = export(tmp_path, "apple", f"dtype={dtype}", head=head)
    inputs = torch.randn(5, 32), torch.randn(7, 32)
    ours, theirs = (draft_logits(h, *inputs).softmax(-1) for h in (head, load_head(out)))
    torch.testing.assert_close(theirs, ours, rtol=1e-5 if dtype == "float32" else 5e-3, atol=0)


@pytest.mark.parametrize("draft_vocab_size", [None, 40])
def test_apples_code_decodes_with_it_in_as_many_steps(
    tiny_folder, trained_head, tmp_path, monkeypatch, draft_vocab_size
):
    apple = pytest.importorskip("recurrent_drafting")
    from safetensors.torch import load_file
    from transformers import LlamaConfig

    head = with_draft_vocabulary(trained_head, draft_vocab_size) if draft_vocab_size else None
    out, _ = export(tmp_path, "apple", head=head or trained_head)

    # Their code is for transformers 4.
    drafter_class, llama = apple.modeling_drafter.Drafter, apple.modeling_llama.LlamaForCausalLM
    monkeypatch.setattr(drafter_class, "all_tied_weights_keys", {}, raising=False)
    monkeypatch.setattr(llama, "_tied_weights_keys", {})
    config = LlamaConfig.from_pretrained(tiny_folder)
    config.rope_theta = config.rope_parameters["rope_theta"]
    model = llama(config)
    model.load_state_dict(model.state_dict() | load_file(tiny_folder / "model.safetensors"))
    drafter, loading = drafter_class.from_pretrained(out, output_loading_info=True)
    assert not any(loading.values())

    theirs = apple.recurrent_drafting
    base = without_stops(load_pretrained(tiny_folder, "float32", "cpu"))
    decoder = Decoder(base, load_head(tmp_path / "head"), {"kind": "beam", "width": 4, "depth": 3})
    for prompt in random_prompts(4, 4, 4, 9):
        steps = list(
            theirs.RecurrentDrafting(model, drafter).generate(
                apple.stats.Ledger(),
                torch.tensor([prompt]),
                len(prompt) + 32,
                apple.modeling_drafter.BeamShape(4, 4),  # its length counts the root
                theirs.SamplingArgs(1.0, greedy=True),
                theirs.SpecialTokens(pad=-1, eos=None),
            )
        )
        (ours,) = decoder.generate([prompt], max_new_tokens=32)
        assert (steps[-1][0, len(prompt) :].tolist(), len(steps)) == (ours.token_ids, ours.steps)
        assert ours.steps < 31
