import itertools

import pytest
import torch
import torch.nn.functional as F

from drafthead import linear, quantize
from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS, INVARIANT
from drafthead.kernels.structs import Norm
from tests.helpers import DEVICE, needs_gpu
from tests.kernels.compare import (
    DTYPES,
    PLANS,
    assert_near,
    assert_same_gradients,
    every_dtype,
    every_path,
    forced_path,
    fused,
    randn,
    twin,
)

ACTIVATIONS = {None: lambda y: y, "gelu": F.gelu, "relu": F.relu, "silu": F.silu}


def random_inputs(dtype, rows=(2, 3), outputs=38, inputs=150, layout="dense"):
    """x, a weight, a bias and a residual."""
    weight = randn(outputs, inputs, dtype=dtype, layout=layout, scale=inputs**-0.5)
    x, bias, residual = (
        randn(*shape, dtype=dtype, layout=layout)
        for shape in ((*rows, inputs), (outputs,), (*rows, outputs))
    )
    return x, weight, bias, residual


def reference(x, weight, bias, residual, activation="silu"):
    return ACTIVATIONS[activation](F.linear(x.float(), weight.float(), bias.float())) + residual


@every_path
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_path_applies_the_bias_the_activation_and_the_residual(path, activation):
    x, weight, bias, residual = random_inputs(torch.float16, layout="sliced")
    with ops.using("triton"), forced_path(path):
        got = linear(x, weight, bias, activation=activation, residual=residual)
    assert_near(got, reference(x, weight, bias, residual, activation), torch.float16)


@every_dtype
@every_path
def test_every_path_fuses_the_norm_and_swiglu(dtype, path):
    x, weight, bias, residual = random_inputs(dtype, layout="gapped")

    def block(x, weight, bias, residual, gain=None):
        norm = Norm(gain, 1e-5)
        return ops.linear(x, weight, bias, norm=norm, activation="swiglu", residual=residual)

    args = (x, weight, bias, residual[..., :19])
    with forced_path(path):
        assert_near(fused(block, *args), twin(block, *args), dtype)
        assert_same_gradients(block, (*args, randn(150, dtype=dtype)), (), dtype)


@every_path
def test_add_linear_passes_its_sums_of_squares_to_the_next_norm(path):
    x, weight, bias, residual = random_inputs(torch.float16)
    next_weight = randn(20, 38, dtype=torch.float16)

    def two_layers(x, weight, bias, residual, next_weight):
        total, squares = ops.add_linear(x, weight, bias, residual)
        norm = Norm(None, 1e-5, squares)
        return torch.cat([total, ops.linear(total, next_weight, norm=norm)], dim=-1)

    args = (x, weight, bias, residual, next_weight)
    with forced_path(path):
        assert_near(fused(two_layers, *args), twin(two_layers, *args), torch.float16)


@every_path
def test_a_fused_norm_does_not_overflow_in_fp16(path):
    x, weight, _, _ = random_inputs(torch.float16)
    x[..., 3], norm = 60_000, Norm(None, 1e-5)

    def normed(x, weight):
        return ops.linear(x, weight, norm=norm)

    with forced_path(path):
        assert_near(fused(normed, x, weight), twin(normed, x, weight), torch.float16)


@every_dtype
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [((), 1, 1), ((1,), 70, 4100), ((2,), 5, 576), ((33,), 65, 130), ((300,), 8, 17), ((0,), 3, 4)],
)
def test_the_chosen_path_agrees_with_pytorch_on_awkward_shapes(dtype, rows, outputs, inputs):
    x, weight, bias, residual = random_inputs(dtype, rows, outputs, inputs)
    with ops.using("triton"):
        got = linear(x, weight, bias, activation="silu", residual=residual)
    assert got.dtype == dtype
    assert_near(got, reference(x, weight, bias, residual), dtype)


