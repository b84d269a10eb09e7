from dataclasses import replace

import pytest
import torch
import yaml

from drafthead.eval.perf.shapes import random_model
from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS, INVARIANT
from drafthead.kernels.structs import Norm
from tests.helpers import DEVICE, ROOT, needs_gpu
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
        operands,
        "choose_plan",
        lambda problem: replace(plan, tma=problem.tma, idle_n=0 if problem.topk else plan.idle_n),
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


def test_a_plan_takes_tma_only_for_whole_tiles_of_rows_and_where_it_may():
    from drafthead.kernels.fused.gemm.plans import Problem, choose_plan

    def rows_with_tma(n, k, may=True):
        problem = Problem(0, n, k, False, None, False, False, tma=may)
        return [m for m in range(1, 300) if choose_plan(problem._replace(m=m)).tma]

    for n, k in ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)):  # Llama-3-8B
        assert rows_with_tma(n, k) == [64, 128]
        assert rows_with_tma(n, k, may=False) == []
        with INVARIANT.on():
            assert rows_with_tma(n, k) == [128]
    assert rows_with_tma(8192, 8192) == [64]  # Llama-3-70B
    assert rows_with_tma(576, 1536) == []  # SmolLM2-135M


@needs_gpu
@pytest.mark.parametrize("nodes", [64, 128])
@pytest.mark.parametrize("name", ["smollm2_1_7b", "smollm3_3b", "llama3_8b", "qwen3_8b"])
@torch.no_grad()
@FROZEN_WEIGHTS.on()
def test_a_real_shape_agrees_with_the_twins_and_can_be_invariant(name, nodes):
    shape = yaml.safe_load((ROOT / "configs" / "shape" / f"{name}.yaml").read_text())
    model = random_model(shape | {"num_hidden_layers": 1, "vocab_size": 1024}, DTYPE, DEVICE)
    tokens = torch.randint(1024, (1, nodes), device=DEVICE)

    def hidden(count):  # of a root and its children
        mask = torch.eye(count, dtype=torch.bool, device=DEVICE)[None]
        mask[..., 0] = True
        cache = model.new_cache(1, 256)
        return model.forward(tokens[:, :count], mask.sum(2) - 1, cache, mask, max_depth=1)[0]

    want = twin(hidden, nodes).float()
    assert (fused(hidden, nodes).float() - want).norm() < 0.025 * want.norm()  # both round
    with INVARIANT.on():
        assert torch.equal(fused(hidden, nodes)[:, :5], fused(hidden, 5))
