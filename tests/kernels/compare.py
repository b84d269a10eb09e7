"""Running an op as its kernel and as its twin."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS
from tests.helpers import DEVICE

pytest.importorskip("triton")

# The interpreter's bf16 arithmetic is wrong, so that dtype is left to the GPU.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE.type == "cuda" else [])]
every_backend = pytest.mark.parametrize("backend", ["triton", "twins"])
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

# The norm of the error over the norm of the twin's fp32 result: about three roundings of the dtype
# (2^-11 for fp16, 2^-8 for bf16), and for fp32 the rounding of a long sum.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}

PLANS = {
    "gemv": ("gemv", 1, 32, 64),
    "skinny": ("skinny", 16, 32),
    "tiled": ("tiled", 16, 32, 64),
    "swap_ab": ("tiled", 16, 64, 64),
    "idle_n": ("tiled", 16, 32, 64),
    "sliced_k": ("tiled", 16, 32, 64),
    "split_k": ("tiled", 16, 32, 64, 4, 2, 3),
    "idle_split_k": ("tiled", 16, 32, 64, 4, 2, 3),
    "cublas": ("cublas",),
}
every_path = pytest.mark.parametrize("path", PLANS)


@contextmanager
def forced_path(path):
    """Every GEMM takes this path, with PDL on as in a decoding step."""
    from drafthead.kernels.fused.gemm import operands, plans

    plan = plans.Plan(
        *PLANS[path],
        prefetch_k=128,
        fuse_norm=path in ("gemv", "skinny", "swap_ab", "tiled", "idle_n"),
        swap_ab=path == "swap_ab",
        sliced_k=path == "sliced_k",
        stagger=path.startswith("idle"),
    )
    narrowed = replace(plan, idle_n=20 if path.startswith("idle") else 0)
    with pytest.MonkeyPatch.context() as patch, FROZEN_WEIGHTS.on():
        patch.setattr(operands, "choose_plan", lambda problem: plan if problem.topk else narrowed)
        yield


def randn(*shape, dtype=torch.float32, layout="dense", scale=1.0):
    """Random values. "sliced" has a larger row stride, and "gapped" an element stride of 2."""
    *rows, width = shape
    wide = (torch.randn(*rows, 2 * width + 3, device=DEVICE) * scale).to(dtype)
    views = {"dense": wide[..., :width].contiguous(), "sliced": wide[..., 3 : 3 + width]}
    return views.get(layout, wide[..., : 2 * width : 2])


def randint(high, *shape):
    return torch.randint(high, shape, device=DEVICE)


def row(*values):
    return torch.tensor([values], device=DEVICE)


def floats(*values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def fused(op, *args):
    """The kernel's result. Checks that it did not modify its inputs."""
    before = [(x, x.clone()) for x in args if isinstance(x, torch.Tensor)]
    with ops.using("triton"):
        out = op(*args)
    assert all(torch.equal(now, then) for now, then in before)
    return out


def twin(op, *args):
    with ops.using("twins"):
        return op(*(to_fp32(x) for x in args))


def to_fp32(x):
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
