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
from drafthead.kernels.structs import Affine, Gathered, NGrams, Norm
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
def _row_start(rows: Struct, row: Int, count: Int) -> tl.tensor:
    """`rows` starts with what `_row_args` gives."""
    if rows[2] is None:
        start = rows[0] + row * rows[1]
    else:
        start = rows[0] + row // count * rows[3] + tl.load(rows[2] + row) * rows[1]
    return start


def _row_args(x: Tensor | Gathered) -> tuple[Any, ...]:
    """The source, its row stride, and if it is gathered, the nodes and its batch stride."""
    if isinstance(x, Gathered):
        source = _flatten_features(x.source)
        return source, source.stride(1), x.nodes.contiguous(), source.stride(0)
    rows = as_rows(x)
    return rows, rows.stride(0), None, None


@triton.jit
def _normalize_row(args: Struct, out: tl.tensor, row: Int, count: Int, WIDTH: tl.constexpr) -> None:
    """`args` ends with a scale, a shift and an eps, which may be None."""
    col = tl.arange(0, triton.next_power_of_2(WIDTH))
    x = tl.load(_row_start(args, row, count) + col, col < WIDTH, 0.0).to(tl.float32)
    scale = 1.0 if args[4] is None else tl.load(args[4] + col, col < WIDTH).to(tl.float32)
    shift = 0.0 if args[5] is None else tl.load(args[5] + col, col < WIDTH).to(tl.float32)
    if args[6] is not None:
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + args[6])
    tl.store(out + col, x * scale + shift, col < WIDTH)


@triton.jit
def _ngram_row(
    args: Struct, out: tl.tensor, row: Int, count: Int, ROWS: tl.constexpr, E: tl.constexpr
) -> None:
    """`args` has the rows of the previous tokens, then the tokens and the table."""
    unigram = tl.load(args[4] + row) + 1
    bigram = (unigram * HASH_FACTOR + tl.load(_row_start(args, row, count)) + 1) % HASH_MODULUS
    col = tl.arange(0, triton.next_power_of_2(2 * E))
    offs = tl.where(col < E, unigram % ROWS, bigram % ROWS - 1) * E + col
    tl.store(out + col, tl.load(args[5] + offs, col < 2 * E) * NGRAM_GAIN, col < 2 * E)


@triton.jit(do_not_specialize=["count"])
def _norm_concat_kernel(
    a: Struct, b: Struct, ngrams: Struct, out: tl.tensor, count: Int, A_WIDTH: tl.constexpr,
    B_WIDTH: tl.constexpr, NGRAM_ROWS: tl.constexpr, NGRAM_WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    row = tl.program_id(0).to(tl.int64)
    out += row * (A_WIDTH + B_WIDTH + 2 * NGRAM_WIDTH)
    if tl.program_id(1) == 0:
        _normalize_row(a, out, row, count, A_WIDTH)
    elif tl.program_id(1) == 1:
        _normalize_row(b, out + A_WIDTH, row, count, B_WIDTH)
    elif NGRAM_ROWS:
        _ngram_row(ngrams, out + A_WIDTH + B_WIDTH, row, count, NGRAM_ROWS, NGRAM_WIDTH)


def norm_concat(
    a: Tensor | Gathered,
    b: Tensor | Gathered,
    a_norm: Norm | Affine | None = None,
    b_norm: Norm | Affine | None = None,
    ngrams: NGrams | None = None,
) -> Tensor:
    first, second = (x.source if isinstance(x, Gathered) else x for x in (a, b))
    weights = [x for part in (a_norm, b_norm, ngrams) for x in part or () if isinstance(x, Tensor)]
    shape = a.nodes.shape if isinstance(a, Gathered) else a.shape[:-1]
    widths = first.shape[-1], second.shape[-1]
    table_shape = ngrams.table.shape if ngrams else (0, 0)
    if needs_grad(first, second, *weights) or 0 in (*shape, *widths):
        pairs = (a, a_norm), (b, b_norm)
        parts = [twin.normalize(twin.as_tensor(x), norm, rms_norm) for x, norm in pairs]
        parts += [twin.ngram_embeddings(ngrams, second.dtype)] if ngrams else []
        return torch.cat(parts, -1)
    ngram_args = None
    if ngrams:
        table, tokens, previous = ngrams
        rows = _row_args(previous if isinstance(previous, Gathered) else previous[..., None])
        ngram_args = *rows, tokens.contiguous(), table.contiguous()
    width, dtype = sum(widths) + 2 * table_shape[1], torch.result_type(first, second)
    out = first.new_empty(*shape, width, dtype=dtype)
    launch(
        _norm_concat_kernel, (shape.numel(), 3 if ngrams else 2), _normalize_args(a, a_norm),
        _normalize_args(b, b_norm), ngram_args, out, shape[1:].numel(), *widths, *table_shape,
        num_warps=min(max(next_pow2(max(widths)) // 512, 2), 16),
    )  # fmt: skip
    return out


def _normalize_args(x: Tensor | Gathered, norm: Norm | Affine | None) -> tuple[Any, ...]:
    if isinstance(norm, Affine):
        return *_row_args(x), norm.scale.contiguous(), norm.shift.contiguous(), None
    gain, eps = norm[:2] if norm else (None, None)
    return *_row_args(x), None if gain is None else gain.contiguous(), None, eps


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
