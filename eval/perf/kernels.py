"""Timing a layer's ops at a model's sizes: the kernel, its twin, and a bare cuBLAS GEMM."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.eval.perf.shapes import layer_sizes
from drafthead.eval.perf.timer import Row, Spread, milliseconds
from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS
from drafthead.kernels.quantization import QMAX, quantize
from drafthead.kernels.structs import Norm
from drafthead.models.base import BaseModel
from drafthead.models.cache import tree_span

COLD_BYTES = 128 << 20  # of weights that the calls cycle through, so that L2 is always cold
MOST_CALLS = 48
Call = Callable[[Any], object]


def time_kernels(
    model: BaseModel, rows: Sequence[int], context: int, repeats: int
) -> Iterator[Row]:
    has_kernels = ops.uses_triton(model.device)

    def microseconds(call: Call, operands: Sequence[Any], backend: ops.Backend) -> Spread:
        def work() -> None:
            with ops.using(backend), FROZEN_WEIGHTS.on():
                for operand in operands:
                    call(operand)

        return milliseconds(work, model.device, repeats).times(1000 / len(operands))

    for count in rows:
        for name, call, operands, x in _cases(model, count, context):
            yield {
                "op": name,
                "rows": count,
                "kernel µs": microseconds(call, operands, "triton") if has_kernels else None,
                "twin µs": microseconds(call, operands, "twins"),
                "BLAS alone µs": (
                    None if x is None else microseconds(partial(F.linear, x), operands, "twins")
                ),
            }


def _cases(
    model: BaseModel, rows: int, context: int
) -> Iterator[tuple[str, Call, list[Any], Tensor | None]]:
    """Each op's name, its call, the weights to cycle through, and the input of a bare GEMM."""
    spec, norm = model.spec, Norm(None, 1e-5)
    hidden, (heads, kv_heads, size, mlp_size) = spec.hidden_size, layer_sizes(spec)

    def random(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=model.dtype, device=model.device).normal_(0, 0.1)

    def copies(*shape: int) -> list[Tensor]:
        first = random(*shape)
        count = min(max(COLD_BYTES // first.nbytes, 2), MOST_CALLS)
        return [first, *(random(*shape) for _ in range(count - 1))]

    x, q = random(1, rows, hidden), random(1, rows, heads, size)
    inner, cache = random(1, rows, mlp_size), model.new_cache(1, context + rows)
    cache.lengths.fill_(context)
    angles = tuple(random(2, 1, rows, size // 2).float())
    mask = torch.eye(rows, dtype=torch.bool, device=model.device)[None].clone()
    mask[..., 0] = True
    visible, seen = tree_span(mask, cache.lengths, 1), q.flatten(2)

    def qkv(weight: Tensor) -> Tensor:
        return ops.qkv_rope_cache(x, weight, None, norm, angles, cache.data[0], cache.lengths)  # type: ignore[arg-type]

    def attend(kv: Tensor) -> Tensor:
        return ops.tree_attention(q, kv[0], kv[1], visible)

    def best(weight: Tensor) -> object:
        return ops.top_tokens(x, 1, weight=weight)

    gated = partial(ops.linear, x, norm=norm, activation="swiglu")
    gate_up = copies(2 * mlp_size, hidden)
    yield "norm, QKV, RoPE, cache", qkv, copies((heads + 2 * kv_heads) * size, hidden), x
    yield "attention", attend, copies(*cache.data.shape[1:]), None
    yield (
        "out, residual",
        partial(ops.linear, seen, residual=x),
        copies(hidden, heads * size),
        seen,
    )
    yield "norm, gate, up, SwiGLU", gated, gate_up, x
    for kind in QMAX:
        yield f"the same in {kind}", gated, [quantize(weight, kind) for weight in gate_up], None
    down = partial(ops.linear, inner, residual=x)
    yield "down, residual", down, copies(hidden, mlp_size), inner
    yield "logits, argmax", best, copies(spec.vocab_size, hidden), x
