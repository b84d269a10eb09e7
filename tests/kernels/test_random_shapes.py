"""Kernels against twins on seeded random shapes."""

import math
import random

import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS
from drafthead.kernels.structs import (
    Candidates,
    History,
    KVSpan,
    Noise,
    Norm,
    Sequences,
    Teacher,
    Truncation,
)
from drafthead.models.cache import sliding_span
from tests.effort import EFFORT
from tests.helpers import DEVICE
from tests.kernels.compare import (
    DTYPES,
    assert_near,
    assert_same_gradients,
    fused,
    randint,
    randn,
    twin,
)

EXACT = {"atol": 0, "rtol": 0}


class Draw(random.Random):
    def size(self, most, least=1):
        """Often at or beside a power of two, where a block ends."""
        edges = [2**n + off for n in range(14) for off in (-1, 0, 1) if least <= 2**n + off <= most]
        return self.choice(edges) if self.random() < 0.6 else self.randint(least, most)

    def tensor(self, *shape, **options):
        return randn(*shape, layout=self.choice(["dense", "sliced", "gapped"]), **options)


@pytest.fixture(params=range(2 * EFFORT))
def draw(request):
    draw = Draw(request.node.name)
    torch.manual_seed(draw.getrandbits(32))
    return draw


def random_pool(draw, batch, size, depth):
    """Candidates no deeper than `depth`, with tied scores, some at -inf with their children."""
    rows = []
    for _ in range(batch):
        nodes = [(0, 0, 0.0, 0)]  # token, parent, score, depth
        for _ in range(1, size):
            parent = draw.choice([i for i, node in enumerate(nodes) if node[3] < depth][-3:])
            token = sum(node[1] == parent for node in nodes[1:])  # unlike its siblings'
            cost = draw.choice([0, 0.5, 1]) if draw.random() < 0.97 else math.inf
            nodes.append((token, parent, nodes[parent][2] - cost, nodes[parent][3] + 1))
        rows.append(nodes)
    tokens, parents, scores, _ = torch.tensor(rows, device=DEVICE).permute(2, 0, 1).contiguous()
    return Candidates(tokens.long(), parents.long(), scores)


def test_a_linear_layer_agrees_with_its_twin(draw):
    dtype, activation = draw.choice(DTYPES), draw.choice([None, "gelu", "silu", "swiglu"])
    rows, inputs, width = draw.size(70), draw.size(300), draw.size(70, 7)
    outputs = width * (1 + (activation == "swiglu"))
    norm = draw.choice([None, Norm(None, 1e-5)])
    args = (
        draw.tensor(1, rows, inputs, dtype=dtype),
        draw.tensor(outputs, inputs, dtype=dtype, scale=inputs**-0.5),
        draw.choice([None, draw.tensor(outputs, dtype=dtype)]),
        draw.choice([None, draw.tensor(1, rows, width, dtype=dtype)]),
    )

    def layer(x, weight, bias, residual):
        return ops.linear(x, weight, bias, norm=norm, activation=activation, residual=residual)

    with FROZEN_WEIGHTS.on(draw.random() < 0.5):
        assert_near(fused(layer, *args), twin(layer, *args), dtype)


def test_a_heads_layers_and_their_gradients_agree_with_the_twins(draw):
    dtype, rows, width = draw.choice(DTYPES), draw.size(70), draw.size(100, 7)
    x, state = (draw.tensor(1, rows, width, dtype=dtype) for _ in range(2))
    u, w = (draw.tensor(width, width, dtype=dtype, scale=width**-0.5) for _ in range(2))
    vector = draw.tensor(width, dtype=dtype)
    assert_same_gradients(ops.rms_norm, (x, vector), (1e-5,), dtype)
    assert_same_gradients(ops.res_block, (x, u, vector), (), dtype)
    assert_same_gradients(ops.rnn_cell, (x, state, u, w, vector), (), dtype)


