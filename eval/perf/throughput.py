"""Real prompts through our decoder: beside transformers' ways to decode, and in batches."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from drafthead.data.distill.repetition import loops
from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.sampling import Sampling
from drafthead.errors import InputError
from drafthead.eval.live.timing import Timed, Transformers, decode_rate, time_decoder
from drafthead.eval.metrics import tokens_per_step
from drafthead.eval.perf.timer import Row, Spread
from drafthead.models.hardware import clock
from drafthead.models.loading.pretrained import Pretrained

log = logging.getLogger(__name__)

LOOKUP_TOKENS = 10
PEERS = {
    "eager": "transformers, eager",
    "compiled": "transformers, compiled with a static cache",
    "prompt_lookup": "transformers, prompt lookup",
    "assisted": "transformers, assisted by a smaller model",
}
WARM_UP_TOKENS = 4


class Peer(Transformers):
    """transformers' `generate` with the settings of one of its faster modes."""

    def __init__(
        self, base: Pretrained, mode: str, assistant: Pretrained | None, slots: int
    ) -> None:
        from transformers import CompileConfig, StaticCache

        super().__init__(base)
        self.settings: dict[str, Any] = {}
        if mode == "compiled":  # one cache for all prompts, so that it compiles once
            self.settings["past_key_values"] = StaticCache(self.model.config, max_cache_len=slots)
            self.settings["compile_config"] = compiling = CompileConfig()
            vars(compiling)["_compile_all_devices"] = True  # or a CPU would silently stay eager
        elif mode == "prompt_lookup":
            self.settings["prompt_lookup_num_tokens"] = LOOKUP_TOKENS
        elif mode == "assisted" and assistant:
            self.settings["assistant_model"] = Transformers(assistant).model

    def _generate(self, *args: Any, **settings: Any) -> torch.Tensor:
        if (cache := self.settings.get("past_key_values")) is not None:
            cache.reset()
        return super()._generate(*args, **settings, **self.settings)


def time_peers(
    decoder: TreeDecoder,
    prompts: Sequence[list[int]],
    tokens: int,
    modes: Sequence[str],
    assistant: Pretrained | None,
    sampling: Sampling,
) -> Iterator[Row]:
    """The decoders are interleaved on each prompt, after a warm-up call that is timed apart."""
    base = decoder.base
    if "prompt_lookup" in modes:  # which drafts past the end of the context, and then fails
        room = base.model.context_length - max(map(len, prompts)) - LOOKUP_TOKENS
        tokens = max(min(tokens, room), 2)

    def ours(side: TreeDecoder, prompt: list[int], count: int) -> Timed:
        return time_decoder(side, [prompt], count, sampling, 0)[0]

    sides: dict[str, Callable[[list[int], int], Timed]] = {
        "plain": partial(ours, TreeDecoder(base))
    }
    if decoder.head_parameters or decoder.lookup:
        sides["speculative"] = partial(ours, decoder)
    if modes and not base.model.in_transformers:
        log.warning("transformers has no code for this model, so its decoders are left out.")
        modes = ()
    for mode in modes:
        peer = Peer(base, mode, assistant, max(map(len, prompts)) + max(tokens, WARM_UP_TOKENS))
        sides[PEERS[mode]] = partial(peer.time, sampling=sampling, seed=0)
    startup = {}
    # Ours come last: torch.compile frees every cuBLAS workspace, even one that a graph points into.
    for name, side in reversed(sides.items()):
        started = clock(base.model.device)
        side(prompts[0], WARM_UP_TOKENS)
        startup[name] = clock(base.model.device) - started
    rounds = [{name: side(prompt, tokens) for name, side in sides.items()} for prompt in prompts]
    for name in sides:
        answers = [timed[name] for timed in rounds if timed[name].runs]
        rates = [sum(answer.runs) / answer.decode_seconds for answer in answers]
        yield {
            "decoder": name,
            "tokens/s": decode_rate(answers),
            "by prompt": Spread.of(rates) if rates else None,
            "prefill ms": Spread.of([1000 * timed[name].prefill_seconds for timed in rounds]),
            "start-up s": startup[name],
        }


def batch_of(prompts: Sequence[list[int]], size: int, fills: int) -> list[list[int]]:
    """`fills` times as many prompts as there are batch slots, and at least eight."""
    return list(itertools.islice(itertools.cycle(prompts), max(fills * size, 8)))


def time_batches(
    decoder: TreeDecoder,
    prompts: Sequence[list[int]],
    tokens: int,
    sizes: Sequence[int],
    context: int,
    fills: int,
    sampling: Sampling,
) -> Iterator[Row]:
    plain = TreeDecoder(decoder.base)
    for size in sizes:
        asked = batch_of(prompts, size, fills)
        ours, baseline = (
            time_decoder(side, asked, tokens, sampling, 0, size) for side in (decoder, plain)
        )
        straight = [run for answer in ours if not loops(answer.token_ids) for run in answer.runs]
        rate, plain_rate = decode_rate(ours), decode_rate(baseline)
        yield {
            "context": context or "own",
            "batch": size,
            "nodes": decoder.tree.nodes,
            "tokens per step": tokens_per_step([run for answer in ours for run in answer.runs]),
            "without loops": tokens_per_step(straight) if straight else None,
            "tokens/s": rate,
            "plain tokens/s": plain_rate,
            "speedup": rate / plain_rate if rate and plain_rate else None,
        }


def lengthened(
    decoder: TreeDecoder, questions: Sequence[str], count: int, context: int
) -> list[list[int]]:
    """The first `count` questions, each after enough of the others to fill about `context`."""
    chat, prompts = decoder.base.chat, []
    others = chat.encode_continuations(["\n\n".join(questions)])[0]
    for index, question in enumerate(questions[:count]):
        if (room := context - len(decoder.encode(question)) - 8) < 0 < context:
            raise InputError(
                f"A prompt is longer than the context of {context} that was asked for."
            )
        start = index * len(others) // count
        before = list(itertools.islice(itertools.cycle(others), start, start + max(room, 0)))
        prompts.append(
            decoder.encode(f"{chat.decode(before)}\n\n{question}" if before else question)
        )
    return prompts
