"""A mixer's output gate."""

import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, OptionalScalar, as_rows, next_pow2
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.structs import Norm


@triton.jit
def _gate_heads_kernel(
    x: tl.tensor, gate: tl.tensor, gain: tl.tensor, out: tl.tensor, gate_stride: Int,
    eps: OptionalScalar, HEADS: tl.constexpr, D: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    offs, mask = heads * D + dims, (heads < HEADS) & (dims < D)
    scale = 1.0 if gain is None else tl.load(gain + dims, dims < D).to(tl.float32)
    pdl_sync(PDL)
    y = tl.load(x + token * HEADS * D + offs, mask, 0.0).to(tl.float32)
    z = tl.load(gate + token * gate_stride + offs, mask, 0.0).to(tl.float32)
    if eps is not None:
        y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / D + eps) * scale * z
    tl.store(out + token * HEADS * D + offs, y * tl.sigmoid(z), mask)


def gate_heads(x: Tensor, gate: Tensor, norm: Norm | None = None) -> Tensor:
    (heads, head_dim), rows, out = x.shape[2:], as_rows(gate), x.new_empty(gate.shape)
    gain, eps = norm[:2] if norm else (None, None)
    block_heads = max(1024 // next_pow2(head_dim), 1)
    launch(
        _gate_heads_kernel, (len(rows), triton.cdiv(heads, block_heads)),
        x.contiguous(), rows, gain, out, rows.stride(0), eps,
        heads, head_dim, block_heads, next_pow2(head_dim),
    )  # fmt: skip
    return out
