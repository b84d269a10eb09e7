import math

import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.structs import Candidates
from tests.helpers import DEVICE
from tests.kernels.compare import every_backend, fused, randint, randn, row, twin


def grown(batch, width, depth):
    """A pool of candidates with many tied scores, and what each `grow_tree` returned."""
    torch.manual_seed(1)
    size = 1 + width + (depth - 1) * width**2
    pool = Candidates(randint(1, batch, size), randint(1, batch, size), 0 * randn(batch, size))
    frontier, start, returned = randint(1, batch, 1), 1, []
    for _ in range(depth):
        shape = (*frontier.shape, width)
        log_probs, tokens = -randint(5, *shape).float(), torch.rand(shape).argsort().to(DEVICE)
        returned.append(ops.grow_tree(pool, start, frontier, log_probs, tokens, width))
        frontier, start = returned[-1][0], start + tokens[0].numel()
    return pool, returned


@pytest.mark.parametrize(("width", "depth", "nodes"), [(1, 3, 4), (3, 4, 17), (17, 2, 130)])
def test_grow_select_and_accept_agree_with_the_twins(width, depth, nodes):
    (pool, got), want = fused(grown, 2, width, depth), twin(grown, 2, width, depth)
    torch.testing.assert_close((pool, got), want, atol=0, rtol=0)
    tree = fused(ops.select_tree, pool, nodes, depth)
    torch.testing.assert_close(tree, twin(ops.select_tree, pool, nodes, depth))
    assert (tree.parents[:, 1:] < torch.arange(1, nodes, device=DEVICE)).all()
    for _ in range(4):
        args = (tree, randint(width + 1, 2, nodes), depth)
        torch.testing.assert_close(fused(ops.accept_path, *args), twin(ops.accept_path, *args))


@every_backend
def test_an_unsure_tree_grows_only_excluded_candidates(backend):
    size, start, end = 1200, 4, 1190  # more than one block is excluded, and the spare places not
    pool = Candidates(randint(1, 3, size), randint(1, 3, size), 0 * randn(3, size))
    chances = [[0.3, 0.15, 0.1], [0.3, 0.15, 0.01], [0.9, math.nan, 0.1]]
    pool.scores[:, 1:start] = torch.tensor(chances).log()
    with ops.using(backend):
        frontier, sure = ops.stop_unsure(pool, start, end, row(1, 2, 3).repeat(3, 1), 0.5)
        assert sure.tolist() == [True, False, False]
        assert frontier.tolist() == [[1, 2, 3], [end - 1] * 3, [end - 1] * 3]
        assert pool.scores[0].isinf().nonzero().flatten().tolist() == list(range(start, end))
        assert pool.parents[1, start - 1 : end + 1].tolist() == [0, *range(start, end), 0]
        ops.grow_tree(pool, start, frontier, -randn(3, 3, 2).abs(), randint(9, 3, 3, 2), 3)
    assert pool.scores[:, start:end].isfinite().sum(1).tolist() == [6, 0, 0]


def small_tree(nodes):
    #      10
    #   11    12        scores -1 and -2
    # 13  14    15      scores -1, -5 and -inf
    scores = row(0, -1, -2, -1, -5, -math.inf)
    pool = Candidates(row(10, 11, 12, 13, 14, 15), row(0, 0, 0, 1, 1, 2), scores)
    return ops.select_tree(pool, nodes, 2)


@every_backend
def test_the_best_candidates_form_the_tree_and_a_tie_goes_to_the_parent(backend):
    with ops.using(backend):
        assert small_tree(2).tokens.tolist() == [[10, 11]]
        tree = small_tree(6)
    assert tree.tokens.tolist() == [[10, 11, 13, 12, 14, 15]]
    assert tree.parents.tolist() == [[0, 0, 1, 0, 1, 0]]
    assert tree.depths.tolist() == [[0, 1, 2, 1, 2, 1]]
    torch.testing.assert_close(tree.draft_probs, row(0, -1, 0, -2, -4, -math.inf).exp())
    assert tree.valid.tolist() == [[True] * 5 + [False]]
    assert tree.mask[0, 4].nonzero().flatten().tolist() == [0, 1, 4]
