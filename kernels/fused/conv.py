"""A short causal convolution for each channel, over a text or along the paths of a tree."""

import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, Struct, as_rows
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync

BLOCK = tl.constexpr(1024)  # channels


@triton.jit
def _tile(C: tl.constexpr, W: tl.constexpr) -> Struct:
    """How far back each row is, this program's channels, and their mask. W is at most 8."""
    back = tl.arange(0, 4 if W <= 4 else 8)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return back, cols, (back < W) & (cols < C)


@triton.jit(do_not_specialize=["nodes"])
def _causal_conv_kernel(
    x: tl.tensor, taps: tl.tensor, window: tl.tensor, lengths: tl.tensor, positions: tl.tensor,
    recent: tl.tensor, out: tl.tensor, nodes: Int, x_stride: Int, C: tl.constexpr,
    W: tl.constexpr, NUM_RECENT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, seq = tl.program_id(0).to(tl.int64), (tl.program_id(0) // nodes).to(tl.int64)
    back, cols, mask = _tile(C, W)
    weights = tl.load(taps + (W - 1 - back) * C + cols, mask, 0.0).to(tl.float32)
    pdl_sync(PDL)
    position = tl.load(positions + token).to(tl.int32) - back
    if recent is None:
        row = token - seq * nodes - back
    else:
        row = tl.load(recent + (token + 1) * NUM_RECENT - 1 - back) - tl.load(lengths + seq)
    mask &= position >= 0
    new = tl.load(x + (seq * nodes + row) * x_stride + cols, mask & (row >= 0), 0.0)
    old = tl.load(window + (seq * W + position % W) * C + cols, mask & (row < 0), 0.0)
    total = tl.sum((new.to(tl.float32) + old.to(tl.float32)) * weights, 0, keep_dims=True)
    tl.store(out + token * C + cols, total * tl.sigmoid(total), cols < C)


def causal_conv(
    x: Tensor,
    taps: Tensor,
    window: Tensor,
    lengths: Tensor,
    positions: Tensor,
    recent: Tensor | None,
    out: Tensor,
) -> None:
    """`taps`, `window` and `out` are contiguous."""
    rows, (width, channels) = as_rows(x), taps.shape
    launch(
        _causal_conv_kernel, (len(rows), triton.cdiv(channels, BLOCK.value)),
        rows, taps, window, lengths.contiguous(), positions.contiguous(),
        None if recent is None else recent.contiguous(), out, x.shape[1], rows.stride(0),
        channels, width, 0 if recent is None else recent.shape[2],
    )  # fmt: skip


@triton.jit(do_not_specialize=["batch", "nodes", "path_length"])
def _commit_conv_kernel(
    window: tl.tensor, x: tl.tensor, ends: tl.tensor, counts: tl.tensor, path: tl.tensor,
    batch: Int, nodes: Int, path_length: Int, x_stride: Int,
    C: tl.constexpr, W: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    layer_seq, seq = tl.program_id(0).to(tl.int64), tl.program_id(0) % batch
    back, cols, mask = _tile(C, W)
    pdl_sync(PDL)
    position, row = tl.load(ends + seq).to(tl.int32) - 1 - back, tl.load(counts + seq) - 1 - back
    mask &= row >= 0
    if path is not None:
        row = tl.load(path + seq * path_length + row, row >= 0, 0)
    new = tl.load(x + (layer_seq * nodes + row) * x_stride + cols, mask)
    tl.store(window + (layer_seq * W + position % W) * C + cols, new, mask)


def commit_conv(
    window: Tensor, x: Tensor, ends: Tensor, counts: Tensor, path: Tensor | None = None
) -> None:
    """`window` is contiguous."""
    rows, (layers, batch, width, channels) = as_rows(x), window.shape
    launch(
        _commit_conv_kernel, (layers * batch, triton.cdiv(channels, BLOCK.value)),
        window, rows, ends.contiguous(), counts.contiguous(),
        None if path is None else path.contiguous(), batch, x.shape[2],
        0 if path is None else path.shape[1], rows.stride(0),
        channels, width,
    )  # fmt: skip
