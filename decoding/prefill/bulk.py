"""Prefilling many prompts ahead of the batch slots that will take them.

An eager pass costs the host the same launches for any number of prompts. So every pass is of full
size, and its sequences wait until batch slots are free.
"""

from collections.abc import Mapping, Sequence
from os.path import commonprefix

import torch

from drafthead.decoding.batch import Batch, DraftInputs, Request
from drafthead.decoding.prefill.prefiller import (
    MAX_CAPTURED_PROMPTS,
    MAX_GROUP_TOKENS,
    MIN_CPU_SHARE,
    Prefiller,
)
from drafthead.decoding.prefill.prefix_cache import Prefix
from drafthead.decoding.runner import Runner
from drafthead.decoding.sampling import SamplingMode
from drafthead.kernels.structs import Sequences
from drafthead.models.cache import KVCache, KVState

SMALL_BATCH_TOKENS = 8192  # of a pass for a small batch, whose own cache is small too
BATCHES_AHEAD = 8  # of prompts in such a pass, each of which may need a row of logits
PASSES_PER_CACHE = 32  # a huge batch takes larger passes, or launches would bound them
MAX_PASS_STATES = 2048 * MAX_GROUP_TOKENS  # tokens times hidden size, of such a larger pass
MIN_GPU_SHARE = 0.5  # of a pass's longest prompt


def can_prefill_ahead(runner: Runner) -> bool:
    """Only keys and values can be cut to a prefix, and to some of a batch's sequences."""
    model, caches = runner.model, runner.new_batch(1, runner.spare_slots).caches
    only_kv = all(
        type(cache) is KVCache and all(type(state) is KVState for state in cache.states)
        for cache in caches
    )
    return only_kv and model.prefill_chunk is not None and not runner.invariant


def gains_by_prefilling_ahead(runner: Runner, requests: int, batch_size: int) -> bool:
    """Otherwise each prompt that takes a freed batch slot reads all the weights by itself."""
    is_long_queue = requests > batch_size + MAX_CAPTURED_PROMPTS
    return runner.model.device.type == "cuda" and batch_size > 1 and is_long_queue


class BulkPrefiller(Prefiller):
    """Admits the longest prompts first, unless `in_order`, and prefills a common prefix once."""

    def __init__(
        self, runner: Runner, mode: SamplingMode, requests: Sequence[Request], in_order: bool
    ) -> None:
        super().__init__(runner, mode, requests, {}, None)
        self._in_order = in_order
        if not in_order:  # so that a pass needs little padding
            self.order.sort(key=lambda index: -len(requests[index].prompt))
        self._prefilled = 0  # of `order`
        self._ready: Batch | None = None  # prefilled, and not yet admitted

    def worth_admitting(self, batch_size: int) -> int:
        return max(batch_size // 16, 1)  # it takes only a copy

    def admit(self, batch: Batch, admitted: Mapping[int, int]) -> None:
        batch_slots = list(admitted)
        while batch_slots:
            if self._ready is None:
                self._ready = self._prefill_next(batch)
            count = min(len(batch_slots), self._ready.size)
            targets = torch.tensor(batch_slots[:count]).to(batch.seeds.device, non_blocking=True)
            batch.load(targets, _view(self._ready, slice(count)))
            self._ready = (
                _view(self._ready, slice(count, None)) if count < self._ready.size else None
            )
            batch_slots = batch_slots[count:]

    def _prefill_next(self, batch: Batch) -> Batch:
        indices = self._next_group(batch)
        staged = self._new_batch(indices, batch.stop_ids.shape[1])
        self._prefill_eagerly(staged, indices)
        if not self._prefilled:
            # The last common token is prefilled again: the head's entry for it depends on the next
            # token, and a prompt's last token must give logits.
            length = len(commonprefix([list(r.prompt) for r in self.requests])) - 1  # noqa: RUF071
            if length > 0:
                prefix = Prefix(length, [cache.prefix(0, length) for cache in staged.caches])
                for index in self.order[len(indices) :]:
                    self._prefixes[index], self.offsets[index] = prefix, length
        self._prefilled += len(indices)
        return staged

    def _next_group(self, batch: Batch) -> list[int]:
        """The requests of one pass, which pads to the longest prompt."""
        share = batch.size * batch.cache_slots // PASSES_PER_CACHE
        fitting = MAX_PASS_STATES // self.runner.model.spec.hidden_size
        most, tokens = batch.size, max(MAX_GROUP_TOKENS, min(share, fitting))
        if batch.size <= MAX_CAPTURED_PROMPTS and not self._in_order:
            most, tokens = BATCHES_AHEAD * batch.size, SMALL_BATCH_TOKENS
        on_cpu = self.runner.model.device.type == "cpu"
        least = MIN_CPU_SHARE if on_cpu else 0 if self._in_order else MIN_GPU_SHARE
        indices, longest = list[int](), 0
        for index in self.order[self._prefilled : self._prefilled + most]:
            length = len(self.requests[index].prompt)
            longest = max(longest, length)
            if indices and ((len(indices) + 1) * longest > tokens or length < least * longest):
                break
            indices.append(index)
        return indices


def _view(batch: Batch, part: slice) -> Batch:
    """Some of its sequences, to be loaded into another batch."""

    def cut(cache: KVCache) -> KVCache:
        states = (KVState(s.data[:, :, part]) for s in cache.states if isinstance(s, KVState))
        return KVCache(tuple(states), cache.lengths[part])

    text, inputs = Sequences(*(field[part] for field in batch.text)), batch.draft_inputs
    if inputs:
        path = inputs.features[part], inputs.next_tokens[part], inputs.positions[part]
        inputs = DraftInputs(*path, inputs.last[part], inputs.cache and cut(inputs.cache))
    fields = batch.logprobs[part], batch.prompt_lengths[part], batch.seeds[part]
    settings, stop_ids = batch.settings[:, part], batch.stop_ids[part]
    return Batch(text, *fields, settings, stop_ids, cut(batch.cache), inputs)
