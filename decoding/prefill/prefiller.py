"""Prefilling prompts into a batch, in chunks and from any offset.

On a GPU, a prompt that has few tokens left to prefill is padded to a bucket, which has a graph.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch

from drafthead.decoding.batch import Batch, Request, sampling_mode
from drafthead.decoding.graph_pool import StaticBatch
from drafthead.decoding.prefill.prefix_cache import Prefix
from drafthead.decoding.runner import Runner
from drafthead.decoding.sampling import SamplingMode
from drafthead.models.cache import KVCache

BUCKETS = (64, 128, 192, 256, 384, 512, 768, 1024)
STAGING_SEQ_LEN = 2048  # of the batch of one whose graphs prefill for a larger batch
MAX_CAPTURED_PROMPTS = 32  # for more, one eager pass over them all is faster than a graph for each
MAX_GROUP_TOKENS = 1 << 16  # padded tokens of the prompts that are prefilled together
MIN_CPU_SHARE = 0.8  # of a group's longest prompt; on a CPU, more padding costs more than a pass


def uses_graphs(runner: Runner, prompts: int) -> bool:
    """Whether so many prompts that arrive together are prefilled one by one, by graphs."""
    can_capture = runner.model.device.type == "cuda" and runner.model.can_capture_prefill
    return can_capture and (runner.invariant or prompts <= MAX_CAPTURED_PROMPTS)


def prefilled(runner: Runner, request: Request) -> Batch:
    """A new batch of one with this prompt in it, for a caller that takes the steps itself."""
    max_seq_len = runner.slots_for(1, len(request.prompt) + request.max_new_tokens)
    batch = runner.new_batch(1, max_seq_len, runner.stop_ids_for([request]))
    Prefiller(runner, sampling_mode([request]), [request], {}, None).admit(batch, {0: 0})
    return batch


class Prefiller:
    """For one run's requests. `staging` is a batch of one, which may be the run's own."""

    def __init__(
        self,
        runner: Runner,
        mode: SamplingMode,
        requests: Sequence[Request],
        prefixes: dict[int, Prefix],
        staging: StaticBatch | None,
    ) -> None:
        self.runner, self.mode, self.requests, self.staging = runner, mode, requests, staging
        self.order = list(range(len(requests)))  # in which they are admitted
        self._prefixes = prefixes  # each is freed once it is loaded
        self.offsets = [prefixes[i].length if i in prefixes else 0 for i in range(len(requests))]
        self.buckets = [self._bucket(index) for index in range(len(requests))]

    def _bucket(self, index: int) -> int | None:
        """The size of the graph that prefills this request, if one does."""
        if self.staging is None or not uses_graphs(self.runner, 1):
            return None
        length, capacity = len(self.requests[index].prompt), self._capacity(self.staging.batch)
        offset = self.offsets[index]
        fitting = (min(size, capacity) for size in BUCKETS if size >= length - offset)
        if (
            self.staging.batch.cache.is_recurrent
        ):  # it cannot start earlier to make room for padding
            fitting = (size for size in fitting if offset + size <= capacity)
        return next(fitting, None) if length <= capacity else None

    def _capacity(self, batch: Batch) -> int:
        return min(batch.cache_slots - 1, self.runner.model.context_length)

    def worth_admitting(self, batch_size: int) -> int:
        """A prefill costs the same launches for one prompt as for many, so let some gather."""
        return max(batch_size // 8, 1)

    def admit(self, batch: Batch, admitted: Mapping[int, int]) -> None:
        """Prefill the requests with these indices, each into its batch slot."""
        staging = self.staging
        for batch_slots in self._groups(admitted):
            indices = [admitted[slot] for slot in batch_slots]
            if staging and (staging.batch is batch or self.buckets[indices[0]]):
                staged = staging.batch
                self._prefill_alone(staging, indices[0])
            else:
                staged = self._new_batch(indices, batch.stop_ids.shape[1])
                self._prefill_eagerly(staged, indices)
            if staged is not batch:
                targets = torch.tensor(batch_slots).to(batch.seeds.device, non_blocking=True)
                batch.load(targets, staged)

    def _groups(self, admitted: Mapping[int, int]) -> Iterator[list[int]]:
        """The batch slots of each pass. Prompts of like length go together, to pad little."""
        lengths = {slot: len(self.requests[index].prompt) for slot, index in admitted.items()}
        batch_slots = sorted(lengths, key=lambda slot: -lengths[slot])
        while batch_slots:
            longest = lengths[batch_slots[0]]
            alone = self.staging or self.runner.invariant
            group = batch_slots[: 1 if alone else max(MAX_GROUP_TOKENS // longest, 1)]
            if self.runner.model.device.type == "cpu":
                group = [slot for slot in group if lengths[slot] >= MIN_CPU_SHARE * longest]
            yield group
            batch_slots = batch_slots[len(group) :]

    def _prefill_alone(self, staging: StaticBatch, index: int) -> None:
        for cache in staging.batch.caches:
            if isinstance(cache, KVCache):
                cache.clear()  # an earlier sequence may have overflowed, and left NaN
        if not (bucket := self.buckets[index]):
            return self._prefill_eagerly(staging.batch, [index])
        self._load_prefixes(staging.batch, [index])
        last_offset = self._capacity(staging.batch) - bucket  # at which the padding still fits
        offset = min(self.offsets[index], last_offset)
        self.runner.write_requests(staging.batch, [self.requests[index]], [offset])
        return staging.work(self.mode, bucket)()

    def _prefill_eagerly(self, batch: Batch, indices: list[int]) -> None:
        self._load_prefixes(batch, indices)
        requests, offsets = [self.requests[i] for i in indices], [self.offsets[i] for i in indices]
        self.runner.write_requests(batch, requests, offsets)
        *sizes, last = self._chunk_sizes(indices)
        for size in sizes:
            self.runner.prefill_chunk(batch, size)
        self.runner.prefill_last_chunk(batch, self.mode, last)

    def _chunk_sizes(self, indices: list[int]) -> list[int]:
        left = max(len(self.requests[i].prompt) - self.offsets[i] for i in indices)
        chunk = self.runner.model.prefill_chunk or left
        return [min(chunk, left - start) for start in range(0, left, chunk)]

    def _new_batch(self, indices: list[int], max_stop_ids: int) -> Batch:
        """Its cache also holds the padding that is written past the shorter prompts."""
        sizes = self._chunk_sizes(indices)
        ends = (
            min(self.offsets[i] + sum(sizes), len(self.requests[i].prompt) + sizes[0])
            for i in indices
        )
        return self.runner.new_batch(len(indices), max(ends) + 1, max_stop_ids)

    def _load_prefixes(self, batch: Batch, indices: list[int]) -> None:
        prefixes = [self._prefixes.pop(index, None) for index in indices]
        for prefix in {id(each): each for each in prefixes if each}.values():
            batch_slots = torch.tensor([i for i, each in enumerate(prefixes) if each is prefix])
            for cache, copy in zip(batch.caches, prefix.caches, strict=True):
                cache.load(batch_slots.to(batch.seeds.device, non_blocking=True), copy)
