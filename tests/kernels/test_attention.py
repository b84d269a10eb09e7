import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.structs import Visible
from tests.helpers import DEVICE
from tests.kernels.compare import (
    assert_near,
    assert_same_gradients,
    every_dtype,
    fused,
    randn,
    twin,
)


@every_dtype
@pytest.mark.parametrize(
    ("nodes", "heads", "kv_heads", "size", "slots", "lengths", "layout"),
    [
        (1, 9, 3, 64, 300, [299, 0], "dense"),
        (13, 4, 2, 10, 160, [3, 140], "sliced"),
        (64, 2, 1, 128, 100, [36], "gapped"),
        (70, 1, 1, 16, 100, [9], "dense"),
        (5, 2, 1, 64, 2100, [2090, 1], "dense"),  # split over the context, with empty splits
    ],
)
def test_tree_attention_agrees_with_its_twin(
    dtype, nodes, heads, kv_heads, size, slots, lengths, layout
):
    batch = len(lengths)
    q = randn(batch, nodes, heads, size, dtype=dtype, layout=layout)
    keys, values = randn(2, batch, kv_heads, slots, size, dtype=dtype, layout=layout)
    mask = (randn(batch, nodes, nodes) > 0).tril() | torch.eye(nodes, device=DEVICE).bool()
    end = torch.tensor(lengths, device=DEVICE)[:, None].expand(-1, nodes)
    window = end - torch.arange(nodes, device=DEVICE) - 20 if layout == "sliced" else None
    args = (q, keys, values, Visible(end, None if window is None else window.clamp(min=0), mask))
    assert_near(fused(ops.tree_attention, *args), twin(ops.tree_attention, *args), dtype)


@every_dtype
@pytest.mark.parametrize("copies", [1, 12])  # the second is large enough for the wide tiles
def test_packed_sequences_attend_as_they_would_alone(dtype, copies):
    lengths = [1, 70, 19]
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in lengths]).expand(copies, -1)
    q = randn(copies, 90, 4, 16, dtype=dtype)
    keys, values = randn(2, copies, 2, 90, 16, dtype=dtype)
    pieces = (x.float().split(lengths, dim=2) for x in (q.transpose(1, 2), keys, values))
    attend = torch.nn.functional.scaled_dot_product_attention
    alone = [attend(*qkv, is_causal=True, enable_gqa=True) for qkv in zip(*pieces, strict=True)]
    for run in (fused, twin):
        got = run(ops.tree_attention, q, keys, values, Visible.causal(positions))
        assert_near(got, torch.cat(alone, dim=2).transpose(1, 2), dtype)


@every_dtype
@pytest.mark.parametrize(("heads", "kv_heads", "size", "owned"), [(2, 2, 64, 0), (4, 2, 10, 3)])
def test_attentions_gradients_agree_with_the_twin(dtype, heads, kv_heads, size, owned):
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in (70, 1, 79)]).expand(2, -1)
    asking = torch.randperm(150, device=DEVICE)[:90].sort().values
    visible = Visible(*(x[:, asking] for x in Visible.causal(positions)[:2]))
    inputs = [randn(2, 90, heads, size, dtype=dtype, layout="sliced")]
    inputs += list(randn(2, 2, kv_heads, 150, size, dtype=dtype))
    inputs += [randn(2, 90, owned, 2, kv_heads, size, dtype=dtype)] * bool(owned)

    def attend(q, keys, values, own=None):
        return ops.tree_attention(q, keys, values, visible, own)

    assert_same_gradients(attend, inputs, (), dtype)


def test_own_keys_count_once_when_the_context_is_split():
    q, (keys, values), own = randn(1, 2, 2, 16), randn(2, 1, 1, 2100, 16), randn(1, 2, 5, 2, 1, 16)
    args = (q, keys, values, Visible(torch.tensor([[9, 9]], device=DEVICE)), own)
    assert_near(fused(ops.tree_attention, *args), twin(ops.tree_attention, *args), torch.float32)
