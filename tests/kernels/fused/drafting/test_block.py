"""The kernels of block drafters: their layers' elementwise parts, and their tree."""

import math

import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.structs import Candidates
from tests.kernels.compare import (
    assert_near,
    every_backend,
    every_dtype,
    floats,
    fused,
    randint,
    randn,
    row,
    twin,
)


@every_dtype
@pytest.mark.parametrize(("size", "hidden", "taps", "groups"), [(3, 1040, 2, 65), (2, 12, 4, 1)])
def test_the_convolution_agrees_with_the_twin(dtype, size, hidden, taps, groups):
    x, residual = randn(2, 2, 1, size, hidden, dtype=dtype, layout="sliced")
    dynamic = randn(2, 1, size, 2, taps, groups, dtype=dtype)[:, :, :, 1]
    args = x, randn(taps, hidden, dtype=dtype), dynamic, residual if taps == 2 else None
    assert_near(fused(ops.convolve, *args), twin(ops.convolve, *args), dtype)


@every_dtype
def test_the_gated_message_agrees_with_the_twin(dtype):
    x = randn(2, 3, 40, dtype=dtype, layout="sliced", scale=300)  # whose squares overflow fp16
    args = x, randn(2, 3, 12, dtype=dtype, layout="sliced"), randn(2, 3, 2, 24, dtype=dtype)
    assert_near(fused(ops.gated_message, *args), twin(ops.gated_message, *args), dtype)


@every_dtype
@pytest.mark.parametrize(
    ("candidates", "rescored", "k", "width"), [(1, 1, 1, 8), (16, 16, 3, 1100), (7, 3, 7, 20)]
)
def test_reranking_agrees_with_the_twin(dtype, candidates, rescored, k, width):
    log_probs, tokens = randn(2, 2, 30).log_softmax(-1).topk(candidates)
    queries, keys = randn(2, 2, 2, width, dtype=dtype), randn(30, width, dtype=dtype, scale=0.1)
    args = log_probs, tokens, queries, keys, tokens[..., :rescored], randn(2).expand(2, 2), k
    got, want = fused(ops.rerank_tokens, *args), twin(ops.rerank_tokens, *args)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


def grown(log_probs, tokens, next_rows, width):
    batch, depth, _, k = tokens.shape
    size = 1 + k * sum(min(width, k**d) for d in range(depth))
    pool = Candidates(randint(1, batch, size), randint(1, batch, size), 0 * randn(batch, size))
    return pool, ops.grow_block(pool, log_probs, tokens, next_rows, width)


@pytest.mark.parametrize(
    ("width", "k", "depth", "rows"), [(1, 1, 4, 3), (3, 3, 4, 1), (6, 2, 5, 2), (16, 16, 3, 16)]
)
def test_the_search_over_a_block_is_the_twins_with_many_ties(width, k, depth, rows):
    shape = 2, depth, rows, k
    log_probs = -randint(4, *shape).float()
    log_probs[log_probs == -3] = -math.inf
    args = log_probs, randint(99, *shape), randint(rows, *shape) if rows > 1 else None, width
    torch.testing.assert_close(fused(grown, *args), twin(grown, *args), atol=0, rtol=0)


@every_backend
def test_a_child_of_a_block_comes_from_the_row_that_its_parent_names(backend):
    log_probs = -floats(1, 2, 9, 9, 1, 4, 3, 5).view(1, 2, 2, 2)
    tokens, next_rows = row(10, 11, 0, 0, 20, 21, 30, 31), row(1, 0, 0, 0, 0, 0, 0, 0)
    with ops.using(backend):
        pool, last = grown(log_probs, tokens.view(1, 2, 2, 2), next_rows.view(1, 2, 2, 2), 2)
    assert pool.tokens.tolist() == [[0, 10, 11, 30, 31, 20, 21]]
    assert pool.parents.tolist() == [[0, 0, 0, 1, 1, 2, 2]]
    assert pool.scores.tolist() == [[0, -1, -2, -4, -6, -3, -6]]
    assert last.tolist() == [[5, 3]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_head_that_overflows_still_gives_a_tree_of_its_candidates():
    log_probs, tokens = randn(1, 3, 5).log_softmax(-1).topk(3)
    queries, scales = math.nan * randn(1, 3, 3, 4), randn(1, 3)
    with ops.using("triton"):
        tables = ops.rerank_tokens(log_probs, tokens, queries, randn(5, 4), tokens, scales, 2)
        pool, last = grown(*tables, 2)
    assert tables[2].flatten().tolist() == [0, 1] * 9
    assert pool.parents.tolist() == [[0, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4]]
    assert last.tolist() == [[7, 8]]
