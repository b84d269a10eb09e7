"""Choosing each step's examples, and splitting them into micro-batches."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from drafthead.data.corpus import Corpus
from drafthead.data.packing import assign_rows

MARGIN = 1 / 16  # of a micro-batch, since whole examples never divide quite evenly


def shuffled_batches(
    corpus: Corpus, shape: tuple[int, int], seed: int, skip: int = 0
) -> Iterator[list[int]]:
    """Endless epochs of batches that pack into `shape`, after the first `skip` batches."""
    random = np.random.default_rng(seed)
    orders = (random.permutation(len(corpus)).tolist() for _ in itertools.count())
    batches = (batch for order in orders for batch in assign_rows(corpus, order, shape))
    return itertools.islice(batches, skip, None)


def with_margin(shape: tuple[int, int]) -> tuple[int, int]:
    tokens, starts = (-(-int(size * (1 + MARGIN)) // 64) * 64 for size in shape)
    return tokens, starts


def split_into_micro_batches(
    corpus: Corpus, examples: Sequence[int], count: int, shape: tuple[int, int]
) -> list[list[int]]:
    """Balance the examples over `count` micro-batches of `shape`, or more if they do not fit."""
    start, answer, end = corpus.spans[list(examples)].T
    sizes = np.stack([end - start, end - answer - 1], axis=1)  # tokens, and draft starts
    parts: list[list[int]] = [[] for _ in range(count)]
    used = np.zeros((count, 2), np.int64)
    for index in np.argsort(-(sizes / shape).max(1), kind="stable"):  # the largest first
        load = ((used + sizes[index]) / shape).max(1)
        if load[part := int(load.argmin())] > 1:
            part, used = len(parts), np.pad(used, ((0, 1), (0, 0)))
            parts.append([])
        parts[part].append(examples[index])
        used[part] += sizes[index]
    return [part for part in parts if part]
