"""Running an op as its kernel and as its twin."""

from contextlib import contextmanager

import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS
from tests.helpers import DEVICE

pytest.importorskip("triton")

# The interpreter's bf16 arithmetic is wrong, so that dtype is left to the GPU.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE.type == "cuda" else [])]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

# The norm of the error over the norm of the twin's fp32 result: about three roundings of the dtype
# (2^-11 for fp16, 2^-8 for bf16), and for fp32 the rounding of a long sum.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}

PLANS = {
    "matvec": ("matvec", 1, 32, 64),
    "skinny": ("skinny", 16, 32),
    "tiled": ("tiled", 16, 32, 64),
    "swap": ("tiled", 16, 64, 64),
    "lanes": ("tiled", 16, 32, 64),
    "split": ("tiled", 16, 32, 64, 4, 2, 3),
    "blas": ("blas",),
}
every_path = pytest.mark.parametrize("path", PLANS)


@contextmanager
def forced(path):
    """Every product takes this path, as part of a step, where the kernels overlap."""
    from drafthead.kernels.fused.gemm import plans

    plan = plans.Plan(
        *PLANS[path],
        ahead=128,
        folds=path in ("matvec", "skinny", "swap", "tiled"),
        swap=path == "swap",
        lanes=path == "lanes",
    )
    with pytest.MonkeyPatch.context() as patch, FROZEN_WEIGHTS.on():
        patch.setattr(plans, "choose", lambda job: plan)
        yield


def randn(*shape, dtype=torch.float32, layout="dense", scale=1.0):
    """Random values: dense, a slice of wider rows, or with a gap between neighbours."""
    *rows, width = shape
    wide = (torch.randn(*rows, 2 * width + 3, device=DEVICE) * scale).to(dtype)
    views = {"dense": wide[..., :width].contiguous(), "sliced": wide[..., 3 : 3 + width]}
    return views.get(layout, wide[..., : 2 * width : 2])


def randint(high, *shape):
    return torch.randint(high, shape, device=DEVICE)


def fused(op, *args):
    """The kernel's result, having checked that it left its inputs alone."""
    before = [(x, x.clone()) for x in args if isinstance(x, torch.Tensor)]
    with ops.using("triton"):
        out = op(*args)
    assert all(torch.equal(now, then) for now, then in before)
    return out


def twin(op, *args):
    with ops.using("twins"):
        return op(*(widened(x) for x in args))


def widened(x):
    return x.float() if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def assert_near(got, want, dtype):
    assert got.shape == want.shape
    assert (got.float() - want).norm() <= TOLERANCE[dtype] * want.norm()


def assert_same_gradients(op, inputs, rest, dtype):
    """Output and gradients of `op(*inputs, *rest)`, for a strided gradient of the output."""
    ours = [x.detach().requires_grad_() for x in inputs]
    theirs = [x.detach().float().requires_grad_() for x in inputs]
    got, want = fused(op, *ours, *rest), twin(op, *theirs, *rest)
    assert_near(got, want, dtype)
    grad = randn(*got.shape, dtype=dtype, layout="gapped") if got.ndim else got.new_tensor(2.5)
    got.backward(grad)
    want.backward(grad.float())
    for mine, reference in zip(ours, theirs, strict=True):
        assert_near(mine.grad, reference.grad, dtype)
