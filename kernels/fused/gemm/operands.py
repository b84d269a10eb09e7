"""The host side of a GEMM: its kernel arguments, and any launches before the epilogue's kernel."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from drafthead.kernels.fused.common import as_rows, next_pow2, unit_stride
from drafthead.kernels.fused.gemm import tma, w8a8
from drafthead.kernels.fused.gemm.mainloop import split_k_kernel
from drafthead.kernels.fused.gemm.plans import Plan, Problem, choose_plan, plan_epilogue
from drafthead.kernels.fused.norm import rms_norm
from drafthead.kernels.fused.runtime.hardware import has_fp8, is_compiled, shared_memory
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.quantization import GROUP_SIZE, Quantized, Weight
from drafthead.kernels.structs import Norm
from drafthead.kernels.twins import gemm as twin


class Operands(NamedTuple):
    x: Tensor  # [M, K]; on the "epilogue" path, the results [split_k, M, N] to sum
    weight: Tensor | None
    scales: Tensor | None
    bias: Tensor | None
    x_stride: int
    weight_stride: int
    eps: float | None = None  # of a fused RMSNorm
    squares: Tensor | None = None  # as in `Norm`
    row_scales: Tensor | None = None  # [M, 1], on the "epilogue" path


@dataclass(frozen=True)
class GemmConfig(Plan):
    """A plan, with all the other compile-time constants of its kernel."""

    n: int = 0
    k: int = 0
    packed_k: int = 0  # the stored length of a weight row; int4 is packed and padded
    pair_stride: int = 0  # if not 0, a tile holds column i together with column i + pair_stride
    tail_k: int = 0  # the skinny path covers K with two blocks: block_k and this
    norm_partials: int = 0  # the columns of `Operands.squares`
    int4: bool = False
    use_ptx: bool = False
    precision: str = "ieee"  # by default `tl.dot` would round fp32 inputs to tf32

    @property
    def tiles_n(self) -> int:
        return -(-self.n // (self.block_n - self.idle_n))

    def num_tiles(self, m: int) -> int:
        return triton.cdiv(m, self.block_m) * self.tiles_n

    @property
    def is_precomputed(self) -> bool:
        """Whether `Operands.x` is already `x @ weight.T`, but for any `Operands.scales`."""
        return self.path == "epilogue" and self.split_k == 1


def launch_gemm(
    kernel: Any, grid: tuple[int, ...], args: Operands, *rest: Any, config: GemmConfig
) -> None:
    """For a kernel that takes `args`, the two TMA descriptors, the rest, and then `CFG`."""
    descriptors = tma.descriptors(args.x, args.weight, config, config.pair_stride)
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    launch(kernel, grid, args, *descriptors, *rest, config, **options)


def prepare_gemm(
    x: Tensor,
    weight: Weight | None,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    pair_stride: int = 0,
    topk: bool = False,
    persistent: bool = False,
    gumbel: bool = False,
) -> tuple[Operands, int, GemmConfig]:
    """The operands, M and the config for a kernel that calls `gemm_tile`.

    First runs what the plan leaves out of that kernel: the norm, cuBLAS or the split-K pass.
    Without a weight, x is taken as the GEMM's result.
    """
    x, bias = as_rows(x), None if bias is None else bias.contiguous()
    m, k = x.shape
    if weight is None:
        return _epilogue_only(Operands(x[None], None, None, bias, 0, 0), pair_stride)
    if isinstance(weight, Quantized) and weight.rounds_inputs:
        if not w8a8.can_multiply(x, weight):
            return prepare_gemm(twin.linear(x, weight, norm=norm), None, bias, None, pair_stride)
        y, row_scales = w8a8.unscaled_product(x, weight, norm)
        rest = Operands(y[None], None, weight.scales, bias, 0, 0, row_scales=row_scales)
        return _epilogue_only(rest, pair_stride)
    if isinstance(weight, Quantized) and weight.kind == "fp8" and not has_fp8(x.device):
        weight = weight.dequantize(x.dtype)
    if isinstance(weight, Quantized):
        kind, values, scales = weight.kind, weight.values, weight.scales
    else:
        kind, values, scales = None, unit_stride(weight), None
    fp32 = torch.float32 in (x.dtype, values.dtype)
    problem = Problem(m, len(values), k, fp32, kind, topk, persistent, gumbel, tma=True)
    plan = choose_plan(problem)
    if plan.tma and not tma.can_load(x, values, plan, pair_stride):
        plan = choose_plan(problem._replace(tma=False))
    problem = problem._replace(m=0)  # so that every M shares a cached config

    if norm is not None and not _fuses_norm(plan, norm, kind):
        x, norm = rms_norm(x, norm.weight, norm.eps), None
    if plan.path == "cublas":
        dense = weight.dequantize(x.dtype) if isinstance(weight, Quantized) else weight
        return prepare_gemm(x.to(dense.dtype) @ dense.T, None, bias, pair_stride=pair_stride)

    eps, squares = (None, None) if norm is None else (float(norm.eps), norm.squares)
    args = Operands(x, values, scales, bias, x.stride(0), values.stride(0), eps, squares)
    if plan.split_k == 1:
        norm_partials = 0 if squares is None else squares.shape[1]
        return args, m, _make_config(plan, problem, pair_stride, norm_partials, x.device)

    config = _make_config(plan, problem, 0, 0, x.device)
    partials = x.new_empty(plan.split_k, m, problem.n, dtype=torch.float32)
    unit = max(config.block_k, 128)  # the same for each tiling that batch invariance allows
    k_per_split = triton.cdiv(k, plan.split_k * unit) * unit
    grid = (config.num_tiles(m), plan.split_k)
    bare = args._replace(bias=None, eps=None, squares=None)
    launch_gemm(split_k_kernel, grid, bare, partials, m, k_per_split, config=config)
    rest = Operands(partials, None, None if config.int4 else scales, bias, 0, 0, eps, squares)
    return _epilogue_only(rest, pair_stride, k if norm else 0)


def _fuses_norm(plan: Plan, norm: Norm, quantization: str | None) -> bool:
    """Not after cuBLAS, whose fp16 result could overflow without the norm."""
    if norm.weight is not None or quantization == "int4" or plan.path == "cublas":
        return False
    return norm.squares is not None or (plan.fuse_norm and plan.split_k == 1)


@cache
def _make_config(
    plan: Plan, problem: Problem, pair_stride: int, norm_partials: int, device: torch.device
) -> GemmConfig:
    k, int4 = problem.k, problem.quantization == "int4"
    block_k = 2 * GROUP_SIZE if int4 and plan.path == "tiled" else max(plan.block_k, 16)
    tail_k = 0
    if plan.path == "skinny":  # two powers of two cover most sizes with little padding
        minimum = 16 * plan.num_warps
        block_k = max(next_pow2(k + 1) // 2, minimum)
        tail_k = next_pow2(k - block_k, minimum) if k > block_k else 0
    packed_k = triton.cdiv(k, 2 * GROUP_SIZE) * GROUP_SIZE if int4 else k
    stage_bytes = (plan.block_m + plan.block_n) * block_k * (4 if problem.fp32 else 2)
    plan = replace(
        plan,
        block_k=block_k,
        num_stages=max(min(plan.num_stages, (shared_memory(device) - 8192) // stage_bytes), 1),
        prefetch_k=min(plan.prefetch_k, packed_k),
    )
    return GemmConfig(
        **vars(plan),
        n=problem.n,
        k=k,
        packed_k=packed_k,
        pair_stride=pair_stride,
        tail_k=tail_k,
        norm_partials=norm_partials,
        int4=int4,
        use_ptx=is_compiled(),
        precision="ieee" if problem.fp32 else "tf32",
    )


def _epilogue_only(
    args: Operands, pair_stride: int, k: int = 0
) -> tuple[Operands, int, GemmConfig]:
    """For results `args.x` [split_k, M, N]. Only a norm needs `k`."""
    split_k, m, n = args.x.shape
    config = GemmConfig(
        **vars(plan_epilogue(m, n, split_k)),
        n=n,
        k=k,
        pair_stride=pair_stride,
        norm_partials=0 if args.squares is None else args.squares.shape[1],
    )
    return args._replace(x_stride=args.x.stride(1)), m, config
