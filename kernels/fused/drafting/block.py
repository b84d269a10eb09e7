"""The elementwise parts of block drafters' layers, in one launch each. Training runs the twins."""

import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, as_rows, needs_grad
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.twins.drafting import block as twin

BLOCK = 1024


@triton.jit(do_not_specialize=["size"])
def _convolve_kernel(
    x: tl.tensor, base: tl.tensor, dynamic: tl.tensor, residual: tl.tensor, out: tl.tensor,
    dynamic_stride: Int, size: Int, HIDDEN: tl.constexpr, TAPS: tl.constexpr,
    GROUPS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    row, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offs, mask = row * HIDDEN + col, col < HIDDEN
    dynamic += row * dynamic_stride + col // (HIDDEN // GROUPS)
    acc = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        weight = tl.load(base + tap * HIDDEN + col, mask).to(tl.float32)
        weight += tl.load(dynamic + tap * GROUPS, mask)
        in_block = col < tl.where(row % size >= tap, HIDDEN, 0)
        acc += weight * tl.load(x + offs - tap * HIDDEN, in_block, 0.0)
    if residual is not None:
        acc += tl.load(residual + offs, mask)
    tl.store(out + offs, acc, mask)


def convolve(x: Tensor, base: Tensor, dynamic: Tensor, residual: Tensor | None = None) -> Tensor:
    if needs_grad(x, base, dynamic, residual):
        return twin.convolve(x, base, dynamic, residual)
    rows, out, (size, hidden) = as_rows(dynamic.flatten(3)), x.new_empty(x.shape), x.shape[2:]
    launch(
        _convolve_kernel, (len(rows), triton.cdiv(hidden, BLOCK)), x.contiguous(),
        base.contiguous(), rows, None if residual is None else residual.contiguous(), out,
        rows.stride(0), size, hidden, *dynamic.shape[3:], BLOCK,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["senders"])
def _gated_message_kernel(
    x: tl.tensor, gate: tl.tensor, sent: tl.tensor, out: tl.tensor, x_stride: Int,
    gate_stride: Int, senders: Int, HIDDEN: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    row = tl.program_id(0).to(tl.int64)
    dim = tl.arange(0, triton.next_power_of_2(HIDDEN))
    col = tl.arange(0, triton.next_power_of_2(WIDTH))
    state = tl.load(x + row // senders * x_stride + dim, dim < HIDDEN, 0.0).to(tl.float32)
    logit = tl.load(gate + row // senders * gate_stride + col, col < WIDTH).to(tl.float32)
    logit += tl.load(sent + 2 * row * WIDTH + col, col < WIDTH)
    message = tl.load(sent + (2 * row + 1) * WIDTH + col, col < WIDTH)
    rms = tl.sqrt(tl.sum(state * state) / HIDDEN)
    tl.store(out + row * WIDTH + col, rms * tl.sigmoid(logit) * message, col < WIDTH)


def gated_message(x: Tensor, gate: Tensor, sent: Tensor) -> Tensor:
    if needs_grad(x, gate, sent):
        return twin.gated_message(x, gate, sent)
    x, gate, senders = as_rows(x), as_rows(gate), sent.shape[-2]
    out = sent.new_empty(*sent.shape[:-1], gate.shape[1])
    launch(
        _gated_message_kernel, (len(x) * senders,), x, gate, sent.contiguous(), out,
        x.stride(0), gate.stride(0), senders, x.shape[1], gate.shape[1],
    )  # fmt: skip
    return out