@pytest.mark.parametrize("inputs", [1100, 2100, 3100])
def test_the_plans_for_a_head_of_about_1536_agree_with_pytorch(inputs):
    x, weight, bias, residual = random_inputs(torch.float16, (8,), 1030, inputs)

    def gated(x):
        return ops.linear(x, weight, bias, norm=Norm(None, 1e-5), activation="swiglu")

    assert_near(fused(gated, x), twin(gated, x), x.dtype)
    with ops.using("triton"):
        got = linear(x, weight, bias, activation="silu", residual=residual)
    assert_near(got, reference(x, weight, bias, residual), x.dtype)


def test_an_invariant_plan_sums_in_one_order_for_every_tile():
    from drafthead.kernels.fused.gemm.plans import Problem, choose_plan

    sizes = itertools.product((1, 16, 32, 64, 128), [*LARGE, (6144, 1536), (576, 2560)])
    problems = [Problem(m, n, k, False, None, False, False, tma=True) for m, (n, k) in sizes]
    assert any(choose_plan(problem).stagger for problem in problems)
    with INVARIANT.on():
        assert not any(choose_plan(problem).stagger for problem in problems)


@every_path
def test_half_inputs_with_fp32_weights_give_fp32(path):
    x, weight, bias, residual = random_inputs(torch.float32)
    x = x.half()
    for backend in ("triton", "twins"):
        with ops.using(backend), forced_path(path):
            got = linear(x, weight, bias, activation="silu", residual=residual)
        assert got.dtype == torch.float32
        assert_near(got, reference(x, weight, bias, residual), torch.float32)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(
    ("kind", "path"),
    [
        *itertools.product(["int8", "fp8"], PLANS),
        *itertools.product(["int4"], ["tiled", "swap_ab", "split_k", "cublas"]),
    ],
)
def test_every_path_reads_quantized_weights(kind, path, dtype):
    x, weight, bias, residual = random_inputs(dtype)
    quantized = quantize(weight, kind)
    for backend in ("triton", "twins"):
        with ops.using(backend), forced_path(path):
            got = linear(x, quantized, bias, activation="silu", residual=residual)
        assert_near(got, reference(x, quantized.dequantize(), bias, residual), dtype)

    def gated(x):
        return ops.linear(x, quantized, norm=Norm(None, 1e-5), activation="swiglu")

    with forced_path(path):
        assert_near(fused(gated, x), twin(gated, x), dtype)


@every_dtype
@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("inputs", [1, 8, 150, 576, 4296])
def test_gemv_reads_quantized_weights_of_any_length(kind, inputs, dtype):
    x, weight, bias, residual = random_inputs(dtype, (1,), 22, inputs, layout="sliced")
    quantized = quantize(weight, kind)

    def block(x, bias, residual):
        options = {"norm": Norm(None, 1e-5), "activation": "swiglu", "residual": residual}
        return ops.linear(x, quantized, bias, **options)

    args = (x, bias, residual[..., :11])
    assert_near(fused(block, *args), twin(block, *args), dtype)
    with ops.using("triton"):
        got = linear(x, quantized, bias, activation="gelu", residual=residual, max_blocks=2)
    assert_near(got, reference(x, quantized.dequantize(), bias, residual, "gelu"), dtype)


@pytest.mark.parametrize(("kind", "largest"), [("int8", 127), ("int4", 7)])
@pytest.mark.parametrize("size", [2.0**-52, 1.0, 2.0**43])
def test_gemv_reads_every_integer_at_every_offset_in_a_word(kind, largest, size):
    """With powers of two and whole numbers, nothing is rounded."""
    weight = torch.arange(-largest, largest + 1.0, device=DEVICE)[:, None].repeat(1, 128)
    weight[:, 8::64], weight[:, 1::2] = largest, -weight[:, 1::2]  # so every scale is 1
    quantized = quantize(weight, kind)
    quantized.scales.round_()
    x = torch.zeros(128, device=DEVICE)
    x[:8] = size * 2.0 ** torch.arange(8, device=DEVICE)
    x[64:72] = 4 * x[:8]
    with ops.using("triton"):
        assert torch.equal(linear(x, quantized), (weight * x).sum(1))


