"""Continuous batching: prefill into the free batch slots, step until some finish, and repeat."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from drafthead.decoding.batch import Batch, Request, sampling_mode
from drafthead.decoding.graph_pool import STEP, GraphPool, StaticBatch, capture_missing
from drafthead.decoding.prefill.bulk import (
    BulkPrefiller,
    can_prefill_ahead,
    gains_by_prefilling_ahead,
)
from drafthead.decoding.prefill.prefiller import STAGING_SEQ_LEN, Prefiller, uses_graphs
from drafthead.decoding.prefill.prefix_cache import CachedText, PrefixCache
from drafthead.decoding.runner import Runner
from drafthead.decoding.tracing.tracer import Tracer, Verified
from drafthead.kernels.cuda_graphs import Work
from drafthead.models.hardware import clock

# Gets a request's index and its new tokens. Returning true ends the request, maybe a step later.
OnTokens = Callable[[int, list[int]], bool]


@dataclass(frozen=True)
class SequenceOutput:
    token_ids: list[int]
    runs: list[int]  # how many tokens each step gave; the prefill's one is not among them
    logprobs: list[float] | None = None
    trees: Sequence[Verified] = ()  # each step's, if traced


@dataclass
class Timing:
    """Seconds of the latest run."""

    setup: float = 0.0  # allocating the cache, compiling kernels and capturing the graphs
    prefill: float = 0.0
    decode: float = 0.0


class Scheduler:
    """With `bulk`, a run is for throughput alone, and leaves nothing in the prefix cache.

    It prefills ahead where it can, and evicts a finished sequence, so that no step reads its cache.
    """

    def __init__(self, runner: Runner, bulk: bool = False) -> None:
        self.runner, self.device, self.bulk = runner, runner.model.device, bulk
        self.pool, self.prefix_cache = GraphPool(self.device), PrefixCache()
        self.timing = Timing()

    @property
    def latest(self) -> StaticBatch:
        """The batch that the latest run left. Its sequences are finished."""
        return self.pool.idle[-1]

    @torch.no_grad()
    def run(
        self,
        requests: Sequence[Request],
        batch_size: int,
        on_tokens: OnTokens | None = None,
        trace: bool = False,
    ) -> Generator[dict[int, SequenceOutput], None, None]:
        """Yield after each step. Each answer comes once, by its request's index."""
        self.timing = timing = Timing()
        if not requests:
            return
        started = clock(self.device)
        with self._prepared(requests, min(batch_size, len(requests))) as (static, prefiller):
            timing.setup = clock(self.device) - started
            batch, mode = static.batch, prefiller.mode
            tracer = Tracer(static.runner, batch, mode) if trace else None
            step = tracer.step if tracer else static.work(mode)
            waiting = deque(prefiller.order)
            running: dict[int, int] = {}  # the request in each batch slot
            unread: dict[int, int] = {}  # each batch slot's first token that `on_tokens` lacks
            cached: dict[int, CachedText] = {}
            answers: Iterator[tuple[int, SequenceOutput]] = iter(())
            while waiting or running:
                started = clock(self.device)
                free = [slot for slot in range(batch.size) if slot not in running][: len(waiting)]
                admitted = {slot: waiting.popleft() for slot in free}
                prefiller.admit(batch, admitted)
                running |= admitted
                unread |= {slot: len(requests[index].prompt) for slot, index in admitted.items()}
                prefilled = clock(self.device)
                gathered = batch.size - len(running) + prefiller.worth_admitting(batch.size)
                until = min(gathered, batch.size) if waiting or self.bulk else batch.size
                if on_tokens:
                    steps = _streamed_steps(static, step, until, running, unread, on_tokens)
                else:
                    steps = _steps(batch, step, until, static.runner.depth + 1)
                for _ in steps:  # the caller gets a few earlier answers while a GPU is at work
                    yield dict(islice(answers, max(batch.size // 64, 1)))
                timing.prefill += prefilled - started
                timing.decode += clock(self.device) - prefilled
                if rest := dict(answers):
                    yield rest
                done = batch.text.done.tolist()
                finished = {slot: running.pop(slot) for slot in list(running) if done[slot]}
                answers = self._take_answers(batch, finished, prefiller, tracer, cached)
            yield dict(answers)
            if not self.bulk:
                self.prefix_cache.record(static, cached)

    def _take_answers(
        self,
        batch: Batch,
        finished: Mapping[int, int],  # the request in each of those batch slots
        prefiller: Prefiller,
        tracer: Tracer | None,
        cached: dict[int, CachedText],
    ) -> Iterator[tuple[int, SequenceOutput]]:
        """Copy them to the host now, which frees their batch slots, and build them lazily."""
        text, at = batch.text, batch.seeds.new_tensor(list(finished))
        lasts = text.lengths[at].tolist()
        width = max(lasts, default=0) + 1
        arrays = [
            x[at, :width].cpu().numpy() for x in (text.tokens, batch.logprobs, text.ends_step)
        ]
        trees = {slot: tracer.take(slot) for slot in finished} if tracer else {}
        if self.bulk:
            text.lengths.index_fill_(0, at, 0)

        def build() -> Iterator[tuple[int, SequenceOutput]]:
            for (slot, index), last, *fields in zip(finished.items(), lasts, *arrays, strict=True):
                request = prefiller.requests[index]
                tokens, logprobs, ends_step = (x[len(request.prompt) : last + 1] for x in fields)
                ids, runs = tokens.tolist(), np.diff(ends_step.nonzero()[0]).tolist()
                offset = prefiller.offsets[index]
                cached[slot] = CachedText([*request.prompt, *ids], len(request.prompt), offset)
                wanted = logprobs.tolist() if request.logprobs else None
                yield index, SequenceOutput(ids, runs, wanted, trees.get(slot, ()))

        return build()

    @contextmanager
    def _prepared(
        self, requests: Sequence[Request], size: int
    ) -> Iterator[tuple[StaticBatch, Prefiller]]:
        """A batch with room for these and no running sequence, with all the graphs they need."""
        runner, mode = self.runner, sampling_mode(requests)
        # No reuse when requests outnumber batch slots: a repeated call would hit other prefixes,
        # and so round differently.
        prefixes = self.prefix_cache.take(runner, requests if len(requests) == size else [])
        max_seq_len = runner.slots_for(
            size, max(len(r.prompt) + r.max_new_tokens for r in requests)
        )
        max_stop_ids = runner.stop_ids_for(requests)
        with ExitStack() as borrowed:
            wants_ahead = self.bulk or gains_by_prefilling_ahead(runner, len(requests), size)
            staging, ahead = None, wants_ahead and can_prefill_ahead(runner)
            # First, or the large batch might evict it
            if size > 1 and uses_graphs(runner, size) and not ahead:
                staging = borrowed.enter_context(
                    self.pool.borrow(runner, 1, STAGING_SEQ_LEN, max_stop_ids)
                )
            with self.pool.borrow(runner, size, max_seq_len, max_stop_ids) as static:
                staging = static if size == 1 else staging
                prefiller = (
                    BulkPrefiller(runner, mode, requests, in_order=self.bulk)
                    if ahead
                    else Prefiller(runner, mode, requests, prefixes, staging)
                )
                wanted = [(staging, n) for n in set(prefiller.buckets) if staging and n]
                if self.device.type == "cuda" and runner.model.can_capture_step:
                    wanted.append((static, STEP))
                capture_missing(wanted, mode)
                static.batch.text.done.fill_(True)  # an interrupted run may have left some running
                yield static, prefiller
                borrowed.close()  # so that `static` is the latest to return


def _steps(batch: Batch, step: Work, until: int, reach: int) -> Iterator[None]:
    """Step until so many batch slots are done. A step gives at most `reach` tokens."""
    text, done = batch.text, batch.text.done
    if done.is_cpu:
        while done.sum() < until:
            step()
            yield
        return
    # The host looks at the step before the one that is running, so the GPU never waits for it.
    # After a stop token that costs one step too many, which leaves finished sequences as they are.
    # The flags travel on a stream of their own, where they hold up no step.
    stream, aside = torch.cuda.current_stream(done.device), torch.cuda.Stream(done.device, -1)
    flags, lengths, before = done.cpu().pin_memory(), text.lengths.cpu().pin_memory(), None
    is_done, length, near_limit = flags.numpy(), lengths.numpy(), text.limits.cpu().numpy() - reach
    while np.count_nonzero(is_done) < until:
        step()
        aside.wait_stream(stream)
        with torch.cuda.stream(aside):
            flags.copy_(done, non_blocking=True)
            lengths.copy_(text.lengths, non_blocking=True)
        if before is not None:
            before.synchronize()
        before = aside.record_event()
        yield
        if (is_done | (length + 1 >= near_limit)).all():  # the running step may be the last
            before.synchronize()


def _streamed_steps(
    static: StaticBatch,
    step: Work,
    until: int,
    running: Mapping[int, int],
    unread: dict[int, int],
    on_tokens: OnTokens,
) -> Iterator[None]:
    """As `_steps`, but the host reads each step's tokens, while a GPU takes the next step."""
    text, reach = static.batch.text, static.runner.depth + 1
    back = torch.arange(1 - reach, 1, device=text.done.device)
    while True:
        lengths = text.lengths[:, None]
        latest = text.tokens.gather(1, (lengths + back).clamp(min=0))
        seen = torch.cat([text.done[:, None], lengths, latest], 1).tolist()
        done = [bool(is_done) for is_done, *_ in seen]
        if ahead := not text.done.is_cpu and sum(done) < until:
            step()
        for slot, index in running.items():
            _, last, *tokens = seen[slot]
            count, unread[slot] = last + 1 - unread[slot], last + 1
            if count and on_tokens(index, tokens[-count:]):
                text.done[slot] = done[slot] = True
        yield
        if not ahead:
            if sum(done) >= until:
                return
            step()
