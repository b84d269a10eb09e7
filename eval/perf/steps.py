"""What a step costs, by phase, beside a plain step and the time that reading the weights takes."""

import copy
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from drafthead.decoding.batch import Batch
from drafthead.decoding.planning.planner import Planner
from drafthead.decoding.runner import Runner
from drafthead.decoding.sampling import Sampling, SamplingMode
from drafthead.decoding.trees import is_automatic, make_tree
from drafthead.drafters.base import Drafter
from drafthead.errors import InputError
from drafthead.eval.perf.timer import Row, bytes_per_millisecond, milliseconds
from drafthead.kernels.cuda_graphs import Work
from drafthead.kernels.modes import FROZEN_WEIGHTS
from drafthead.kernels.twins.experts import route
from drafthead.models.base import BaseModel
from drafthead.models.native.experts import SparseMoE
from drafthead.models.native.layer import FeedForward, ForwardPass, Residual
from drafthead.models.native.model import NativeModel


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
    builder, head = make_tree(tree, device, head, lookup), head.for_decoding(model)
    if is_automatic(tree):
        builder = Planner(model, head, lookup).tree(batch, context)
    frozen = head if builder.nodes > 1 else None
    plain = Runner(model, None, make_tree({"nodes": 1}, device), [])
    drafting, invariant = (Runner(model, frozen, builder, [], flag) for flag in (False, True))
    state, plain_state = (_midway(runner, batch, context) for runner in (drafting, plain))

    @FROZEN_WEIGHTS.on()
    def draft() -> None:
        drafting.draft(state, greedy)

    top_p = SamplingMode(samples=True, truncates=True)
    numbers = Sampling(0.8, top_p=0.9).as_numbers(model.spec.vocab_size)
    state.settings.copy_(torch.tensor(numbers)[:, None])  # which a greedy step does not read
    shape = f"{builder.nodes} nodes, depth {builder.depth}" if frozen else "one node"
    works: dict[str, Work] = {
        "plain step": partial(plain.step, plain_state, greedy),
        f"step of {shape}": partial(drafting.step, state, greedy),
        "  drafting": draft,
        "  the base model's pass": _base_pass(model, drafting, state),
        "the same step, invariant": partial(invariant.step, state, greedy),
        "the same step, sampled with top-p": partial(drafting.step, state, top_p),
    }
    times = {name: milliseconds(work, device, repeats) for name, work in works.items()}
    unit = times["plain step"].median
    text_bytes = batch * model.new_cache(1, context).nbytes
    weights = model.layer_weights.read(batch) + model.output.weight.numel()
    read = weights * model.dtype.itemsize + text_bytes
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


def _base_pass(model: BaseModel, runner: Runner, batch: Batch) -> Work:
    """A step's pass of `model`, with its LM head, over a tree that is drafted once."""
    with torch.no_grad():
        tree = runner.draft(batch, SamplingMode())
    positions = batch.text.lengths[:, None] + tree.depths

    @FROZEN_WEIGHTS.on()
    def verify() -> None:
        hidden, _ = model.forward(
            tree.tokens, positions, batch.cache, tree.mask, runner.layers, runner.depth
        )
        model.output.best(hidden, None)

    return verify


@dataclass(frozen=True)
class _Counting(FeedForward):
    block: SparseMoE
    touched: list[int]  # gets the number of routed experts in each pass

    def forward(self, stream: Residual, inputs: ForwardPass) -> Residual:
        experts = self.block.experts
        ids, _ = route(self.block.router(stream).flatten(0, 1), experts)
        self.touched.append(len(ids.unique()) - experts.shared)
        return self.block.forward(stream, inputs)


def time_experts(
    model: NativeModel, head: Drafter, sizes: Sequence[int], context: int, repeats: int
) -> Iterator[Row]:
    """For plain decoding and a tree of each size: the experts touched, and the break-even τ."""
    blocks = [x.feed_forward for x in model.layers if isinstance(x.feed_forward, SparseMoE)]
    if not blocks:
        raise InputError("The part experts needs a shape with experts, such as qwen3_30b_a3b.")
    device, frozen = model.device, head.for_decoding(model)
    experts, bandwidth, plain = blocks[0].experts, bytes_per_millisecond(device), None
    expert_bytes = len(blocks) * (experts.gate_up[0].nbytes + experts.down[0].nbytes)
    other_bytes = model.layer_weights.dense * model.dtype.itemsize + model.output.weight.nbytes
    other_bytes += model.new_cache(1, context).nbytes
    for nodes in sorted({1, *sizes}):
        tree = make_tree({"nodes": nodes}, device, head)
        runner = Runner(model, frozen if nodes > 1 else None, tree, [])
        batch = _midway(runner, 1, context)
        step = milliseconds(partial(runner.step, batch, SamplingMode()), device, repeats)
        plain = plain or step.median
        touched = _experts_touched(model, runner, batch)
        verifying = milliseconds(_base_pass(model, runner, batch), device, repeats)
        floor = (other_bytes + touched * expert_bytes) / bandwidth
        yield {
            "nodes": nodes,
            "experts a layer": touched,
            "pass ms": verifying,
            "floor ms": floor,
            "floors": verifying.median / floor,
            "step ms": step,
            "break-even τ": step.median / plain,
        }


@torch.no_grad()
def _experts_touched(model: NativeModel, runner: Runner, batch: Batch) -> float:
    touched: list[int] = []
    counting = copy.copy(model)
    counting.layers = [
        replace(layer, feed_forward=_Counting(layer.feed_forward, touched))
        if isinstance(layer.feed_forward, SparseMoE)
        else layer
        for layer in model.layers
    ]
    _base_pass(counting, runner, batch)()
    return statistics.fmean(touched)
