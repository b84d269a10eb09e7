"""A drafter's data movement: gathering nodes, concatenating two inputs, and writing its cache."""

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
from drafthead.kernels.structs import Affine, NGrams, Norm
from drafthead.kernels.twins.drafting import gather_scatter as twin

GATHER_BLOCK = 1024
SPAN_BLOCK = 128
HASH_FACTOR, HASH_MODULUS = tl.constexpr(twin.HASH_FACTOR), tl.constexpr(twin.HASH_MODULUS)
NGRAM_GAIN = tl.constexpr(twin.NGRAM_GAIN)


@triton.jit(do_not_specialize=["count"])
def _gather_nodes_kernel(
    tensors: Struct, outs: Struct, layouts: Struct, nodes: tl.tensor, count: Int,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`layouts` has three integers for each tensor: its width, batch stride and node stride."""
    pdl_sync(PDL)
    row = tl.program_id(0).to(tl.int64)
    node, col = tl.load(nodes + row), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    for i in tl.static_range(len(tensors)):
        if tl.program_id(1) == i:
            source = tensors[i] + row // count * layouts[3 * i + 1] + node * layouts[3 * i + 2]
            mask = col < layouts[3 * i]
            tl.store(outs[i] + row * layouts[3 * i] + col, tl.load(source + col, mask), mask)


def gather_nodes(
    tensors: tuple[Tensor, ...], nodes: Tensor, out: tuple[Tensor, ...] | None = None
) -> tuple[Tensor, ...]:
    if needs_grad(*tensors) or not nodes.numel():
        return twin.gather_nodes(tensors, nodes, out)
    outs = out or tuple(x.new_empty(*nodes.shape, *x.shape[2:]) for x in tensors)
    copies = [(_flatten_features(x), y) for x, y in zip(tensors, outs, strict=True) if y.numel()]
    if copies:
        sources, targets = zip(*copies, strict=True)
        layouts = tuple(n for x in sources for n in (x.shape[2], *x.stride()[:2]))
        grid = (nodes.numel(), len(copies), triton.cdiv(max(layouts[::3]), GATHER_BLOCK))
        args = (sources, targets, layouts, nodes.contiguous(), nodes.shape[1])
        launch(_gather_nodes_kernel, grid, *args, GATHER_BLOCK)
    return outs


def _flatten_features(x: Tensor) -> Tensor:
    flat = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    return flat if flat.shape[2] == 1 or flat.stride(2) == 1 else flat.contiguous()


@triton.jit
def _normalize_row(args: Struct, out: tl.tensor, row: Int, WIDTH: tl.constexpr) -> None:
    """`args` is (x, row stride, scale, shift, eps). The last three may be None."""
    col = tl.arange(0, triton.next_power_of_2(WIDTH))
    x = tl.load(args[0] + row * args[1] + col, col < WIDTH, 0.0).to(tl.float32)
    scale = 1.0 if args[2] is None else tl.load(args[2] + col, col < WIDTH).to(tl.float32)
    shift = 0.0 if args[3] is None else tl.load(args[3] + col, col < WIDTH).to(tl.float32)
    if args[4] is not None:
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + args[4])
    tl.store(out + col, x * scale + shift, col < WIDTH)


@triton.jit
def _ngram_row(
    ngrams: Struct, out: tl.tensor, row: Int, ROWS: tl.constexpr, E: tl.constexpr
) -> None:
    unigram = tl.load(ngrams.tokens + row) + 1
    bigram = (unigram * HASH_FACTOR + tl.load(ngrams.previous + row) + 1) % HASH_MODULUS
    col = tl.arange(0, triton.next_power_of_2(2 * E))
    offs = tl.where(col < E, unigram % ROWS, bigram % ROWS - 1) * E + col
    tl.store(out + col, tl.load(ngrams.table + offs, col < 2 * E) * NGRAM_GAIN, col < 2 * E)


@triton.jit
def _norm_concat_kernel(
    a: Struct, b: Struct, ngrams: Struct, out: tl.tensor, A_WIDTH: tl.constexpr,
    B_WIDTH: tl.constexpr, NGRAM_ROWS: tl.constexpr, NGRAM_WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    row = tl.program_id(0).to(tl.int64)
    out += row * (A_WIDTH + B_WIDTH + 2 * NGRAM_WIDTH)
    if tl.program_id(1) == 0:
        _normalize_row(a, out, row, A_WIDTH)
    elif tl.program_id(1) == 1:
        _normalize_row(b, out + A_WIDTH, row, B_WIDTH)
    elif ngrams is not None:
        _ngram_row(ngrams, out + A_WIDTH + B_WIDTH, row, NGRAM_ROWS, NGRAM_WIDTH)


def norm_concat(
    a: Tensor,
    b: Tensor,
    a_norm: Norm | Affine | None = None,
    b_norm: Norm | Affine | None = None,
    ngrams: NGrams | None = None,
) -> Tensor:
    parts = (a_norm, b_norm, ngrams)
    weights = [x for part in parts for x in part or () if isinstance(x, Tensor)]
    if needs_grad(a, b, *weights) or not (a.numel() and b.numel()):
        halves = [twin.normalize(a, a_norm, rms_norm), twin.normalize(b, b_norm, rms_norm)]
        return torch.cat(
            [*halves, twin.ngram_embeddings(ngrams, b.dtype)] if ngrams else halves, -1
        )
    widths, table_shape = (a.shape[-1], b.shape[-1]), ngrams.table.shape if ngrams else (0, 0)
    out = a.new_empty(
        *a.shape[:-1], sum(widths) + 2 * table_shape[1], dtype=torch.result_type(a, b)
    )
    launch(
        _norm_concat_kernel, (a.numel() // widths[0], 3 if ngrams else 2),
        _normalize_args(a, a_norm), _normalize_args(b, b_norm),
        ngrams and NGrams(*(x.contiguous() for x in ngrams)), out, *widths, *table_shape,
        num_warps=min(max(next_pow2(max(widths)) // 512, 2), 16),
    )  # fmt: skip
    return out


def _normalize_args(x: Tensor, norm: Norm | Affine | None) -> tuple[Any, ...]:
    rows = as_rows(x)
    if isinstance(norm, Affine):
        return rows, rows.stride(0), norm.scale.contiguous(), norm.shift.contiguous(), None
    gain, eps = norm[:2] if norm else (None, None)
    return rows, rows.stride(0), None if gain is None else gain.contiguous(), None, eps


@triton.jit(do_not_specialize=["count"])
def _write_kv_kernel(
    keys: tl.tensor, values: tl.tensor, slots: tl.tensor, cache: tl.tensor, key_stride: Int,
    value_stride: Int, strides: Struct, count: Int,
    HEADS: tl.constexpr, D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None].to(tl.int64)
    dim = tl.arange(0, triton.next_power_of_2(D))[None, :]
    mask, slot = (head < HEADS) & (dim < D), tl.load(slots + token)
    key = tl.load(keys + token * key_stride + head * D + dim, mask)
    value = tl.load(values + token * value_stride + head * D + dim, mask)
    cache += token // count * strides[1] + head * strides[2] + slot * strides[3] + dim * strides[4]
    tl.store(cache, key, mask)
    tl.store(cache + strides[0], value, mask)


def write_kv(keys: Tensor, values: Tensor, slots: Tensor, cache: Tensor) -> None:
    _, count, heads, head_dim = keys.shape
    k, v = as_rows(keys.flatten(2)), as_rows(values.flatten(2))
    launch(
        _write_kv_kernel, (len(k),), k, v, slots.contiguous(), cache, k.stride(0), v.stride(0),
        cache.stride(), count, heads, head_dim,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _window_span_kernel(
    positions: tl.tensor, ends: tl.tensor, firsts: tl.tensor, count: Int, window: Int,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    end = tl.load(positions + offs, offs < count) + 1
    tl.store(ends + offs, end, offs < count)
    tl.store(firsts + offs, tl.maximum(end - window, 0), offs < count)


def window_span(positions: Tensor, window: int) -> tuple[Tensor, Tensor]:
    end, first = (positions.new_empty(positions.shape) for _ in range(2))
    count = positions.numel()
    grid = (triton.cdiv(count, SPAN_BLOCK),)
    launch(_window_span_kernel, grid, positions.contiguous(), end, first, count, window, SPAN_BLOCK)
    return end, first
