import numpy as np
import pytest

from drafthead.data.corpus import Corpus
from drafthead.data.packing import assign_rows, pack, row_shape

CORPUS = Corpus.of([([10, 11], [12, 13, 14, 15]), ([20], [21, 22])])


def test_a_draft_starts_wherever_two_answer_tokens_follow():
    row = pack(CORPUS, [0, 1])
    assert row.tokens.tolist() == [[10, 11, 12, 13, 14, 15, 20, 21, 22]]
    assert row.positions.tolist() == [[0, 1, 2, 3, 4, 5, 0, 1, 2]]
    assert row.starts.tolist() == [[1, 2, 3, 6]]
    assert row.remaining.tolist() == [[3, 2, 1, 1]]
    # Every answer token but the first, which the prefill gives, is a target; no prompt token is.
    assert row.tokens.gather(1, row.after(2)).tolist() == [[13, 14, 15, 22]]


def test_padding_has_nothing_to_learn_and_stays_inside_the_row():
    row = pack(CORPUS, [1], (8, 4))
    assert row.tokens.shape == row.positions.shape == (1, 8)
    assert row.remaining.tolist() == [[1, 0, 0, 0]]
    assert row.after(50).max() == 7


@pytest.mark.parametrize("tokens", [1, 500, 100_000])
def test_packing_loses_no_example_and_cuts_none(tokens):
    random = np.random.default_rng(0)
    lengths = [(300, 2), (1, 400), *random.integers(2, 60, (200, 2)).tolist()]
    corpus = Corpus.of(([i + 1] * p, [i + 1] * a) for i, (p, a) in enumerate(lengths))
    shape = row_shape(corpus, tokens)
    rows = list(assign_rows(corpus, random.permutation(len(corpus)).tolist(), shape))
    assert sorted(index for row in rows for index in row) == list(range(len(corpus)))
    packed = [pack(corpus, row, shape) for row in rows]
    assert {(row.tokens.shape[1], row.starts.shape[1]) for row in packed} == {shape}
    counts = np.bincount(np.concatenate([row.tokens[0].numpy() for row in packed]))
    assert counts[1:].tolist() == [p + a for p, a in lengths]
    assert sum(int((row.remaining > 0).sum()) for row in packed) == sum(a - 1 for _, a in lengths)


def test_a_later_example_fills_the_end_of_a_row():
    corpus = Corpus.of([([1] * length, [1, 1]) for length in (38, 38, 18)])
    assert list(assign_rows(corpus, range(3), (64, 64))) == [[0, 2], [1]]
