"""Choosing nodes from a whole state, joining two vectors, and filling a cache: a launch each."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, Struct, as_rows, needs_grad, next_pow2
from drafthead.kernels.fused.norm import rms_norm
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.structs import Affine, Norm
from drafthead.kernels.twins import gather_scatter as twin

BLOCK = 1024


@triton.jit(do_not_specialize=["count"])
def _gather_nodes(
    parts: Struct, outs: Struct, shapes: Struct, nodes: tl.tensor, count: Int,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    at = tl.program_id(0).to(tl.int64)
    node, col = tl.load(nodes + at), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    for i in tl.static_range(len(parts)):
        if tl.program_id(1) == i:
            source = parts[i] + at // count * shapes[3 * i + 1] + node * shapes[3 * i + 2]
            inside = col < shapes[3 * i]
            tl.store(outs[i] + at * shapes[3 * i] + col, tl.load(source + col, inside), inside)


def gather_nodes(
    parts: tuple[Tensor, ...], nodes: Tensor, out: tuple[Tensor, ...] | None = None
) -> tuple[Tensor, ...]:
    if needs_grad(*parts) or not nodes.numel():
        return twin.gather_nodes(parts, nodes, out)
    outs = out or tuple(part.new_empty(*nodes.shape, *part.shape[2:]) for part in parts)
    moved = [(_flat(part), to) for part, to in zip(parts, outs, strict=True) if to.numel()]
    if moved:
        sources, targets = zip(*moved, strict=True)
        shapes = tuple(n for x in sources for n in (x.shape[2], *x.stride()[:2]))
        grid = (nodes.numel(), len(moved), triton.cdiv(max(shapes[::3]), BLOCK))
        launch(
            _gather_nodes, grid, sources, targets, shapes, nodes.contiguous(), nodes.shape[1], BLOCK
        )
    return outs


def _flat(part: Tensor) -> Tensor:
    flat = part.reshape(*part.shape[:2], math.prod(part.shape[2:]))
    return flat if flat.shape[2] == 1 or flat.stride(2) == 1 else flat.contiguous()


@triton.jit
def _scale_into(side: Struct, out: tl.tensor, row: Int, WIDTH: tl.constexpr) -> None:
    """`side` is x, its stride, a scale, a shift and an epsilon."""
    col = tl.arange(0, triton.next_power_of_2(WIDTH))
    x = tl.load(side[0] + row * side[1] + col, col < WIDTH, 0.0).to(tl.float32)
    scale = 1.0 if side[2] is None else tl.load(side[2] + col, col < WIDTH).to(tl.float32)
    shift = 0.0 if side[3] is None else tl.load(side[3] + col, col < WIDTH).to(tl.float32)
    if side[4] is not None:
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + side[4])
    tl.store(out + col, x * scale + shift, col < WIDTH)


@triton.jit
def _norm_concat(
    a: Struct, b: Struct, out: tl.tensor, A: tl.constexpr, B: tl.constexpr, PDL: tl.constexpr
) -> None:
    pdl_sync(PDL)
    row = tl.program_id(0).to(tl.int64)
    if tl.program_id(1) == 0:
        _scale_into(a, out + row * (A + B), row, A)
    else:
        _scale_into(b, out + row * (A + B) + A, row, B)


def norm_concat(
    a: Tensor, b: Tensor, a_by: Norm | Affine | None = None, b_by: Norm | Affine | None = None
) -> Tensor:
    scales = [x for by in (a_by, b_by) for x in by or () if isinstance(x, Tensor)]
    if needs_grad(a, b, *scales) or not (a.numel() and b.numel()):
        return torch.cat([twin.scaled(a, a_by, rms_norm), twin.scaled(b, b_by, rms_norm)], dim=-1)
    widths = a.shape[-1], b.shape[-1]
    out = a.new_empty(*a.shape[:-1], sum(widths), dtype=torch.result_type(a, b))
    warps = min(max(next_pow2(max(widths)) // 512, 2), 16)
    grid = (a.numel() // widths[0], 2)
    launch(_norm_concat, grid, _side(a, a_by), _side(b, b_by), out, *widths, num_warps=warps)
    return out


def _side(x: Tensor, by: Norm | Affine | None) -> tuple[Any, ...]:
    rows = as_rows(x)
    if isinstance(by, Affine):
        return rows, rows.stride(0), by.scale.contiguous(), by.shift.contiguous(), None
    gain, eps = by[:2] if by else (None, None)
    return rows, rows.stride(0), None if gain is None else gain.contiguous(), None, eps


@triton.jit(do_not_specialize=["count"])
def _write_kv(
    keys: tl.tensor, values: tl.tensor, slots: tl.tensor, cache: tl.tensor, key_stride: Int,
    value_stride: Int, strides: Struct, count: Int, HEADS: tl.constexpr, SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None].to(tl.int64)
    dim = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    inside, slot = (head < HEADS) & (dim < SIZE), tl.load(slots + token)
    key = tl.load(keys + token * key_stride + head * SIZE + dim, inside)
    value = tl.load(values + token * value_stride + head * SIZE + dim, inside)
    cache += token // count * strides[1] + head * strides[2] + slot * strides[3] + dim * strides[4]
    tl.store(cache, key, inside)
    tl.store(cache + strides[0], value, inside)


def write_kv(keys: Tensor, values: Tensor, slots: Tensor, cache: Tensor) -> None:
    (_, count, heads, size), k, v = keys.shape, as_rows(keys.flatten(2)), as_rows(values.flatten(2))
    launch(
        _write_kv, (len(k),), k, v, slots.contiguous(), cache, k.stride(0), v.stride(0),
        cache.stride(), count, heads, size,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _window_span(
    positions: tl.tensor, ends: tl.tensor, firsts: tl.tensor, count: Int, reach: Int,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    end = tl.load(positions + at, at < count) + 1
    tl.store(ends + at, end, at < count)
    tl.store(firsts + at, tl.maximum(end - reach, 0), at < count)


def window_span(positions: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    end, first = (positions.new_empty(positions.shape) for _ in range(2))
    count = positions.numel()
    launch(
        _window_span,
        (triton.cdiv(count, 128),),
        positions.contiguous(),
        end,
        first,
        count,
        reach,
        128,
    )
    return end, first