@needs_gpu
@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("rows", [1, 16, 24, 64, 200])
@pytest.mark.parametrize(
    ("outputs", "inputs"),
    [(28672, 4096), (4096, 14336), (6144, 4096), (3072, 576), (576, 1536), (896, 4864), (70, 150)],
)
def test_the_plans_for_a_quantized_layer_agree_with_pytorch(kind, rows, outputs, inputs):
    x, weight, bias, residual = random_inputs(DTYPES[-1], (rows,), outputs, inputs)
    quantized = quantize(weight, kind)
    got = linear(x, quantized, bias, activation="silu", residual=residual)
    assert_near(got, reference(x, quantized.dequantize(), bias, residual), x.dtype)


@pytest.mark.parametrize("rows", [1, 40, 300])
def test_the_persistent_kernel_launches_at_most_max_blocks(rows, monkeypatch):
    from drafthead.kernels.fused.gemm import operands

    grids, launch = [], operands.launch
    monkeypatch.setattr(
        operands, "launch", lambda f, g, *a, **k: grids.append(g) or launch(f, g, *a, **k)
    )
    x, weight, bias, residual = random_inputs(torch.float16, (rows,), 300, 40)
    with ops.using("triton"):
        got = linear(x, weight, bias, activation="silu", residual=residual, max_blocks=2)
    assert grids == [(2,)]
    assert_near(got, reference(x, weight, bias, residual), torch.float16)


@every_dtype
@pytest.mark.usefixtures("ordered_sums")
@pytest.mark.parametrize("backend", ["triton", *["twins"] * (DEVICE.type == "cpu")])
@pytest.mark.parametrize("kind", [None, "int8", "int4", "fp8"])
def test_an_invariant_row_does_not_depend_on_the_others(dtype, backend, kind):
    x, weight, _, _ = random_inputs(dtype, (70,), 64, 576)
    weight = quantize(weight, kind) if kind else weight
    options = {"norm": Norm(None, 1e-5), "activation": "swiglu"}
    with ops.using(backend), INVARIANT.on():
        together = ops.linear(x, weight, **options)
        for rows in (slice(0, 1), slice(37, 38), slice(50, 70)):
            assert torch.equal(ops.linear(x[rows], weight, **options), together[rows])


# QKV, out, gate and up, and down, of SmolLM3-3B, SmolLM2-1.7B and Qwen3-8B
LARGE = [(3072, 2048), (2048, 2048), (22016, 2048), (2048, 11008), (16384, 2048), (6144, 4096)]


@needs_gpu
@pytest.mark.parametrize(("outputs", "inputs"), LARGE)
def test_the_plans_for_large_weights_agree_with_pytorch_and_can_be_invariant(outputs, inputs):
    x, weight, _, residual = random_inputs(DTYPES[-1], (300,), outputs, inputs)
    parts = x.float().square().unflatten(1, (4, -1)).sum(2)

    def layer(count):
        norm = Norm(None, 1e-5, parts[:count])
        total, squares = ops.add_linear(x[:count], weight, None, residual[:count])
        return ops.linear(x[:count], weight, norm=norm), total, squares

    normed = F.rms_norm(x.float(), (inputs,), eps=1e-5) @ weight.float().T
    with FROZEN_WEIGHTS.on(), INVARIANT.on():
        whole = layer(300)
    for count in (1, 16, 24, 64, 128):
        with FROZEN_WEIGHTS.on():
            assert_near(layer(count)[0], normed[:count], x.dtype)
            with INVARIANT.on():
                assert all(map(torch.equal, layer(count), (y[:count] for y in whole)))
    assert_near(whole[0], normed, x.dtype)


def test_swiglu_saves_only_its_input_for_the_backward_pass():
    x, weight = randn(8, 16).requires_grad_(), randn(64, 16).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fused(lambda *a: ops.linear(*a, norm=Norm(None, 1e-5), activation="swiglu"), x, weight)
    assert {t.data_ptr() for t in saved if t.numel()} <= {x.data_ptr(), weight.data_ptr()}
