"""The base model writing many texts at once."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from tqdm.auto import tqdm

from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.sampling import Sampling
from drafthead.decoding.step import Request
from drafthead.models.pretrained import Pretrained

MOST_ROWS = {"cpu": 256, "cuda": 4096}
CPU_CACHE_BYTES = 3 << 30
SHORT = 512  # texts up to this length share a batch; longer ones go by powers of two


class Writer:
    def __init__(self, base: Pretrained, seed: int, batch_size: int | None = None) -> None:
        self.base, self.chat, self.batch_size = base, base.chat, batch_size
        self.random = np.random.default_rng(seed)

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
        context = self.base.model.context_length
        seeds = self.random.integers(2**62, size=len(prompts)).tolist()
        groups: dict[int, dict[int, Request]] = defaultdict(dict)
        for index, (prompt, budget) in enumerate(zip(prompts, budgets, strict=True)):
            if (total := min(len(prompt) + budget, context)) > len(prompt):
                request = Request(prompt, total - len(prompt), seeds[index])
                groups[(max(total, SHORT) - 1).bit_length()][index] = request
        sampling = Sampling(temperature, repetition_penalty=self.base.repetition_penalty)
        texts: list[list[int]] = [[] for _ in prompts]
        steps, count = itertools.count(1), sum(map(len, groups.values()))
        form = "{l_bar}{bar}| {n}/{total}, {elapsed}{postfix}"
        with tqdm(desc=task, total=count, miniters=0, bar_format=form) as bar:

            def on_step() -> None:  # texts finish in bursts, and the bar must move in between
                bar.set_postfix_str(f"step {next(steps)}", refresh=False)
                bar.update(0)

            for requests in groups.values():
                indices, listed = list(requests), list(requests.values())
                engine = TreeDecoder(self.base).engine  # its cache is freed with it
                for place, answer in engine.run(listed, sampling, self._rows(listed), on_step):
                    texts[indices[place]] = answer.token_ids
                    bar.update()
                del engine
        return texts

    def _rows(self, requests: Sequence[Request]) -> int:
        """As many as half of the free memory holds."""
        model = self.base.model
        if self.batch_size is not None:
            return self.batch_size
        room = CPU_CACHE_BYTES
        if model.device.type == "cuda":
            torch.cuda.empty_cache()
            room = torch.cuda.mem_get_info(model.device)[0] // 2
        slots = max(len(request.prompt) + request.max_new_tokens for request in requests)
        row_bytes = slots * model.new_cache(1, 1).data.nbytes + 8 * model.spec.vocab_size
        return min(max(room // row_bytes, 1), MOST_ROWS[model.device.type])
