import numpy as np
import pytest

from drafthead.data.corpus import Corpus
from drafthead.data.packing import pack, row_shape
from drafthead.training.batches import shuffled_batches, split_into_micro_batches, with_margin


@pytest.mark.parametrize(("tokens", "rows"), [(1, 4), (400, 3), (12288, 8)])
def test_splitting_a_step_loses_no_example_and_overfills_no_micro_batch(tokens, rows):
    random = np.random.default_rng(0)
    corpus = Corpus.of(([1] * p, [1] * a) for p, a in random.integers(2, 320, (2000, 2)))
    shape = with_margin(row_shape(corpus, tokens))
    batches = shuffled_batches(corpus, row_shape(corpus, tokens * rows), seed=0)
    for _ in range(10):
        examples = next(batches)
        dealt = split_into_micro_batches(corpus, examples, rows, shape)
        assert sorted(index for row in dealt for index in row) == sorted(examples)
        assert all(pack(corpus, row, shape).tokens.shape[1] == shape[0] for row in dealt)
        assert tokens < 12288 or len(dealt) <= rows  # at a GPU's size, none has an extra row


def test_examples_that_do_not_divide_get_an_extra_micro_batch():
    corpus = Corpus.of([([1] * 38, [1, 1])] * 3)
    assert split_into_micro_batches(corpus, [0, 1, 2], 2, (64, 64)) == [[0], [1], [2]]
