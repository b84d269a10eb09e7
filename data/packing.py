"""Packing examples end to end into rows of one fixed shape."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from drafthead.data.corpus import Corpus

ROW_TOKENS = {"cpu": 1024, "cuda": 16384}  # outside training, which has train.batch_tokens
LOOKAHEAD = 32  # how many later examples are tried for the space left in a row


class Packed(NamedTuple):
    """A draft starts at each position that two answer tokens follow; the first is its root."""

    tokens: Tensor  # [1, T]
    positions: Tensor  # [1, T]: they restart at 0 with each example
    starts: Tensor  # [1, A]
    remaining: Tensor  # [1, A]: answer tokens after the root; 0 for padding

    def after(self, offset: int | Tensor) -> Tensor:
        """[1, A]: the slots `offset` past the starts. Beyond `remaining` they mean nothing."""
        return (self.starts + offset).clamp(max=self.tokens.shape[1] - 1)

    def to(self, device: torch.device) -> "Packed":
        return Packed(*(field.to(device) for field in self))


def row_shape(corpus: Corpus, tokens: int) -> tuple[int, int]:
    """Tokens and starts in a row: in the corpus's own ratio, and enough for any one example."""
    tokens = max(tokens, int(corpus.lengths.max()))
    share = corpus.answer_lengths.sum() / corpus.lengths.sum()
    starts = max(int(tokens * share), int(corpus.answer_lengths.max()))
    return -(-tokens // 64) * 64, -(-starts // 64) * 64


def assign_rows(
    corpus: Corpus, order: Iterable[int], shape: tuple[int, int]
) -> Iterator[list[int]]:
    """The examples of each row. None is cut or left out."""
    sizes = np.stack([corpus.lengths, corpus.answer_lengths - 1], axis=1).tolist()
    waiting = deque(order)
    while waiting:
        (tokens, starts), row, deferred = shape, [], list[int]()
        while waiting and len(deferred) < LOOKAHEAD:
            index = waiting.popleft()
            length, drafts = sizes[index]
            if length <= tokens and drafts <= starts:
                row.append(index)
                tokens, starts = tokens - length, starts - drafts
            else:
                deferred.append(index)
        waiting.extendleft(reversed(deferred))
        yield row


def pack(corpus: Corpus, examples: Sequence[int], shape: tuple[int, int] | None = None) -> Packed:
    """One row, padded to `shape` if there is one."""
    pieces, used = [], 0
    for start, answer, end in corpus.spans[list(examples)]:
        positions = np.arange(end - start)
        starts = positions[answer - start - 1 : -2]
        pieces.append(
            (corpus.tokens[start:end], positions, used + starts, end - start - 2 - starts)
        )
        used += end - start
    fields = [np.concatenate(parts).astype(np.int64) for parts in zip(*pieces, strict=True)]
    if shape is not None:
        sizes = (shape[0], shape[0], shape[1], shape[1])
        modes: Any = ("constant", "constant", "edge", "constant")  # starts stay in rising order
        fields = [
            np.pad(x, (0, n - len(x)), m) for x, n, m in zip(fields, sizes, modes, strict=True)
        ]
    return Packed(*(torch.from_numpy(field)[None] for field in fields))


def rows_in_order(corpus: Corpus, device: torch.device) -> Iterator[tuple[list[int], Packed]]:
    """Each row's examples, and the row on the device, without padding."""
    for examples in assign_rows(
        corpus, range(len(corpus)), row_shape(corpus, ROW_TOKENS[device.type])
    ):
        yield examples, pack(corpus, examples).to(device)
