import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from drafthead.kernels import ops
from drafthead.kernels.modes import INVARIANT
from drafthead.kernels.structs import KVSpan
from tests.helpers import DEVICE, needs_gpu
from tests.kernels.compare import (
    assert_near,
    assert_same_gradients,
    every_dtype,
    fused,
    randn,
    twin,
)


def random_tree(batch, nodes):
    """The mask of trees no deeper than 8."""
    mask = torch.eye(nodes, dtype=torch.bool).repeat(batch, 1, 1)
    for tree in mask:
        for node in range(1, nodes):
            shallow = (tree[:node].sum(1) <= 8).nonzero()[-3:, 0]
            tree[node] |= tree[shallow[torch.randint(len(shallow), ())]]
    return mask.to(DEVICE)


@every_dtype
@pytest.mark.parametrize(
    ("nodes", "heads", "kv_heads", "size", "slots", "lengths", "layout"),
    [
        (1, 9, 3, 64, 300, [299, 0], "dense"),
        (13, 4, 2, 10, 160, [3, 140], "sliced"),
        (64, 2, 1, 128, 100, [36], "gapped"),
        (70, 1, 1, 16, 100, [9], "dense"),
        (3, 4, 4, 16, 100, [70, *range(7)], "dense"),  # a batch gets smaller KV tiles
        (5, 2, 1, 64, 2100, [2090, 1], "dense"),  # split over the context, with empty splits
        (10, 3, 1, 64, 700, [650], "dense"),  # split, with 17 to 32 queries for a KV head
        *[
            pytest.param(*case, "dense", marks=needs_gpu)
            for case in [
                (64, 16, 4, 128, 1024, [700]),
                (128, 32, 32, 64, 512, [300]),
                (64, 16, 4, 128, 5120, [5000]),
                (8, 9, 3, 64, 5120, [5000, 9]),
                (4, 32, 32, 64, 384, [300] * 8),
                (4, 32, 8, 128, 384, [300] * 20),
            ]
        ],
    ],
)
def test_tree_attention_agrees_with_its_twin(
    dtype, nodes, heads, kv_heads, size, slots, lengths, layout
):
    batch = len(lengths)
    q = randn(batch, nodes, heads, size, dtype=dtype, layout=layout)
    keys, values = randn(2, batch, kv_heads, slots, size, dtype=dtype, layout=layout)
    mask, verified = random_tree(batch, nodes), torch.tensor(lengths, device=DEVICE)
    span = fused(ops.tree_kv_span, mask, verified, 8)
    assert all(map(torch.equal, span[::2], twin(ops.tree_kv_span, mask, verified, 8)[::2]))
    attends = (torch.arange(slots, device=DEVICE) < verified[:, None, None]).repeat(1, nodes, 1)
    for row, length in enumerate(lengths):
        attends[row, :, length : length + nodes] = mask[row]
    wide = (x.float().contiguous() for x in (q.transpose(1, 2), keys, values))
    want = scaled_dot_product_attention(*wide, attends[:, None], enable_gqa=True).transpose(1, 2)
    for run in (fused, twin):
        assert_near(run(ops.tree_attention, q, keys, values, span), want, dtype)
    masked = span._replace(tree_mask=mask)
    assert_near(fused(ops.tree_attention, q, keys, values, masked), want, dtype)


@every_dtype
@pytest.mark.usefixtures("ordered_sums")
@pytest.mark.parametrize("backend", ["triton", *["twins"] * (DEVICE.type == "cpu")])
@pytest.mark.parametrize("length", [0, 30, 155, 1050])
def test_an_invariant_node_gets_the_bits_of_plain_decoding(dtype, backend, length):
    """Also in a cache of another size, which is split differently."""
    nodes, verified = 11, torch.tensor([length], device=DEVICE)
    q, cache = randn(1, nodes, 3, 64, dtype=dtype), randn(2, 1, 1, 2100, 64, dtype=dtype)
    mask = random_tree(1, nodes)
    with ops.using(backend), INVARIANT.on():
        together = ops.tree_attention(q, *cache, ops.tree_kv_span(mask, verified, 32))
        for node in (0, 5, 6, 7, 10):
            path = mask[0, node].nonzero()[:, 0]
            plain = cache[..., : length + 40, :].clone()
            plain[..., length : length + len(path), :] = cache[..., length + path, :]
            span = ops.tree_kv_span(mask[:, :1, :1], verified + len(path) - 1, 32)
            alone = ops.tree_attention(q[:, node, None], *plain, span)
            assert torch.equal(alone[0, 0], together[0, node])