def test_projecting_into_the_cache_agrees_with_the_twin(draw):
    dtype, batch, nodes, hidden = draw.choice(DTYPES), draw.size(3), draw.size(20), draw.size(90)
    kv_heads, size = draw.size(2), 2 * draw.size(40)
    width = kv_heads * (2 + draw.size(3)) * size
    x, weight = (draw.tensor(*s, hidden, dtype=dtype) for s in ((batch, nodes), (width,)))
    angles, lengths = randn(batch, nodes, size // 2), randint(6, batch)
    cache = draw.tensor(2, batch, kv_heads, nodes + 5, size, dtype=dtype)
    wanted = cache.float().clone()

    def into(cache):
        cos_sin = angles.cos(), angles.sin()
        return lambda *a: ops.qkv_rope_cache(*a, None, Norm(None, 1e-5), cos_sin, cache, lengths)

    assert_near(fused(into(cache), x, weight), twin(into(wanted), x, weight), dtype)
    assert_near(cache, wanted, dtype)


def test_attention_over_a_tree_agrees_with_its_twin(draw):
    dtype, batch, nodes = draw.choice(DTYPES), draw.size(2), draw.size(40)
    kv_heads, size, length = draw.size(2), draw.size(96, 2), draw.size(1100)
    window = draw.choice([8, 16, 32])
    tree = twin(ops.select_tree, random_pool(draw, batch, nodes, window), nodes, window)
    lengths = torch.tensor([length, draw.randint(0, length)][:batch], device=DEVICE)
    span = fused(ops.tree_kv_span, tree.mask, lengths, window)
    torch.testing.assert_close(span[::2], twin(ops.tree_kv_span, tree.mask, lengths, window)[::2])
    if draw.random() < 0.5:
        span = sliding_span(span, draw.size(200), lengths[:, None] + tree.depths)
    q = draw.tensor(batch, nodes, kv_heads * draw.size(4), size, dtype=dtype)
    args = (q, *draw.tensor(2, batch, kv_heads, length + nodes, size, dtype=dtype), span)
    assert_near(fused(ops.tree_attention, *args), twin(ops.tree_attention, *args), dtype)


def test_attention_over_packed_sequences_and_its_gradients_agree_with_the_twin(draw):
    dtype, kv_heads, size = draw.choice(DTYPES), draw.size(2), draw.size(64, 2)
    lengths = [draw.size(70, 5), *(draw.size(40) for _ in range(draw.randrange(3)))]
    draw.shuffle(lengths)
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in lengths])[None]
    span, count = KVSpan.causal(positions), sum(lengths)
    if draw.random() < 0.5:
        span = sliding_span(span, draw.size(70, 3), positions)
    q = draw.tensor(1, count, kv_heads * draw.size(3), size, dtype=dtype)
    keys, values = draw.tensor(2, 1, kv_heads, count, size, dtype=dtype)
    assert_same_gradients(ops.tree_attention, (q, keys, values), (span,), dtype)


def test_the_loss_and_its_gradients_agree_with_the_twin(draw):
    dtype, rows, width = draw.choice(DTYPES), draw.size(12, 3), draw.size(40, 3)
    vocab = draw.size(9000, 3)
    x = draw.tensor(rows, width, dtype=dtype)
    weight = draw.tensor(vocab, width, dtype=dtype, scale=width**-0.5)
    teacher = Teacher(draw.tensor(rows, vocab, dtype=dtype, scale=2), lambda logits: logits)
    rest = draw.choice([randint(vocab, rows), teacher]), torch.rand(rows, device=DEVICE)
    assert_same_gradients(ops.vocab_loss, (x, weight), rest, dtype)


