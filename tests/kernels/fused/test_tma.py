from dataclasses import replace

import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS
from drafthead.kernels.structs import Norm
from tests.helpers import DEVICE
from tests.kernels.compare import DTYPES, assert_near, fused, randn, twin

DTYPE = DTYPES[-1]
TILINGS = {
    "plain": {},
    "swap_ab": {"swap_ab": True},
    "idle_n": {"idle_n": 16},
    "split_k": {"split_k": 3, "stagger": True},
}

pytestmark = pytest.mark.skipif(
    DEVICE.type == "cuda" and torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper"
)


@pytest.fixture(params=TILINGS)
def through_tma(request, monkeypatch):
    """Asks for TMA in every GEMM, and lists whether each launch with a weight got it."""
    from drafthead.kernels.fused.gemm import operands, plans, tma

    plan = plans.Plan("tiled", 64, 64, 64, 4, 3, prefetch_k=128, fuse_norm=True, tma=True)
    plan, descriptors, got = replace(plan, **TILINGS[request.param]), tma.descriptors, []

    def recording(x, weight, *rest):
        found = descriptors(x, weight, *rest)
        if weight is not None:
            got.append(found[0] is not None)
        return found

    monkeypatch.setattr(tma, "descriptors", recording)
    monkeypatch.setattr(
        operands, "choose_plan", lambda problem: replace(plan, idle_n=0) if problem.topk else plan
    )
    with FROZEN_WEIGHTS.on():
        yield got


def inputs(rows, outputs=384, width=200):
    weight = randn(outputs, width, dtype=DTYPE, scale=width**-0.5)
    return randn(1, rows, width, dtype=DTYPE), weight, randn(outputs, dtype=DTYPE)


def swiglu(x, weight, bias):
    return ops.linear(x, weight, bias, norm=Norm(None, 1e-5), activation="swiglu")


def add(x, weight, bias):
    return ops.add_linear(x, weight, bias, bias.expand(*x.shape[:2], -1).contiguous())[0]


def qkv(x, weight, bias):
    cache, angles = x.new_zeros(2, 1, 1, 80, 96), x[..., :48].float()
    lengths = torch.tensor([3], device=DEVICE)
    q = ops.qkv_rope_cache(x, weight, bias, None, (angles.cos(), angles.sin()), cache, lengths)
    return torch.cat([q.flatten(), cache.flatten()])


def top(x, weight, bias):
    return ops.top_tokens(x, 4, weight=weight, bias=bias)[0]


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("op", [swiglu, add, top])
def test_every_epilogue_agrees_with_its_twin(through_tma, op, rows):
    args = inputs(rows)
    assert_near(fused(op, *args), twin(op, *args), DTYPE)
    assert through_tma == [True]


@pytest.mark.parametrize("through_tma", ["idle_n", "split_k"], indirect=True)
def test_a_tile_takes_the_two_halves_of_its_head(through_tma):
    args = inputs(70)
    assert_near(fused(qkv, *args), twin(qkv, *args), DTYPE)
    assert through_tma == [True]


@pytest.mark.parametrize("fault", ["outputs", "row length", "offset", "repeated rows", "dtypes"])
def test_pointers_load_what_tma_cannot(through_tma, fault):
    x, weight, bias = inputs(5, 380 if fault == "outputs" else 384, 200 + (fault == "row length"))
    if fault == "offset":
        x, weight = x[..., 1:], weight[:, 1:]
    if fault == "repeated rows":
        x = x[:, :1].expand_as(x)
    if fault == "dtypes":
        weight, bias = weight.float(), bias.float()
    assert_near(fused(ops.linear, x, weight, bias), twin(ops.linear, x, weight, bias), DTYPE)
    assert through_tma == [False]
