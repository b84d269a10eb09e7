"""Choosing a GEMM's path and tile sizes from its shape.

The rules come from timing the candidates inside whole forward passes of models from 135M to 8B on
an H200, so nothing is autotuned at start-up.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from triton import cdiv

from drafthead.kernels.fused.common import next_pow2
from drafthead.kernels.fused.runtime.hardware import NUM_SMS
from drafthead.kernels.modes import INVARIANT

SMALL_WEIGHT = 8_000_000  # elements; up to here a GEMM is bound by latency, not by bandwidth
INVARIANT_M = 64  # batch invariance: every GEMM sums in the order that it has at this M
WIDE = 64 * NUM_SMS  # from this N on, tiles of 64 columns outnumber the SMs
TMA_ROWS = (64, 128)  # whole tiles of x; TMA loads a partly filled one slower than pointers do

# mainloop.py has a loop for the first four. "epilogue" is the pass after cuBLAS or split-K.
Path = Literal["gemv", "packed_gemv", "skinny", "tiled", "cublas", "epilogue"]


@dataclass(frozen=True)
class Plan:
    path: Path
    block_m: int = 1
    block_n: int = 1
    block_k: int = 1  # in bytes on the packed_gemv path
    num_warps: int = 4
    num_stages: int = 1
    split_k: int = 1
    prefetch_k: int = 0  # elements of each weight row to prefetch into L2 before the PDL wait
    fuse_norm: bool = False  # compute the RMSNorm in this kernel, not in a launch before it
    swap_ab: bool = False  # make the weight the left operand, to enable WGMMA at a small M
    sliced_k: bool = False  # each warp takes a slice of K
    early_launch: bool = False  # let the next kernel start, and compete for SMs, before the wait
    exact_norm: bool = False  # add a norm's squares in fp64, where their order changes no bit
    idle_n: int = 0  # unused columns of a block, so that the tiles divide evenly among the SMs
    stagger: bool = False  # tiles start at different blocks of K, which changes a sum's order
    tma: bool = False  # load the tiles through TMA


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    fp32: bool
    quantization: str | None
    topk: bool  # the epilogue is that of `top_tokens`, which needs whole groups of columns
    persistent: bool
    gumbel: bool = False  # that epilogue draws Gumbel noise, which costs more than the GEMM
    tma: bool = False  # the plan may use TMA

    @property
    def is_small(self) -> bool:
        is_long = min(self.n, self.k) >= 2048 and not self.quantization
        return self.n * self.k <= SMALL_WEIGHT and not is_long


CUBLAS = Plan("cublas")


def choose_plan(problem: Problem) -> Plan:
    return _plan_invariant(problem) if INVARIANT else _plan(problem)


def _plan_invariant(problem: Problem) -> Plan:
    """A large weight's tiles are as tall as M. Only the split of K decides the order of a sum."""
    m, n, k = problem[:3]
    is_special = problem.fp32 or problem.quantization or problem.topk or problem.persistent
    if problem.is_small or is_special:
        return _plan(problem._replace(m=INVARIANT_M))
    block_m = min(next_pow2(m, 16), 128)
    plan, tma = _plan_wide(block_m, 128), problem.tma and m == TMA_ROWS[-1]
    if n <= WIDE:
        split_k = _num_splits(n, k, 128)
        if 3 * cdiv(n, 128) * split_k < 2 * NUM_SMS:  # too few programs
            plan = _plan_split(block_m, n, k)
        else:
            plan = replace(plan, split_k=split_k, prefetch_k=512)
    elif tma and _full_waves(n) == 2:
        plan = _plan_tma_wide(m, n, k)
    return replace(plan, exact_norm=True, tma=tma)


