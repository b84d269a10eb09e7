"""Detects an answer stuck in a repetition loop, which any head finds easy to draft."""

from collections.abc import Sequence

NGRAM = 8
TAIL = 64


def loops(token_ids: Sequence[int]) -> bool:
    """Whether three quarters of the last 64 8-grams of the answer came earlier in it."""
    if len(set(token_ids[-TAIL:]).difference(token_ids[:-TAIL])) > TAIL // 4:
        return False  # a fast way out: each new token ends a new 8-gram
    grams = list(zip(*(token_ids[i:] for i in range(NGRAM)), strict=False))
    if len(grams) < TAIL:
        return False
    return len(set(grams[-TAIL:]).difference(grams[:-TAIL])) <= TAIL // 4
