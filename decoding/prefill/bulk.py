"""Prefilling very many prompts for plain decoding, ahead of the batch slots that will take them.

An eager pass costs the host the same launches for any number of prompts. So every pass is of full
size, and its sequences wait until batch slots are free.
"""

from collections.abc import Mapping, Sequence
from os.path import commonprefix

import torch

from drafthead.decoding.batch import Batch, Request
from drafthead.decoding.prefill.prefiller import MAX_GROUP_TOKENS, MIN_CPU_SHARE, Prefiller
from drafthead.decoding.prefill.prefix_cache import Prefix
from drafthead.decoding.runner import Runner
from drafthead.decoding.sampling import SamplingMode
from drafthead.kernels.structs import Sequences
from drafthead.models.cache import KVCache, KVState


def can_prefill_ahead(runner: Runner) -> bool:
    """Only keys and values can be cut to a prefix, and to some of a batch's sequences."""
    model, cache = runner.model, runner.model.new_cache(1, 1)
    only_kv = type(cache) is KVCache and all(type(state) is KVState for state in cache.states)
    return only_kv and model.prefill_chunk is not None and not (runner.head or runner.invariant)


class BulkPrefiller(Prefiller):
    """Admits the requests in their order. Only the first pass prefills their common prefix."""

    def __init__(self, runner: Runner, mode: SamplingMode, requests: Sequence[Request]) -> None:
        super().__init__(runner, mode, requests, {}, None)
        self._ready: Batch | None = None  # prefilled, and not yet admitted

    def worth_admitting(self, batch_size: int) -> int:
        return max(batch_size // 16, 1)  # it takes only a copy

    def admit(self, batch: Batch, admitted: Mapping[int, int]) -> None:
        batch_slots = list(admitted)
        while batch_slots:
            if self._ready is None:
                self._ready = self._prefill_from(admitted[batch_slots[0]], batch)
            count = min(len(batch_slots), self._ready.size)
            targets = torch.tensor(batch_slots[:count]).to(batch.seeds.device, non_blocking=True)
            batch.load(targets, _view(self._ready, slice(count)))
            self._ready = (
                _view(self._ready, slice(count, None)) if count < self._ready.size else None
            )
            batch_slots = batch_slots[count:]

    def _prefill_from(self, first: int, batch: Batch) -> Batch:
        indices = self._group_from(first, batch.size)
        staged = self._new_batch(indices, batch.stop_ids.shape[1])
        self._prefill_eagerly(staged, indices)
        if first == 0:  # a prompt's last token must give logits, so it is never shared
            length = len(commonprefix([list(r.prompt[:-1]) for r in self.requests]))  # noqa: RUF071
            prefix = Prefix(length, [staged.cache.prefix(0, length)])
            for index in range(len(indices), len(self.requests)) if length else ():
                self._prefixes[index], self.offsets[index] = prefix, length
        return staged

    def _group_from(self, first: int, most: int) -> list[int]:
        """The requests of one pass, which pads to the longest prompt."""
        indices, longest = list[int](), 0
        least = MIN_CPU_SHARE if self.runner.model.device.type == "cpu" else 0
        for index in range(first, min(first + most, len(self.requests))):
            length = len(self.requests[index].prompt)
            longest = max(longest, length)
            is_full = (len(indices) + 1) * longest > MAX_GROUP_TOKENS
            if indices and (is_full or length < least * longest):
                break
            indices.append(index)
        return indices


def _view(batch: Batch, part: slice) -> Batch:
    """Some of its sequences, to be loaded into another batch."""
    text = Sequences(*(field[part] for field in batch.text))
    states = (KVState(s.data[:, :, part]) for s in batch.cache.states if isinstance(s, KVState))
    fields = batch.logprobs[part], batch.prompt_lengths[part], batch.seeds[part]
    cache = KVCache(tuple(states), text.lengths)
    return Batch(text, *fields, batch.settings[:, part], batch.stop_ids[part], cache, None)