def _plan(problem: Problem) -> Plan:
    m, n, k = problem[:3]
    if m == 1 and not problem.topk:
        return _plan_quantized_gemv(problem) if problem.quantization else _plan_gemv(problem)
    if problem.fp32:
        needs_triton = problem.persistent or INVARIANT
        return Plan("tiled", 16, 32, 32, num_stages=2, fuse_norm=True) if needs_triton else CUBLAS
    if problem.persistent:
        return Plan("tiled", _block_m(m), 64, 64, num_stages=4, swap_ab=m <= 32)
    if problem.topk and (problem.quantization or m <= 64):
        plan = _plan_topk(problem)
        return replace(plan, num_warps=8) if problem.gumbel else plan
    if problem.topk:
        return CUBLAS
    if problem.quantization and m <= 256:
        return _plan_quantized(problem)
    if m <= 16 and 1024 < n <= 12 * NUM_SMS and 1024 < k <= 4096:
        return _plan_12_columns(k)
    if m <= 256 and problem.is_small:
        return _plan_small(m, n, k)
    if problem.tma and m in TMA_ROWS:
        return _plan_tma_narrow(m, n, k) if n <= WIDE else _plan_tma_wide(m, n, k)
    if m <= 256:
        return _plan_large(m, n, k)
    # cuBLAS has the better main loop. Only here does a fused epilogue save enough traffic to win.
    short_and_wide = k <= 1024 and n >= 4 * k and m >= 1024 and not problem.quantization
    return Plan("tiled", 128, 128, 64, num_warps=8, num_stages=3) if short_and_wide else CUBLAS


def plan_epilogue(m: int, n: int, split_k: int) -> Plan:
    small = INVARIANT or m * n <= 1 << 20
    block_n = min(next_pow2(n, 64), 512 if small else 256)
    return Plan("epilogue", 1 if small else 8, block_n, split_k=split_k, early_launch=True)


def _block_m(m: int) -> int:
    return min(next_pow2(m, 16), 64)


def _plan_gemv(problem: Problem) -> Plan:
    _, n, k = problem[:3]
    block_n, block_k, warps = 4, 2048, 4
    if k <= 1024:
        block_k, warps = 1024, 1 if n >= 2048 else 2
    elif n * k <= SMALL_WEIGHT and k <= 2048:
        block_n = 8
    elif k <= 2048 and n > WIDE:
        block_k = 1024
    elif k <= 4096:
        block_k, warps = (4096, 8) if n >= 16384 else (2048 if n > 4096 else 1024, 4)
    block_k = min(block_k, next_pow2(k, 16))
    early_launch = not 1024 < min(n, k) <= 2048
    return Plan("gemv", 1, block_n, block_k, warps, fuse_norm=True, early_launch=early_launch)


