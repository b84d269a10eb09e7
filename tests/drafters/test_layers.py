from dataclasses import replace

import pytest
import torch

from drafthead import InputError
from drafthead.drafters import layers
from drafthead.drafters.layers import feature_layers
from drafthead.models.cache import KVCache
from tests.helpers import random_head


def test_a_head_attends_as_far_back_in_training_as_in_decoding():
    keys, positions = torch.randn(1, 7, 1, 4), torch.tensor([[0, 1, 2, 3, 4, 0, 1]])
    end, first = layers.causal_span(positions, None, window=3)
    assert (end - first).tolist() == [[1, 2, 3, 3, 3, 1, 2]]
    span = layers.causal_span(positions[:, :5], KVCache.empty(1, 1, 4, 1, 8, keys), window=3)
    assert [x.tolist() for x in span] == [end[:, :5].tolist(), first[:, :5].tolist()]


def test_a_frozen_copy_is_not_frozen_again_or_saved(tiny, tmp_path):
    head = random_head(tiny, "redrafter_attn", train_output=True)
    head.options["width"] = 0  # so that its output is merged, as a narrow head's is
    once = head.for_decoding(tiny.model)
    assert once.frozen_bias is not None
    assert torch.equal(once.for_decoding(tiny.model).output(0), once.output(0))
    with pytest.raises(InputError, match="cannot be saved"):
        once.save_pretrained(tmp_path / "head")
    assert not (tmp_path / "head" / "model.safetensors").exists()


def test_a_merged_output_gives_the_same_probabilities(tiny):
    head = random_head(tiny, "redrafter_attn")
    head.options["width"] = 0
    frozen, s = head.for_decoding(tiny.model), torch.randn(3, 64, device=tiny.model.device)
    want = (head.to_hidden(s) @ head.output(0).T).log_softmax(-1)
    got = (s @ frozen.output(0).T + frozen.frozen_bias).log_softmax(-1)
    torch.testing.assert_close(got, want)


def test_each_output_matrix_is_rounded_once_unless_the_head_works_it_out(tiny, monkeypatch):
    shared, medusa = (
        random_head(tiny, kind).for_decoding(tiny.model) for kind in ("redrafter_attn", "medusa")
    )
    assert shared.drafting_output(0) is shared.output(0)  # fp32 is left as it is
    shared._int8_outputs, medusa._int8_outputs = {}, {}
    assert shared.drafting_output(0) is shared.drafting_output(3)
    for depth in range(medusa.max_depth):
        error = medusa.drafting_output(depth).dequantize() - medusa.output(depth)
        assert error.norm() < 0.01 * medusa.output(depth).norm()
    monkeypatch.setattr(shared, "output", lambda depth: depth * shared.lm_head)
    assert torch.equal(shared.drafting_output(2), 2 * shared.lm_head)


def test_a_number_of_feature_layers_is_spread_up_to_the_last(tiny):
    def chosen(count, given):
        return feature_layers(replace(tiny.model.spec, num_layers=count), given, from_top=3)

    assert chosen(30, 4) == [2, 11, 20, 29]
    assert chosen(30, 1) == [29]
    assert chosen(4, 9) == [2, 3]
