"""vLLM beside our decoder: the same prompts, and the wall clock around whole calls."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.sampling import Sampling
from drafthead.eval.live.timing import time_decoder
from drafthead.eval.metrics import tokens_per_step
from drafthead.eval.perf.throughput import batch_of
from drafthead.eval.perf.timer import Row
from drafthead.models.loading.pretrained import Pretrained

FREE_SHARE = 0.8  # of the GPU's memory that our decoder leaves, vLLM gets this much
# From prompts and a batch size: for each answer, how many tokens each step after the prefill gave
Side = Callable[[list[list[int]], int], list[list[int]]]


def time_vllm(
    decoder: TreeDecoder,
    prompts: Sequence[list[int]],
    tokens: int,
    sizes: Sequence[int],
    fills: int,
    sampling: Sampling,
    speculative_configs: Sequence[Mapping[str, Any]],
) -> Iterator[Row]:
    """Ours, then one engine after another: plain, and with each of the `speculative_configs`."""
    base = decoder.base

    def rows(name: str, side: Side, chain: int | None = None) -> Iterator[Row]:
        for size in sizes:
            asked = batch_of(prompts, size, fills)
            side(asked, size)  # compiles, and captures
            yield {"decoder": name, "chain": chain} | _time(side, asked, size)

    yield from rows("plain", partial(_ours, TreeDecoder(base), tokens, sampling))
    if decoder.head_parameters or decoder.lookup:
        yield from rows("speculative", partial(_ours, decoder, tokens, sampling))
    params = _sampling_params(sampling, tokens, base.chat.stop_ids)
    for config in (None, *speculative_configs):
        chain = config["num_speculative_tokens"] if config else None
        longest = max(map(len, prompts)) + tokens + (chain or 0)  # or it would cut the last chains
        with _engine(base, config, max(sizes), longest) as engine:
            name = "vLLM, with the head" if config else "vLLM, plain"
            yield from rows(name, partial(decode, engine, params), chain)


def _time(side: Side, prompts: list[list[int]], size: int) -> Row:
    started = time.perf_counter()
    answers = side(prompts, size)
    seconds, runs = time.perf_counter() - started, list(itertools.chain(*answers))
    rate = (len(answers) + sum(runs)) / seconds
    return {"batch": size, "tokens per step": tokens_per_step(runs), "tokens/s": rate}


def _ours(
    decoder: TreeDecoder, tokens: int, sampling: Sampling, prompts: list[list[int]], size: int
) -> list[list[int]]:
    return [answer.runs for answer in time_decoder(decoder, prompts, tokens, sampling, 0, size)]


def decode(engine: Any, params: Any, prompts: list[list[int]], size: int) -> list[list[int]]:
    """With `size` requests at a time. An engine reports each request once for each of its steps."""
    waiting, lengths = iter(enumerate(prompts)), [[0] for _ in prompts]

    def add(count: int) -> None:
        for index, prompt in itertools.islice(waiting, count):
            engine.add_request(str(index), {"type": "token", "prompt_token_ids": prompt}, params)

    add(size)
    while engine.has_unfinished_requests():
        for output in engine.step():
            lengths[int(output.request_id)].append(len(output.outputs[0].token_ids))
            add(output.finished)
    return [[after - before for before, after in itertools.pairwise(each[1:])] for each in lengths]


def _sampling_params(sampling: Sampling, tokens: int, eos_ids: Sequence[int]) -> Any:
    from vllm import SamplingParams

    return SamplingParams(
        max_tokens=tokens,
        temperature=0.0 if sampling.greedy else sampling.temperature,
        top_k=sampling.top_k or 0,
        top_p=sampling.top_p or 1.0,
        min_p=sampling.min_p or 0.0,
        repetition_penalty=sampling.repetition_penalty,
        stop=list(sampling.stop),
        stop_token_ids=list(sampling.stop_ids(eos_ids)),
        ignore_eos=True,  # ours are among the stop tokens
        detokenize=bool(sampling.stop),
    )


@contextmanager
def _engine(
    base: Pretrained, speculative: Mapping[str, Any] | None, requests: int, longest: int
) -> Iterator[Any]:
    from vllm import LLM

    model, memory = base.model, {}
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(model.device)
        memory["gpu_memory_utilization"] = FREE_SHARE * free / total
    engine = LLM(
        str(base.folder),
        dtype=str(model.dtype).removeprefix("torch."),
        speculative_config=speculative and dict(speculative),
        max_num_seqs=requests,
        max_model_len=min(longest, model.context_length),
        enable_prefix_caching=False,  # the prompts repeat, and ours reuses no whole prompt
        **memory,
    ).llm_engine
    try:
        yield engine
    finally:
        engine.engine_core.shutdown()
