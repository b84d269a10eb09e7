import math

import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.structs import Candidates, Text
from tests.helpers import DEVICE
from tests.kernels.compare import fused, randint, randn, twin

both = pytest.mark.parametrize("backend", ["triton", "twins"])


def row(*values):
    return torch.tensor([values], device=DEVICE)


def grown(batch, width, depth):
    """A pool of candidates with many tied scores, and what each `grow` returned."""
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
def test_growing_selecting_and_walking_agree_with_the_twins(width, depth, nodes):
    (pool, got), want = fused(grown, 2, width, depth), twin(grown, 2, width, depth)
    torch.testing.assert_close((pool, got), want, atol=0, rtol=0)
    tree = fused(ops.select_tree, pool, nodes, depth)
    torch.testing.assert_close(tree, twin(ops.select_tree, pool, nodes, depth))
    assert (tree.parents[:, 1:] < torch.arange(1, nodes, device=DEVICE)).all()
    for _ in range(4):
        args = (tree, randint(width + 1, 2, nodes), depth)
        torch.testing.assert_close(fused(ops.accept_path, *args), twin(ops.accept_path, *args))


def small_tree(nodes):
    #      10
    #   11    12        scores -1 and -2
    # 13  14    15      scores -1, -5 and withdrawn
    scores = row(0, -1, -2, -1, -5, -math.inf)
    pool = Candidates(row(10, 11, 12, 13, 14, 15), row(0, 0, 0, 1, 1, 2), scores)
    return ops.select_tree(pool, nodes, 2)


@both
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


@both
@pytest.mark.parametrize(
    ("chosen", "path", "depth"),
    [
        ([11, 14, 1, 2, 3, 4], [0, 1, 4], 2),
        ([12, 13, 1, 2, 3, 4], [0, 3, 3], 1),  # 13 is right for its parent, which is not reached
        ([15, 13, 1, 2, 3, 4], [0, 0, 0], 0),  # an unused slot is never accepted
    ],
)
def test_the_walk_follows_the_base_models_tokens(backend, chosen, path, depth):
    with ops.using(backend):
        got = ops.accept_path(small_tree(6), row(*chosen), 2)
    assert [x.tolist() for x in got] == [[path], [[chosen[n] for n in path]], [depth]]


@both
def test_keeping_a_path_moves_its_nodes_and_nothing_else(backend):
    cache = randn(3, 2, 2, 2, 12, 10, layout="gapped")
    want = cache.clone()
    want[:, :, 0, :, 1:4] = cache[:, :, 0, :, [2, 3, 7]]
    want[:, :, 1, :, 7:9] = cache[:, :, 1, :, [9, 9]]
    with ops.using(backend):
        ops.commit_kv(cache, row(0, 5)[0], torch.cat([row(0, 2, 3, 7), row(0, 1, 4, 4)]))
    assert torch.equal(cache, want)


@both
@pytest.mark.parametrize(
    ("depth", "limit", "done", "stops", "added", "finished"),
    [
        (2, 9, False, [-1], [5, 6, 7], False),
        (3, 9, False, [9, 6, 7], [5, 6], True),
        (1, 9, False, [7], [5, 6], False),  # the stop token is past the accepted path
        (3, 4, False, [-1], [5, 6], True),
        (3, 9, True, [-1], [], True),
    ],
)
def test_append_ends_at_a_stop_token_or_the_limit(
    backend, depth, limit, done, stops, added, finished
):
    tokens = row(1, 1, *[0] * 7)
    text = Text(tokens, row(1)[0], row(limit)[0], row(done)[0], tokens < 0)
    with ops.using(backend):
        ops.append_tokens(
            text, row(5, 6, 7, 8), row(depth)[0], row(*stops, *[-1] * (4 - len(stops)))
        )
    assert text.tokens.tolist() == [[1, 1, *added] + [0] * (7 - len(added))]
    assert (text.lengths.item(), text.done.item()) == (1 + len(added), finished)
    assert text.ends_step[0].nonzero().flatten().tolist() == [1 + len(added)] * bool(added)
