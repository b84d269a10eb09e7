from functools import partial

import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS
from drafthead.kernels.quantization import quantize, quantize_layer, round_rows
from drafthead.kernels.structs import Norm
from tests.helpers import DEVICE, needs_gpu
from tests.kernels.compare import (
    DTYPES,
    assert_near,
    every_backend,
    every_dtype,
    fused,
    randn,
    twin,
)


def error(got, want):
    return (got.float() - want).norm() / want.norm()


@needs_gpu  # the interpreter does not round to the nearest fp8 value
@pytest.mark.parametrize("eps", [None, 1e-5])
@pytest.mark.parametrize("width", [48, 2048, 11008])
def test_the_kernel_rounds_each_row_by_its_own_scale(width, eps):
    from drafthead.kernels.fused.gemm.w8a8 import quantize_rows

    x = randn(6, width, dtype=torch.float16, layout="sliced")
    x *= torch.tensor([0, 1e-2, 1, 1, 30, 1e3], device=DEVICE)[:, None]
    values, scales = quantize_rows(x, eps)
    with ops.using("twins"):
        want = round_rows(x.float() if eps is None else ops.rms_norm(x.float(), None, eps))
    assert ((values.float() * scales - want).norm(dim=1) <= 0.01 * want.norm(dim=1)).all()


@every_backend
@every_dtype
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("inputs", [64, 150])
def test_a_layer_multiplies_the_rounded_inputs(backend, dtype, rows, inputs):
    x, bias, residual = (randn(*s, dtype=dtype) for s in ((rows, inputs), (32,), (rows, 32)))
    weight = quantize_layer(randn(32, inputs), "w8a8")
    with ops.using(backend):
        got = ops.linear(x, weight, bias, residual=residual)
    rounded, whole = (
        y @ weight.dequantize().T + bias + residual for y in (round_rows(x.float()), x.float())
    )
    assert error(got, rounded) < 0.01 < error(got, whole)


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_the_epilogue_applies_the_scales_of_rows_and_columns(monkeypatch, activation):
    from drafthead.kernels.fused.gemm import w8a8

    def unscaled_product(x, weight, norm):
        rows = quantize(x, "fp8")
        return rows.values.float() @ weight.values.float().T, rows.scales

    monkeypatch.setattr(w8a8, "can_multiply", lambda *_: True)
    monkeypatch.setattr(w8a8, "unscaled_product", unscaled_product)
    weight = quantize_layer(randn(38, 150), "w8a8")
    layer, x = partial(ops.linear, weight=weight, activation=activation), randn(5, 150)
    assert_near(fused(layer, x), twin(layer, x), x.dtype)


@pytest.mark.parametrize("has_gain", [False, True])
def test_the_product_is_of_the_normed_rows(has_gain):
    from drafthead.kernels.fused.gemm.w8a8 import can_multiply, unscaled_product

    x, weight = randn(5, 256, scale=30), quantize_layer(randn(64, 256), "w8a8")
    if x.is_cuda and not can_multiply(x, weight):
        pytest.skip("needs FP8 tensor cores")
    norm = Norm(randn(256) if has_gain else None, 900.0)  # an eps that matters
    product, scales = unscaled_product(x, weight, norm)
    want = twin(partial(ops.linear, norm=norm), x, weight.dequantize())
    assert error(product * scales * weight.scales.T, want) < 0.1


@needs_gpu
@pytest.mark.parametrize("rows", [1, 67, 4100])
@pytest.mark.parametrize("has_gain", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(22016, 2048), (2048, 11008)])
def test_large_layers_with_a_norm_stay_near_the_unquantized_ones(rows, has_gain, outputs, inputs):
    dtype = DTYPES[-1]
    x, weight = randn(rows, inputs, dtype=dtype, scale=30), randn(outputs, inputs, dtype=dtype)
    norm = Norm(randn(inputs, dtype=dtype) if has_gain else None, 1e-5)
    with FROZEN_WEIGHTS.on():
        got = ops.linear(x, quantize_layer(weight, "w8a8"), norm=norm)
    assert 0.03 < error(got, ops.linear(x, weight, norm=norm).float()) < 0.045
