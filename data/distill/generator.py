"""The base model writing many texts at once."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from tqdm.auto import tqdm

from drafthead.data.distill.journal import Journal
from drafthead.decoding.batch import Request
from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.sampling import Sampling
from drafthead.models.distributed import ALONE, Processes
from drafthead.models.loading.pretrained import Pretrained

MAX_BATCH_SIZE = {"cpu": 256, "cuda": 4096}
CPU_CACHE_BYTES = 3 << 30
SHORT = 512  # texts up to this length share a batch; longer ones go by powers of two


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
            texts |= self._write(requests, temperature, task)
        for share in self.processes.gather(texts):
            texts |= share
        return [texts.get(index, []) for index in range(len(prompts))]

    def _write(
        self, requests: Mapping[int, Request], temperature: float, task: str
    ) -> dict[int, list[int]]:
        groups: dict[int, list[int]] = defaultdict(list)
        for index, request in requests.items():
            total = len(request.prompt) + request.max_new_tokens
            groups[(max(total, SHORT) - 1).bit_length()].append(index)
        texts, steps, journal = {}, itertools.count(1), self.journal
        form, quiet = "{l_bar}{bar}| {n}/{total}, {elapsed}{postfix}", not self.processes.is_main
        with tqdm(
            desc=task, total=len(requests), miniters=0, bar_format=form, disable=quiet
        ) as bar:
            for indices in groups.values():
                listed = [requests[index] for index in indices]
                scheduler = TreeDecoder(self.base).scheduler  # its cache is freed with it
                for finished in scheduler.run(listed, self._batch_size(listed)):
                    for place, answer in finished.items():
                        texts[indices[place]] = answer.token_ids
                        if journal:
                            journal.add(listed[place], temperature, answer.token_ids)
                    if journal:
                        journal.save()
                    # Texts finish in bursts, and the bar must move in between.
                    bar.set_postfix_str(f"step {next(steps)}", refresh=False)
                    bar.update(len(finished))
                del scheduler
        if journal:
            journal.save()
        return texts

    def _batch_size(self, requests: Sequence[Request]) -> int:
        """As many as half of the free memory holds."""
        model = self.base.model
        if self.batch_size is not None:
            return self.batch_size
        room = CPU_CACHE_BYTES
        if model.device.type == "cuda":
            torch.cuda.empty_cache()
            room = torch.cuda.mem_get_info(model.device)[0] // 2
        slots = max(len(request.prompt) + request.max_new_tokens for request in requests)
        sequence_bytes = slots * model.new_cache(1, 1).nbytes + 8 * model.spec.vocab_size
        return min(max(room // sequence_bytes, 1), MAX_BATCH_SIZE[model.device.type])
