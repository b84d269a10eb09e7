"""What a step costs, by phase, beside a plain step and the time that reading the weights takes."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from drafthead.decoding.batch import Batch
from drafthead.decoding.runner import Runner
from drafthead.decoding.sampling import Sampling, SamplingMode
from drafthead.decoding.trees import make_tree
from drafthead.drafters.base import Drafter
from drafthead.eval.perf.shapes import layer_sizes
from drafthead.eval.perf.timer import Row, bytes_per_millisecond, milliseconds
from drafthead.kernels.cuda_graphs import Work
from drafthead.kernels.modes import FROZEN_WEIGHTS
from drafthead.models.base import BaseModel, ModelSpec


def time_steps(
    model: BaseModel,
    head: Drafter,
    tree: Mapping[str, Any],
    lookup: bool,
    batch: int,
    context: int,
    repeats: int,
) -> Iterator[Row]:
    device, greedy = model.device, SamplingMode()
    builder = make_tree(tree, device, head, lookup, batch, context)
    frozen = head.for_decoding(model) if builder.nodes > 1 else None
    plain = Runner(model, None, make_tree({"nodes": 1}, device), [])
    drafting, invariant = (Runner(model, frozen, builder, [], flag) for flag in (False, True))
    state, plain_state = (_midway(runner, batch, context) for runner in (drafting, plain))

    @FROZEN_WEIGHTS.on()
    def draft() -> None:
        drafting.draft(state, greedy)

    with torch.no_grad():
        drafted = drafting.draft(state, greedy)
    positions = state.text.lengths[:, None] + drafted.depths

    @FROZEN_WEIGHTS.on()
    def verify() -> None:
        hidden, _ = model.forward(
            drafted.tokens, positions, state.cache, drafted.mask, drafting.layers, drafting.depth
        )
        model.output.best(hidden, None)

    top_p = SamplingMode(samples=True, truncates=True)
    numbers = Sampling(0.8, top_p=0.9).as_numbers(model.spec.vocab_size)
    state.settings.copy_(torch.tensor(numbers)[:, None])  # which a greedy step does not read
    shape = f"{builder.nodes} nodes, depth {builder.depth}" if frozen else "one node"
    works: dict[str, Work] = {
        "plain step": partial(plain.step, plain_state, greedy),
        f"step of {shape}": partial(drafting.step, state, greedy),
        "  drafting": draft,
        "  the base model's pass": verify,
        "the same step, invariant": partial(invariant.step, state, greedy),
        "the same step, sampled with top-p": partial(drafting.step, state, top_p),
    }
    times = {name: milliseconds(work, device, repeats) for name, work in works.items()}
    unit = times["plain step"].median
    text_bytes = batch * context * model.new_cache(1, 1).nbytes
    read = _weights(model.spec) * model.dtype.itemsize + text_bytes
    floor = read / bytes_per_millisecond(device)
    for name, spread in times.items():
        yield {"work": name, "ms": spread, "plain steps": spread.median / unit}
    yield {
        "work": f"reading {'unquantized ' * bool(model.quant)}weights and cache once",
        "ms": floor,
        "plain steps": floor / unit,
    }


def _midway(runner: Runner, size: int, context: int) -> Batch:
    """Finished sequences of `context` random tokens, which steps do not grow."""
    batch = runner.new_batch(size, runner.slots_for(size, context + 1))
    batch.cache.data.normal_()
    batch.text.tokens.random_(runner.model.spec.vocab_size)
    batch.text.lengths.fill_(context)
    if batch.draft_inputs:
        batch.draft_inputs.features.normal_()
        batch.draft_inputs.positions.add_(context - 1)
    return batch


def _weights(spec: ModelSpec) -> int:
    """Those that a step multiplies by."""
    heads, kv_heads, size, mlp_size = layer_sizes(spec)
    layer = 2 * (heads + kv_heads) * size + 3 * mlp_size
    return ((spec.num_layers or 0) * layer + spec.vocab_size) * spec.hidden_size