@every_dtype
@pytest.mark.parametrize("copies", [1, 12])  # the second is large enough for the wide tiles
def test_packed_sequences_attend_as_they_would_alone(dtype, copies):
    lengths = [1, 70, 19]
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in lengths]).expand(copies, -1)
    q = randn(copies, 90, 4, 16, dtype=dtype)
    keys, values = randn(2, copies, 2, 90, 16, dtype=dtype)
    pieces = (x.float().split(lengths, dim=2) for x in (q.transpose(1, 2), keys, values))
    attend = scaled_dot_product_attention
    alone = [attend(*qkv, is_causal=True, enable_gqa=True) for qkv in zip(*pieces, strict=True)]
    for run in (fused, twin):
        got = run(ops.tree_attention, q, keys, values, KVSpan.causal(positions))
        assert_near(got, torch.cat(alone, dim=2).transpose(1, 2), dtype)


@every_dtype
@pytest.mark.parametrize(("heads", "kv_heads", "size", "num_extra"), [(2, 2, 64, 0), (4, 2, 10, 3)])
def test_attentions_gradients_agree_with_the_twin(dtype, heads, kv_heads, size, num_extra):
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in (70, 1, 79)]).expand(2, -1)
    queries = torch.randperm(150, device=DEVICE)[:90].sort().values
    span = KVSpan(*(x[:, queries] for x in KVSpan.causal(positions)[:2]))
    inputs = [randn(2, 90, heads, size, dtype=dtype, layout="sliced")]
    inputs += list(randn(2, 2, kv_heads, 150, size, dtype=dtype))
    inputs += [randn(2, 90, num_extra, 2, kv_heads, size, dtype=dtype)] * bool(num_extra)

    def attend(q, keys, values, extra_kv=None):
        return ops.tree_attention(q, keys, values, span, extra_kv)

    assert_same_gradients(attend, inputs, (), dtype)


def test_extra_keys_count_once_when_the_context_is_split():
    q, (keys, values) = randn(1, 2, 2, 16), randn(2, 1, 1, 2100, 16)
    extra_kv = randn(1, 2, 5, 2, 1, 16)
    args = (q, keys, values, KVSpan(torch.tensor([[9, 9]], device=DEVICE)), extra_kv)
    assert_near(fused(ops.tree_attention, *args), twin(ops.tree_attention, *args), torch.float32)


@every_dtype
def test_wide_heads_agree_with_the_twin_in_the_tiles_of_a_small_gpu(dtype, monkeypatch):
    from drafthead.kernels.fused.attention import backward, tree_attention

    for module in (tree_attention, backward):
        monkeypatch.setattr(module, "shared_memory", lambda device: 99 << 10)
    monkeypatch.setattr(tree_attention, "NUM_SMS", 0)  # so that a small problem gets large tiles
    q, (keys, values) = randn(1, 20, 2, 144, dtype=dtype), randn(2, 1, 1, 60, 144, dtype=dtype)
    span = fused(ops.tree_kv_span, random_tree(1, 20), torch.tensor([40], device=DEVICE), 8)
    args = (q, keys, values, span)
    assert_near(fused(ops.tree_attention, *args), twin(ops.tree_attention, *args), dtype)
    causal = KVSpan(torch.arange(41, 61, device=DEVICE)[None])
    assert_same_gradients(ops.tree_attention, [q, keys, values], (causal,), dtype)