def _plan_quantized_gemv(problem: Problem) -> Plan:
    """A small N gives few tiles, so each gets more warps, to keep enough loads in flight."""
    n, k, kind = problem.n, problem.k, problem.quantization
    path: Path = "packed_gemv" if kind == "int4" or (kind == "int8" and k % 8 == 0) else "gemv"
    row_bytes, bytes_per_warp = (k // 2, 256) if kind == "int4" else (k, 512)
    block_n = 8 if kind == "int8" and k <= 1024 else 4
    block_k = min(next_pow2(row_bytes, 256), 2048)
    if path == "packed_gemv" and not problem.is_small:
        if n >= 16384:
            block_k, bytes_per_warp = min(block_k, bytes_per_warp), 256
        elif kind == "int4":
            block_k = min(block_k, 512)
        elif k > 8192:
            block_k = 4096
    warps = cdiv(block_k, bytes_per_warp)
    return Plan(path, 1, block_n, block_k, warps, fuse_norm=True, early_launch=True)


def _plan_topk(problem: Problem) -> Plan:
    block_m = _block_m(problem.m)
    if problem.quantization and problem.k <= 1024:
        stages = 10 if block_m == 16 else 5
        return Plan("tiled", block_m, 128, 64, num_stages=stages, prefetch_k=1024)
    if problem.quantization:
        return Plan("tiled", block_m, 128, 256, num_warps=8, num_stages=3, prefetch_k=256)
    if block_m == 16:
        return Plan("tiled", 16, 128, 64, num_stages=6, swap_ab=True)
    return Plan("tiled", 64, 128, 64, num_stages=4)


def _plan_quantized(problem: Problem) -> Plan:
    """Unpacking takes as long as loading, so a large weight uses split-K to occupy every SM."""
    m, n, k = problem[:3]
    int4, wide = problem.quantization == "int4", n >= 16384
    plan, programs = Plan("tiled", _block_m(m), 64, 128, num_stages=4, swap_ab=True), 256
    if problem.is_small:
        if not int4:
            return _plan_small(m, n, k)
        if m <= 64 and n <= 1024:
            return Plan("tiled", 16, 32, 128, num_stages=min(cdiv(k, 128) + 1, 8), prefetch_k=k)
        return Plan("tiled", 16, 32, 128, num_stages=4) if m <= 16 else plan
    if m <= 16 and not wide and k <= 4096:
        plan, programs = Plan("tiled", 16, 64, 256, num_stages=4), 512
    elif m <= 16 and int4:
        plan, programs = Plan("tiled", 16, 128, 128, num_stages=4), 512
    elif m <= 16:
        plan = Plan("tiled", 16, 64 if wide else 128, 256, num_stages=3)
    elif m > 32 and wide and not int4:
        plan = Plan("tiled", 64, 128, 128, num_warps=8, num_stages=3, swap_ab=True)
    return replace(plan, split_k=max(min(programs // cdiv(n, plan.block_n), 8, k // 1024), 1))


def _plan_small(m: int, n: int, k: int) -> Plan:
    """PDL starts a kernel early only if its shared memory fits beside the previous kernel's."""
    if m <= 32 and k <= 640 and n >= 3072:
        plan = Plan("tiled", next_pow2(m, 16), 64, 64, num_stages=8, swap_ab=True)
        return replace(plan, prefetch_k=k, fuse_norm=True)
    if k <= 2048 and m <= 64 and m * n <= 65536 and n * k <= 2_500_000:
        block_n = 32 if k <= 1024 and cdiv(m, 16) * n > 768 else 16
        return Plan("skinny", 16, block_n, num_warps=4 if k <= 640 else 8, fuse_norm=True)
    if m <= 128 and max(n, k) <= 640:
        return Plan("skinny", 32, 32, fuse_norm=True)
    if m <= 16 or (m <= 64 and k > 2048 and n <= 1024):
        return _plan_16_row_tiles(m, n, k)
    block_n = next((size for size in (32, 64) if cdiv(m, 64) * cdiv(n, size) <= 100), 128)
    block_k = 64 if k <= 1024 else 128
    budget = 50_000 if max(n, k) <= 1024 else 62_000  # elements in shared memory
    stages = max(min(cdiv(k, block_k) + 1, budget // ((64 + block_n) * block_k)), 3)
    return Plan(
        "tiled", 64, block_n, block_k, num_stages=stages, prefetch_k=min(k, 2048), fuse_norm=True
    )


def _plan_12_columns(k: int) -> Plan:
    """Tiles of 16 columns would leave over a quarter of the SMs idle."""
    skinny = Plan("skinny", 16, 16, num_warps=8, fuse_norm=True)
    if k <= 2048:
        return replace(skinny, early_launch=True, idle_n=4)
    if k <= 3072:  # all of K fits in shared memory
        return Plan("tiled", 16, 16, 512, 8, 6, prefetch_k=3072, sliced_k=True, idle_n=4)
    return skinny  # which 12 columns made slower


def _plan_16_row_tiles(m: int, n: int, k: int) -> Plan:
    if cdiv(m, 16) * cdiv(n, 16) <= NUM_SMS and k >= 4096:
        return Plan("tiled", 16, 16, 256, num_stages=10, prefetch_k=2048, sliced_k=True)
    if 16 * NUM_SMS < n <= 4096 and k == 2048:
        return Plan("tiled", 16, 32, 256, num_stages=8, prefetch_k=2048, sliced_k=True)
    if n <= 4096:
        return Plan("tiled", 16, 16, 256, num_stages=6, prefetch_k=1024, sliced_k=True)
    plan = Plan("tiled", 16, 64, 128, num_stages=5, prefetch_k=512, swap_ab=True)
    one_wave = cdiv(n, 64) <= NUM_SMS
    return replace(plan, num_stages=8, fuse_norm=True, stagger=k <= 2048) if one_wave else plan


def _plan_large(m: int, n: int, k: int) -> Plan:
    block_m = next_pow2(m, 16)
    if m <= 16 and n * k <= 2048 * 2048:
        return Plan("skinny", 16, 32, num_warps=8, fuse_norm=True)
    if m <= 16:
        return _plan_16_row_tiles(m, n, k)
    if m > (64 if n <= WIDE else 128):
        return CUBLAS
    if n <= WIDE:
        return replace(_plan_split(block_m, n, k), stagger=min(n, k) <= 2048)
    if _full_waves(n):
        return _plan_wide(block_m, 128)
    if m > 64:
        plan, used = _plan_wide(block_m, 256), 16 * cdiv(n, 16 * NUM_SMS)  # for one tile an SM
        return replace(plan, prefetch_k=0, idle_n=256 - used) if 128 < used < 256 else plan
    plan = _plan_wide(block_m, 64)
    evens_out = 2 * WIDE < n <= 3 * 56 * NUM_SMS  # nearly every SM then gets three tiles
    return replace(plan, prefetch_k=256, idle_n=8) if evens_out else plan


def _plan_tma_narrow(m: int, n: int, k: int) -> Plan:
    """While x is small, more tiles occupy the SMs at less cost than split-K's second launch."""
    enough = range(2 * NUM_SMS // 3, NUM_SMS + 1)
    stagger = m == 64 and min(n, k) <= 2048
    for block_n, stages in ((32, 9), (64, 6)):
        if m * k <= 64 * 4096 and m // 64 * cdiv(n, block_n) in enough:
            return Plan("tiled", 64, block_n, 128, 4, stages, 1, 512, stagger=stagger, tma=True)
    plan = _plan_split(m, n, k)
    cublas_wins = m * n > 128 * 6144  # as timed at Llama-3-70B's shape
    if cdiv(n, 64) * plan.split_k not in enough or cublas_wins:
        return _plan_large(m, n, k)
    stages = 5 if m == 64 else 4
    return replace(plan, num_stages=stages, swap_ab=plan.split_k > 1, stagger=stagger, tma=True)


def _plan_tma_wide(m: int, n: int, k: int) -> Plan:
    """Two or three programs share an SM, so that all the tiles run at once."""
    plan, waves = Plan("tiled", 64, 64, 64, 4, 4, prefetch_k=256, tma=True), _full_waves(n)
    if waves == 2 and m == 128:
        return replace(plan, block_m=128, block_n=128, num_stages=3)
    if waves == 2:
        used = 16 * cdiv(n, 32 * NUM_SMS)
        return replace(plan, block_n=128, block_k=128, num_stages=2, idle_n=128 - used)
    return _plan_large(m, n, k) if waves or m == 128 else plan


def _full_waves(n: int) -> int:
    """How many waves the tiles of 128 columns take, or 0 if they leave a fifth of the SMs idle."""
    tiles = cdiv(n, 128)
    waves = cdiv(tiles, NUM_SMS)
    return waves if tiles >= 0.8 * NUM_SMS * waves else 0


def _plan_wide(block_m: int, block_n: int) -> Plan:
    if block_n == 64:  # three programs fit on an SM
        stages, prefetch_k = (4, 0) if block_m == 64 else (5, 512)
        return Plan("tiled", block_m, 64, 64, 4, stages, prefetch_k=prefetch_k, swap_ab=True)
    if block_m == 128:
        return Plan("tiled", 128, block_n, 64, 8, num_stages=6, prefetch_k=512 * (block_n == 256))
    warps, stages = (8, 4) if block_m == 64 else (4, 5)
    return Plan("tiled", block_m, 128, 128, warps, stages, swap_ab=True)


def _plan_split(block_m: int, n: int, k: int) -> Plan:
    """Split-K up to one program for each SM. Narrower tiles would each read all of x."""
    stages, split_k = 8 if block_m <= 32 else 6, _num_splits(n, k, 64)
    return Plan("tiled", block_m, 64, 128, 4, stages, split_k, prefetch_k=512, swap_ab=True)


def _num_splits(n: int, k: int, block_n: int) -> int:
    return max(min(NUM_SMS // cdiv(n, block_n), k // 512), 1)
