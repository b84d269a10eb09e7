import math

import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.structs import Candidates, History
from tests.helpers import DEVICE
from tests.kernels.compare import every_backend, fused, randint, row, twin
from tests.kernels.fused.drafting.test_tree import grown


@every_backend
def test_longer_matches_come_first_then_later_ones_and_chains_start_differently(backend):
    #            0  1  2  3  4  5  6  7  8  9 10 11 12
    text = row(1, 2, 3, 9, 2, 4, 2, 5, 2, 3, 1, 2, 0)
    with ops.using(backend):
        chains, matched = ops.find_chains(History(text, row(0), row(11)), 4, 3)
    assert matched.tolist() == [[2, 1, 1, 0]]
    assert chains[0, :3].tolist() == [[3, 9, 2], [5, 2, 3], [4, 2, 5]]


@every_backend
def test_a_chain_that_reaches_the_root_repeats_itself(backend):
    with ops.using(backend):
        chains, _ = ops.find_chains(History(row(7, 8, 7, 0), row(0), row(2)), 1, 5)
    assert chains.tolist() == [[[8, 7, 8, 7, 8]]]


def test_find_chains_agrees_with_its_twin_within_each_sequence_of_a_packed_row():
    text = randint(4, 2, 1200)
    text[0, 1100:1150] = text[0, 20:70]
    first, root = torch.cat([row(0, 30, 5), row(0, 700, 1)]), torch.cat([row(1140, 1140, 5)] * 2)
    args = (History(text, first.minimum(root), root), 3, 6)
    torch.testing.assert_close(fused(ops.find_chains, *args), twin(ops.find_chains, *args))


@every_backend
def test_matches_are_ranked_over_the_whole_of_a_long_text(backend):
    text = torch.zeros(1, 16_000, dtype=torch.int64, device=DEVICE)
    far_apart = {
        509: [1, 2, 3, 4, 128_000],  # across the edge of two blocks
        3000: [3, 4, 7],
        8000: [2, 3, 4, 128_000],  # which repeats the best one's next token
        9000: [3, 4, 8],
        15_000: [4, 9],
        15_990: [1, 2, 3, 4],
    }
    for start, tokens in far_apart.items():
        text[:, start : start + len(tokens)] = row(*tokens)
    text[0, 15_989] = 5
    with ops.using(backend):
        chains, matched = ops.find_chains(History(text, row(0), row(15_993)), 3, 2)
    assert matched.tolist() == [[4, 2, 2]]
    assert chains.tolist() == [[[128_000, 0], [8, 0], [7, 0]]]


@every_backend
def test_a_chain_shares_the_nodes_that_the_pool_has(backend):
    scores = row(0.0, math.log(0.9), math.log(0.01), 0, 0, 0)
    pool = Candidates(row(5, 6, 7, 0, 0, 0), row(0, 0, 1, 0, 0, 0), scores)
    with ops.using(backend):
        ops.offer_chains(pool, row(6, 7, 8)[None], row(1), 1.0)
        tree = ops.select_tree(pool, 6, 3)
    # The drafter's 0.9 stands. Then the chain's 2/3 and 3/4 beat the drafter's 0.01.
    assert pool.scores.exp()[0].tolist() == pytest.approx([1, 0.9, 0.6, 0, 0, 0.45])
    assert tree.tokens[tree.valid].tolist() == [5, 6, 7, 8]
    assert tree.parents[tree.valid].tolist() == [0, 0, 1, 2]


@every_backend
@pytest.mark.parametrize("top", [0.2, 0.9, math.nan])
def test_lookup_yields_to_a_head_as_far_as_it_is_sure_of_another_token(backend, top):
    pool = Candidates(row(5, 6, 0, 0, 0, 0), row(*[0] * 6), row(0.0, math.log(top), 0, 0, 0, 0))
    with ops.using(backend):
        ops.offer_chains(pool, torch.cat([row(7, 1), row(8, 1)])[None], row(3, 1), 1.0)
    left = 1 if math.isnan(top) else 1 - top
    chances = [3 / 4, 3 / 4 * 4 / 5, 1 / 2 / 4, 1 / 2 / 4 * 2 / 3]
    assert pool.scores.exp()[0, 2:].tolist() == pytest.approx([left * p for p in chances], rel=1e-4)


def test_offer_chains_agrees_with_its_twin():
    def offered():
        pool, _ = grown(3, 3, 3)
        pool = Candidates(*(torch.nn.functional.pad(field, (0, 15)) for field in pool))
        chains = torch.randint(3, (3, 3, 5)).to(DEVICE)
        chains[:, :, 0] = torch.tensor([2, 0, 7])
        ops.offer_chains(pool, chains, torch.cat([row(9, 2, 1), row(1, 0, 0), row(0, 0, 0)]), 2.5)
        return pool

    torch.testing.assert_close(fused(offered), twin(offered))
