"""Gated DeltaNet's ops. Kernels and twins are both compared with one token at a time."""

import pytest
import torch
import torch.nn.functional as F

from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS
from drafthead.kernels.structs import Norm
from tests.helpers import DEVICE
from tests.kernels.compare import assert_near, every_backend, every_dtype, fused, randn, twin

# Value heads, key heads, K and V. A GPU also has Qwen3.5's.
SIZES = [(2, 1, 12, 20), *[(4, 2, 128, 128)] * (DEVICE.type == "cuda")]
every_size = pytest.mark.parametrize("sizes", SIZES, ids=str)


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def random_inputs(sizes, batch, nodes, dtype):
    """Keys have much in common, as real ones do, which makes the triangular system matter."""
    heads, key_heads, k, v = sizes
    qkv = randn(batch, nodes, 2 * key_heads * k + heads * v, dtype=dtype) + 0.5
    gates = randn(batch, nodes, 2 * heads, dtype=dtype, layout="sliced")
    decay = torch.stack([torch.logspace(-2, 0, heads), torch.linspace(-4, 0, heads)]).to(DEVICE)
    return qkv, gates, decay, randn(batch, heads, k, v)


def recur(qkv, gates, decay, state):
    """One token's output, and the next state [heads, K, V]."""
    heads, k_dim, v_dim = state.shape
    qk, v = qkv.float().tensor_split([-heads * v_dim])
    qk = F.normalize(qk.view(2, -1, 1, k_dim), dim=-1)
    q, k = qk.repeat_interleave(heads // qk.shape[1], 1)
    b, a = gates.float().view(2, heads, 1, 1)
    state = state * torch.exp(-decay[0].view_as(a) * F.softplus(a + decay[1].view_as(a)))
    state = state + k.mT @ (b.sigmoid() * (v.view(heads, 1, -1) - k @ state))
    return (q @ state)[:, 0] / k_dim**0.5, state


def random_paths(nodes):
    paths = [[0]]
    for node in range(1, nodes):
        parents = [path for path in paths if len(path) < 8]
        paths.append([*parents[torch.randint(len(parents), ())], node])
    return paths


def mask_of(trees):
    return tensor([[[j in path for j in range(len(tree))] for path in tree] for tree in trees])


@every_backend
@every_dtype
@every_size
def test_a_chunk_continues_restarts_and_ignores_its_padding(backend, dtype, sizes):
    qkv, gates, decay, state = random_inputs(sizes, 3, 70, dtype)
    packed = [*range(5), 0, *range(26), *range(38)]  # one restart is at the start of a tile
    positions, counts = tensor([[*range(9, 79)], packed, [*range(3, 73)]]), [67, 70, 0]
    state[1] = torch.nan
    before = state.clone()
    with ops.using(backend), FROZEN_WEIGHTS.on():
        out = ops.chunk_delta_rule(qkv, gates, decay, state, positions, tensor(counts))
    for seq in range(2):
        own, want = before[seq], []
        for at, position in enumerate(positions[seq, : counts[seq]].tolist()):
            own = own if position else torch.zeros_like(own)
            found, own = recur(qkv[seq, at], gates[seq, at], decay, own)
            want.append(found)
        assert_near(out[seq, : counts[seq]], torch.stack(want), dtype)
        assert_near(state[seq], own, dtype)
    assert torch.equal(state[2], before[2])
    assert out.isfinite().all()


@every_backend
@every_dtype
@every_size
@pytest.mark.parametrize("nodes", [1, 13, 70, *[64] * (DEVICE.type == "cuda")])
def test_each_node_gets_its_paths_output_and_a_path_commits(backend, dtype, sizes, nodes):
    """Two sequences, whose commit is taken as two layers of each."""
    qkv, gates, decay, state = random_inputs(sizes, 2, nodes, dtype)
    trees, before = [random_paths(nodes) for _ in range(2)], state.clone()
    updates, log_decays = randn(2, sizes[0], nodes, sizes[3]), randn(2, sizes[0], nodes)
    paths = [max(tree, key=len) for tree in trees]
    path, counts = tensor([p + p[-1:] * (8 - len(p)) for p in paths]), [len(paths[0]), nodes > 1]
    with ops.using(backend), FROZEN_WEIGHTS.on():
        out = ops.tree_delta_rule(qkv, gates, decay, state, mask_of(trees), updates, log_decays)
        layers = [torch.stack([x * 0, x]) for x in (state, qkv, updates, log_decays)]
        ops.commit_delta_rule(*layers, path, tensor(counts))
    assert torch.equal(state, before)
    assert not layers[0][0].any()
    for seq, tree in enumerate(trees):
        want, states = [], {(): state[seq]}
        for node, own in enumerate(map(tuple, tree)):
            found, states[own] = recur(qkv[seq, node], gates[seq, node], decay, states[own[:-1]])
            want.append(found)
        assert_near(out[seq], torch.stack(want), dtype)
        assert_near(layers[0][1, seq], states[tuple(paths[seq][: counts[seq]])], dtype)


@every_backend
@every_dtype
def test_the_convolution_reads_a_prefill_a_committed_path_and_ancestors(backend, dtype):
    channels, lengths, tree = 1040, tensor([0, 0]), [[0], [0, 1], [0, 2], [0, 2, 3], [0, 2, 3, 4]]
    taps, window = randn(4, channels, dtype=dtype), randn(2, 4, channels, dtype=dtype) * torch.nan
    texts, mask = [[], []], mask_of([tree, tree])
    for is_tree, counts in ((False, [5, 1]), (True, [4, 0]), (True, [1, 2]), (False, [0, 0])):
        x = randn(2, 5, channels, dtype=dtype, layout="sliced")
        paths = tree if is_tree else [list(range(node + 1)) for node in range(5)]
        positions = lengths[:, None] + tensor([len(path) - 1 for path in paths])
        recent = twin(ops.tree_kv_span, mask, lengths, 8).recent if is_tree else None
        out, path = torch.empty_like(x.contiguous()), tensor([paths[-1]] * 2) if is_tree else None
        with ops.using(backend), FROZEN_WEIGHTS.on():
            ops.causal_conv(x, taps, window, lengths, positions, recent, out)
            lengths = lengths + tensor(counts)
            ops.commit_conv(window[None], x[None], lengths, tensor(counts), path)
        for seq, text in enumerate(texts):
            inputs = [F.pad(torch.stack([*text, *x[seq, p]]), (0, 0, 3, 0))[-4:] for p in paths]
            assert_near(out[seq], F.silu((torch.stack(inputs) * taps.float()).sum(1)), dtype)
            text += x[seq, paths[-1][: counts[seq]]]


@every_dtype
@pytest.mark.parametrize("normed", [False, True])
def test_gate_heads(dtype, normed):
    x, gate = randn(2, 3, 9, 72, dtype=dtype), randn(2, 3, 648, dtype=dtype, layout="sliced")
    args = x, gate, Norm(randn(72), 1e-3) if normed else None
    assert_near(fused(ops.gate_heads, *args), twin(ops.gate_heads, *args), dtype)