def test_top_tokens_and_the_threshold_agree_with_the_twins(draw):
    batch, nodes, vocab = draw.size(2), draw.size(3), draw.size(5000)
    k, logits = draw.size(min(vocab, 64)), draw.tensor(batch, nodes, vocab, scale=3)
    ones = torch.ones(batch, device=DEVICE)
    noise = draw.choice(
        [None, Noise(0.7 * ones, randint(2**62, batch), randint(9000, batch, nodes))]
    )
    ids = draw.choice([None, torch.randperm(3 * vocab, device=DEVICE)[:vocab]])
    (got, tokens), (want, best) = (
        run(ops.top_tokens, logits, k, noise, ids) for run in (fused, twin)
    )
    torch.testing.assert_close(got, want, atol=1e-3, rtol=0)  # the kernel rounds drafts' scores
    every, ranked = twin(ops.top_tokens, logits, vocab, noise, ids)
    own = ((ranked[..., None, :] == tokens[..., None]) * every[..., None, :]).sum(-1)
    torch.testing.assert_close(own, want, atol=1e-3, rtol=0)
    assert (tokens.sort().values.diff() > 0).all()
    assert torch.equal(fused(ops.top_tokens, logits, 1, noise, ids)[1], best[..., :1])
    p, min_p = (draw.choice([off, draw.uniform(0.01, 0.99)]) for off in (1, 0))
    args = logits, Truncation(0.8 * ones, draw.size(vocab) * ones, p * ones, min_p * ones)
    assert torch.equal(
        logits < fused(ops.truncation_threshold, *args),
        logits < twin(ops.truncation_threshold, *args),
    )


def test_select_accept_and_commit_agree_with_the_twins(draw):
    batch, size, depth = draw.size(3), draw.size(140), draw.size(32)
    pool, nodes = random_pool(draw, batch, size, depth), draw.size(size)
    sampled, stops = (randint(8, batch, nodes) == 0).long(), randint(24, batch, 1 << draw.size(3))
    slots = 10 + max(nodes, depth + 2)
    cache = draw.tensor(draw.size(3), 2, batch, draw.size(3), slots, draw.size(70))
    tokens, lengths = randint(9, batch, slots), randint(9, batch)
    limits = lengths + 2 + randint(depth + 2, batch)
    text = Sequences(tokens, lengths, limits, randint(4, batch) == 0, tokens < 0)

    def accept():
        own_cache, own_text = cache.clone(), Sequences(*(field.clone() for field in text))
        tree = ops.select_tree(pool, nodes, depth)
        path, accepted, reached = ops.accept_path(tree, sampled, depth)
        ops.commit_kv(own_cache, lengths, path)
        ops.append_tokens(own_text, accepted, reached, stops)
        return tree[:5], path, accepted, reached, own_cache, own_text

    torch.testing.assert_close(fused(accept), twin(accept), **EXACT)


def test_growing_candidates_agrees_with_the_twin(draw):
    batch, parents, k, width = draw.size(2), draw.size(17), draw.size(17), draw.size(17)
    pool = random_pool(draw, batch, 20, 5)
    children = -randint(4, batch, parents, k).float(), randint(99, batch, parents, k)
    frontier = randint(20, batch, parents)

    def grow():
        own = Candidates(*(torch.nn.functional.pad(field, (0, parents * k)) for field in pool))
        return ops.grow_tree(own, 20, frontier, *children, width), own

    torch.testing.assert_close(fused(grow), twin(grow), **EXACT)


def test_lookup_agrees_with_its_twin(draw):
    batch, roots, slots = draw.size(2), draw.size(2), draw.size(1100)
    count, length = draw.size(4), draw.size(24)
    root = randint(slots, batch, roots)
    history = History(randint(draw.size(6), batch, slots), root // draw.choice([2, 10**6]), root)
    pool = random_pool(draw, batch * roots, draw.size(40), 6)

    def offer():
        own = Candidates(*(torch.nn.functional.pad(field, (0, count * length)) for field in pool))
        found = ops.find_chains(history, count, length)
        ops.offer_chains(own, *found, 2.5)
        return found, own

    torch.testing.assert_close(fused(offer), twin(offer))
