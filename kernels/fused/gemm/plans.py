"""Which path and tile a matrix product takes.

The rules come from timing the candidates inside whole passes of a 135M and an 8B model on an H200,
so nothing is tuned at start-up. A product is "small" while its time is latency, not bandwidth.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from triton import cdiv

from drafthead.kernels.fused.common import next_pow2
from drafthead.kernels.modes import INVARIANT

SMALL = 8_000_000  # weights
PROGRAMS = 132  # that run at once
INVARIANT_ROWS = 64  # every product is planned as if it had so many, and so sums in one order


@dataclass(frozen=True)
class Plan:
    path: str  # matvec, words, skinny, tiled or blas; parts for a finished product's epilogue
    rows: int = 1
    cols: int = 1
    depth: int = 1  # of the inner axis at a time; on the path "words", in bytes
    warps: int = 4
    stages: int = 1
    splits: int = 1  # programs that share one tile's inner axis
    ahead: int = 0  # of each row of the weight, how much is prefetched before the wait
    folds: bool = False  # a norm is part of the kernel, not a launch before it
    swap: bool = False  # the weight is the left operand, so that Hopper's wide product serves
    lanes: bool = False  # each warp takes a slice of the inner axis
    early: bool = False  # the next kernel may start before this one's wait, and crowd it


class Job(NamedTuple):
    rows: int
    width: int
    inner: int
    exact: bool  # fp32 products
    quantized: str | None
    scored: bool  # the epilogue is that of `top_tokens`, which needs whole groups of columns
    persistent: bool
    noisy: bool = False  # that epilogue draws noise, which is more work than the product


BLAS = Plan("blas")


def choose(job: Job) -> Plan:
    if INVARIANT:
        job = job._replace(rows=INVARIANT_ROWS)
    rows, width, inner = job[:3]
    if rows == 1 and not job.scored:
        return _quantized_matvec(job) if job.quantized else _matvec(job)
    if job.exact:
        ours = job.persistent or INVARIANT
        return Plan("tiled", 16, 32, 32, stages=2, folds=True) if ours else BLAS
    if job.persistent:
        return Plan("tiled", min(next_pow2(rows, 16), 64), 64, 64, stages=4, swap=rows <= 32)
    if job.scored and (job.quantized or rows <= 64):
        plan = _scored(job)
        return replace(plan, warps=8) if job.noisy else plan
    if job.scored:
        return BLAS
    if job.quantized and rows <= 256:
        return _quantized(job)
    if rows <= 256:
        return _small(rows, width, inner) if width * inner <= SMALL else _large(rows, width, inner)
    # Only where the epilogue saves more traffic than cuBLAS's better product gains.
    short_and_wide = inner <= 1024 and width >= 4 * inner and rows >= 1024 and not job.quantized
    return Plan("tiled", 128, 128, 64, 8, 3) if short_and_wide else BLAS


def _matvec(job: Job) -> Plan:
    _, width, inner = job[:3]
    cols, depth, warps = 4, 2048, 4
    if inner <= 1024:
        depth, warps = 1024, 1 if width >= 2048 else 2
    elif width * inner <= SMALL and inner <= 2048:
        cols = 8
    elif inner <= 4096:
        depth, warps = (4096, 8) if width >= 16384 else (2048 if width > 4096 else 1024, 4)
    return Plan("matvec", 1, cols, min(depth, next_pow2(inner, 16)), warps, folds=True, early=True)


def _quantized_matvec(job: Job) -> Plan:
    """A narrow weight has few tiles, so each takes more warps, to keep enough reads in flight."""
    _, width, inner, _, kind = job[:5]
    path = "words" if kind == "int4" or (kind == "int8" and inner % 8 == 0) else "matvec"
    # The bytes of a row, and those that a warp reads at a time.
    stored, share = (inner // 2, 256) if kind == "int4" else (inner, 512)
    cols, depth = 8 if kind == "int8" and inner <= 1024 else 4, min(next_pow2(stored, 256), 2048)
    if path == "words" and width * inner > SMALL:
        if width >= 16384:
            depth, share = min(depth, share), 256
        elif kind == "int4":
            depth = min(depth, 512)
        elif inner > 8192:
            depth = 4096
    return Plan(path, 1, cols, depth, cdiv(depth, share), folds=True, early=True)


def _scored(job: Job) -> Plan:
    rows = min(next_pow2(job.rows, 16), 64)
    if job.quantized and job.inner <= 1024:
        return Plan("tiled", rows, 128, 64, stages=10 if rows == 16 else 5, ahead=1024)
    if job.quantized:
        return Plan("tiled", rows, 128, 256, 8, 3, ahead=256)
    if rows == 16:
        return Plan("tiled", 16, 128, 64, stages=6, swap=True)
    return Plan("tiled", 64, 128, 64, stages=4)


def _quantized(job: Job) -> Plan:
    """Unpacking takes as long as reading, so a large weight is split until every core has work."""
    rows, width, inner = job[:3]
    int4, wide = job.quantized == "int4", width >= 16384
    plan, programs = Plan("tiled", min(next_pow2(rows, 16), 64), 64, 128, stages=4, swap=True), 256
    if width * inner <= SMALL:
        if not int4:
            return _small(rows, width, inner)
        if rows <= 64 and width <= 1024:
            return Plan("tiled", 16, 32, 128, stages=min(cdiv(inner, 128) + 1, 8), ahead=inner)
        return Plan("tiled", 16, 32, 128, stages=4) if rows <= 16 else plan
    if rows <= 16 and not wide and inner <= 4096:
        plan, programs = Plan("tiled", 16, 64, 256, stages=4), 512
    elif rows <= 16 and int4:
        plan, programs = Plan("tiled", 16, 128, 128, stages=4), 512
    elif rows <= 16:
        plan = Plan("tiled", 16, 64 if wide else 128, 256, stages=3)
    elif rows > 32 and wide and not int4:
        plan = Plan("tiled", 64, 128, 128, 8, 3, swap=True)
    return replace(plan, splits=max(min(programs // cdiv(width, plan.cols), 8, inner // 1024), 1))


def _small(rows: int, width: int, inner: int) -> Plan:
    """A kernel starts early only if it fits in shared memory beside the one ahead."""
    if rows <= 32 and inner <= 640 and width >= 3072:
        return Plan("tiled", next_pow2(rows, 16), 64, 64, 4, 8, ahead=inner, folds=True, swap=True)
    if inner <= 2048 and rows <= 64 and rows * width <= 65536 and width * inner <= 2_500_000:
        cols = 32 if inner <= 1024 and cdiv(rows, 16) * width > 768 else 16
        return Plan("skinny", 16, cols, warps=4 if inner <= 640 else 8, folds=True)
    if rows <= 128 and max(width, inner) <= 640:
        return Plan("skinny", 32, 32, folds=True)
    if rows <= 16 or (rows <= 64 and inner > 2048 and width <= 1024):
        return _sixteen(rows, width, inner)
    cols = next((c for c in (32, 64) if cdiv(rows, 64) * cdiv(width, c) <= 100), 128)
    depth, room = 64 if inner <= 1024 else 128, 50_000 if max(width, inner) <= 1024 else 62_000
    stages = min(cdiv(inner, depth) + 1, room // ((64 + cols) * depth))
    return Plan("tiled", 64, cols, depth, 4, max(stages, 3), ahead=min(inner, 2048), folds=True)


def _sixteen(rows: int, width: int, inner: int) -> Plan:
    if cdiv(rows, 16) * cdiv(width, 16) <= PROGRAMS and inner >= 4096:
        return Plan("tiled", 16, 16, 256, stages=10, ahead=2048, lanes=True)
    if width <= 4096:
        return Plan("tiled", 16, 16, 256, stages=6, ahead=1024, lanes=True)
    one_wave = cdiv(width, 64) <= PROGRAMS
    return Plan("tiled", 16, 64, 128, 4, 8 if one_wave else 4, 1, 512, folds=one_wave, swap=True)


def _large(rows: int, width: int, inner: int) -> Plan:
    if rows <= 16:
        return _sixteen(rows, width, inner)
    if rows > 64:
        return Plan("tiled", 128, 128, 64, 8, 6) if rows <= 128 and width >= 16384 else BLAS
    if width >= 16384:
        return Plan("tiled", 64, 128, 128, 8, 4, swap=True)
    if width > 4096:
        return Plan("tiled", 64, 64, 128, stages=6, ahead=512)
    if inner <= 2 * width:
        return Plan("tiled", 64, 32, 256, stages=4, ahead=512)
    return Plan("tiled", 64, 64, 128, stages=6, splits=2, swap=True)


def for_parts(rows: int, width: int, splits: int) -> Plan:
    few = INVARIANT or rows * width <= 1 << 20
    cols = min(next_pow2(width, 64), 512 if few else 256)
    return Plan("parts", 1 if few else 8, cols, splits=splits, early=True)
