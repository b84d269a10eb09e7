"""The examples of each step, and the rows of them that one process takes."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from drafthead.data.corpus import Corpus
from drafthead.data.packing import assign_rows

MARGIN = 1 / 16  # of a row, since whole examples never divide quite evenly


def shuffled_batches(
    corpus: Corpus, shape: tuple[int, int], seed: int, done: int = 0
) -> Iterator[list[int]]:
    """The examples of every step after the first `done`, as many as one row of `shape` holds."""
    random = np.random.default_rng(seed)
    orders = (random.permutation(len(corpus)).tolist() for _ in itertools.count())
    batches = (batch for order in orders for batch in assign_rows(corpus, order, shape))
    return itertools.islice(batches, done, None)


def with_margin(shape: tuple[int, int]) -> tuple[int, int]:
    tokens, starts = (-(-int(size * (1 + MARGIN)) // 64) * 64 for size in shape)
    return tokens, starts


def deal(
    corpus: Corpus, examples: Sequence[int], rows: int, shape: tuple[int, int]
) -> list[list[int]]:
    """Share the examples evenly among `rows` rows of `shape`, or more if they do not fit."""
    start, answer, end = corpus.spans[list(examples)].T
    sizes = np.stack([end - start, end - answer - 1], axis=1)  # tokens and starts
    dealt: list[list[int]] = [[] for _ in range(rows)]
    used = np.zeros((rows, 2), np.int64)
    for index in np.argsort(-(sizes / shape).max(1), kind="stable"):  # the largest first
        fullness = ((used + sizes[index]) / shape).max(1)
        if fullness[row := int(fullness.argmin())] > 1:
            row, used = len(dealt), np.pad(used, ((0, 1), (0, 0)))
            dealt.append([])
        dealt[row].append(examples[index])
        used[row] += sizes[index]
    return [row for row in dealt if row]
