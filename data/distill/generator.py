"""The base model writing many texts at once."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from tqdm.auto import tqdm

from drafthead.data.distill.journal import Journal
from drafthead.decoding.batch import Request
from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.prefill.prefiller import MAX_GROUP_TOKENS
from drafthead.decoding.sampling import Sampling
from drafthead.decoding.scheduler import Scheduler
from drafthead.models.distributed import ALONE, Processes
from drafthead.models.loading.pretrained import Pretrained

MAX_BATCH_SIZE = {"cpu": 256, "cuda": 4096}
CPU_CACHE_BYTES = 3 << 30

Item = TypeVar("Item")


class TextGenerator:
    """Several processes each write a share of the texts, and all of them get every text."""

    def __init__(
        self,
        base: Pretrained,
        seed: int,
        batch_size: int | None = None,
        journal: Journal | None = None,
        processes: Processes = ALONE,
    ) -> None:
        self.base, self.chat, self.batch_size = base, base.chat, batch_size
        self.random = np.random.default_rng(seed)
        self.journal, self.processes = journal, processes
        self._host_work: Iterator[object] = iter(())

    def meanwhile(self, work: Iterator[Item]) -> Iterator[Item]:
        """The same items. Until they are read, one is computed while a GPU takes each step."""
        self._host_work, items = itertools.tee(work)
        return items

    def complete(
        self,
        prompts: Sequence[Sequence[int]],
        budgets: Sequence[int],
        temperature: float,
        task: str,
    ) -> list[list[int]]:
        """Up to `budgets[i]` tokens after each prompt; none where the context is already full."""
        if not prompts:
            return []
        context, journal = self.base.model.context_length, self.journal
        seeds = self.random.integers(2**62, size=len(prompts)).tolist()
        sampling = Sampling(temperature, repetition_penalty=self.base.repetition_penalty)
        texts: dict[int, list[int]] = {}
        requests: dict[int, Request] = {}
        for index in range(self.processes.rank, len(prompts), self.processes.count):
            prompt = prompts[index]
            if (room := min(budgets[index], context - len(prompt))) <= 0:
                continue
            request = Request(prompt, room, seeds[index], sampling)
            if journal and (text := journal.find(request, temperature)) is not None:
                texts[index] = text
            else:
                requests[index] = request
        if requests:
            try:
                texts |= self._write(requests, temperature, task)
            finally:
                if journal:
                    journal.save()
        for share in self.processes.gather(texts):
            texts |= share
        return [texts.get(index, []) for index in range(len(prompts))]

    def _write(
        self, requests: Mapping[int, Request], temperature: float, task: str
    ) -> dict[int, list[int]]:
        texts, steps, journal = {}, itertools.count(1), self.journal
        form, quiet = "{l_bar}{bar}| {n}/{total}, {elapsed}{postfix}", not self.processes.is_main
        with tqdm(
            desc=task, total=len(requests), miniters=0, bar_format=form, disable=quiet
        ) as bar:
            for indices, batch_size in self._groups(requests):
                listed = [requests[index] for index in indices]
                scheduler = Scheduler(TreeDecoder(self.base).scheduler.runner, bulk=True)
                for finished in scheduler.run(listed, batch_size):
                    for place, answer in finished.items():
                        texts[indices[place]] = answer.token_ids
                        if journal:
                            journal.add(listed[place], temperature, answer.token_ids)
                    if journal:
                        journal.save_if_due()
                    next(self._host_work, None)
                    # Texts finish in bursts, and the bar must move in between.
                    bar.set_postfix_str(f"step {next(steps)}", refresh=False)
                    bar.update(len(finished))
                del scheduler  # which frees its cache
        return texts

    def _groups(self, requests: Mapping[int, Request]) -> Iterator[tuple[list[int], int]]:
        """The requests of each run of the scheduler, and its batch size.

        The longest come first, so prompts that are prefilled together need little padding. A run
        drains its batch, so it ends only where the shorter texts allow twice the batch size.
        """
        slots = {index: len(r.prompt) + r.max_new_tokens for index, r in requests.items()}
        left = sorted(requests, key=lambda i: (slots[i], len(requests[i].prompt)), reverse=True)
        while left:
            fitting = partial(self._batch_size, room=self._cache_room())
            size = fitting(slots[left[0]])
            end = bisect.bisect_left([slots[i] for i in left], 2 * size, lo=size, key=fitting)
            yield left[:end], self.batch_size or size
            left = left[end:]

    def _cache_room(self) -> int:
        """In bytes. The rest is for the prefills: their keys and values, and their activations."""
        model = self.base.model
        if model.device.type != "cuda":
            return CPU_CACHE_BYTES
        per_token = model.new_cache(1, 1).nbytes - model.new_cache(1, 0).nbytes
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(model.device)[0]
        return max(3 * free // 4 - 2 * MAX_GROUP_TOKENS * per_token, free // 2)

    def _batch_size(self, slots: int, room: int) -> int:
        """How many sequences of so many cache slots fit, with their logits."""
        model = self.base.model
        sequence_bytes = model.new_cache(1, slots).nbytes + 8 * model.spec.vocab_size
        # A batch of short prompts is prefilled at once, into recurrent states of their own.
        sequence_bytes += model.new_cache(1, 0).nbytes
        return min(
            max(room // sequence_bytes, 1), self.batch_size or MAX_BATCH_SIZE[model.device.type]
        )
