"""Detects an answer stuck in a repetition loop, which any head finds easy to draft."""

from collections.abc import Sequence

NGRAM = 8
TAIL = 64


def loops(token_ids: Sequence[int]) -> bool:
    """Whether three quarters of the last 64 8-grams of the answer came earlier in it."""
    grams = list(zip(*(token_ids[i:] for i in range(NGRAM)), strict=False))
    if len(grams) < TAIL:
        return False
    return len(set(grams[-TAIL:]).difference(grams[:-TAIL])) <= TAIL // 4
