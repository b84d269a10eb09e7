"""Reusing the KV cache of the previous call's texts, as a chat's next turn can."""

import bisect
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import NamedTuple

import torch

from drafthead.decoding.batch import Request
from drafthead.decoding.graph_pool import StaticBatch
from drafthead.decoding.runner import Runner
from drafthead.kernels.modes import FROZEN_WEIGHTS
from drafthead.models.cache import KVCache

MAX_COPIED_TOKENS = 1 << 16  # for one call, unless its first prefix alone is longer
MIN_INEXACT_PREFIX = 64  # in half precision, fewer tokens do not justify changed rounding


class Prefix(NamedTuple):
    length: int
    caches: list[KVCache]  # copies, in the order of `Batch.caches`


class CachedText(NamedTuple):
    tokens: list[int]  # the prompt and the answer; the last one is not in the cache
    prompt_length: int
    reused: int  # the length of the prefix from which it was prefilled


class PrefixCache:
    """It allocates nothing: it knows which texts the latest call left in its batch."""

    def __init__(self) -> None:
        self._latest: tuple[StaticBatch, Mapping[int, CachedText]] | None = None

    def record(self, static: StaticBatch, by_batch_slot: Mapping[int, CachedText]) -> None:
        chunked = static.runner.model.prefill_chunk is not None
        if chunked and all(type(cache) is KVCache for cache in static.batch.caches):
            self._latest = static, by_batch_slot

    def reset(self) -> None:
        self._latest = None

    def take(self, runner: Runner, requests: Sequence[Request]) -> dict[int, Prefix]:
        """Copy out each request's longest cached prefix, by its index, and forget the batch."""
        latest, self._latest = self._latest, None
        if latest is None or latest[0].runner.head is not runner.head:
            return {}
        static, texts = latest
        exact = runner.invariant or runner.model.dtype == torch.float32
        ordered = sorted(texts, key=lambda slot: texts[slot].tokens)
        found: dict[int, tuple[int, int]] = {}
        copied = 0
        for index, request in enumerate(requests):
            slot, length = _best_match(list(request.prompt), ordered, texts, exact)
            if static.batch.cache.is_recurrent and length < len(texts[slot].tokens) - 1:
                continue
            if length > 0 and (not found or copied + length <= MAX_COPIED_TOKENS):
                found[index], copied = (slot, length), copied + length
        if found and len(static.batch.caches) > 1:
            with FROZEN_WEIGHTS.on():
                static.runner.begin_head(static.batch)
        return {
            index: Prefix(length, [cache.prefix(slot, length) for cache in static.batch.caches])
            for index, (slot, length) in found.items()
        }


def _best_match(
    prompt: list[int], ordered: list[int], texts: Mapping[int, CachedText], exact: bool
) -> tuple[int, int]:
    """A batch slot and the cache slots to reuse of it. `ordered` sorts `texts` by their tokens."""
    for slot, text in () if exact else texts.items():
        if text.prompt_length == len(prompt) and text.tokens[: len(prompt)] == prompt:
            return slot, text.reused  # a repeated call rounds as it did, and so repeats its text
    at = bisect.bisect_left(ordered, prompt, key=lambda slot: texts[slot].tokens)
    neighbours = ordered[max(at - 1, 0) : at + 1]
    common, slot = max((len(commonprefix([prompt, texts[s].tokens])), s) for s in neighbours)  # noqa: RUF071
    # The last common token is prefilled again: the head's entry for it depends on the next token,
    # and a prompt's last token must give logits.
    return slot, common - 1 if exact or common > MIN_INEXACT_PREFIX else 0
