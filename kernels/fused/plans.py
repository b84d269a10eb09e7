"""Which path and tile a matrix product takes."""

from dataclasses import dataclass
from typing import NamedTuple

from drafthead.kernels.fused.common import padded
from drafthead.kernels.mode import INVARIANT


@dataclass(frozen=True)
class Plan:
    path: str  # matvec, skinny, tiled or blas; parts for the epilogue of a finished product
    rows: int = 1
    cols: int = 1
    depth: int = 1  # of the inner axis at a time
    warps: int = 4
    stages: int = 1
    splits: int = 1  # programs that share one tile's inner axis
    ahead: int = 0  # of each row of the weight, how much is prefetched before the wait
    folds: int = 0  # whether the norm is part of the kernel
    swap: bool = False
    late: bool = False
    lanes: bool = False


class Job(NamedTuple):
    rows: int
    width: int
    inner: int
    exact: bool  # fp32 products
    quantized: str | None
    normed: bool
    least_cols: int
    persistent: bool


def for_parts(rows: int, width: int, splits: int) -> Plan:
    cols = min(padded(width, 64), 512 if rows * width <= 1 << 20 else 256)
    return Plan("parts", 1 if rows * width <= 1 << 20 else 8, cols, splits=splits)


def choose(job: Job) -> Plan:
    rows, width, inner = 64 if INVARIANT else job.rows, job.width, job.inner
    big = width * inner > 8e6
    if job.quantized == "int4":
        return Plan("tiled", min(padded(rows, 16), 64), 64, 128, 4, 6)
    if job.exact:
        return Plan("tiled", 16, 32, 32, stages=2, folds=1)
    if job.persistent:
        return Plan("tiled", min(padded(rows, 16), 64), 64, 64, stages=4)
    if rows > 256:
        if (
            inner <= 1024
            and 2 * inner < width <= 8 * inner
            and job.least_cols == 1
            and rows >= 1024
        ):
            return Plan("tiled", 128, 128, 64, 8, 3)
        return Plan("blas")
    if rows == 1 and job.least_cols == 1:
        return Plan(
            "matvec",
            1,
            4 if big else 8,
            min(padded(inner), 2048),
            4 if inner > 1024 else 2,
            folds=1,
        )
    if not big and inner <= 2304 and job.least_cols == 1 and rows * width <= 65536:
        return Plan("skinny", 16, 32 if inner <= 1024 else 16, warps=8, folds=1)
    return Plan(
        "tiled",
        min(padded(rows, 16), 64),
        64,
        128 if big else 64,
        stages=4,
        ahead=0 if big else 2048,
        swap=rows <= 32,
    )
