import pytest
import torch

from drafthead.kernels import ops
from tests.helpers import DEVICE
from tests.kernels.compare import (
    assert_near,
    assert_same_gradients,
    every_dtype,
    fused,
    randint,
    randn,
    twin,
)

SHAPES = [(3, "dense"), (77, "sliced"), (576, "gapped"), (4099, "dense")]
every_shape = pytest.mark.parametrize(("width", "layout"), SHAPES)


@every_dtype
@every_shape
def test_rms_norm_and_its_gradients_agree_with_the_twin(dtype, width, layout):
    args = randn(2, 3, width, dtype=dtype, layout=layout), randn(width, dtype=dtype, layout=layout)
    assert_near(fused(ops.rms_norm, *args, 1e-5), twin(ops.rms_norm, *args, 1e-5), dtype)
    assert_same_gradients(ops.rms_norm, args, (1e-5,), dtype)


@every_dtype
@every_shape
def test_add_rms_norm_and_its_gradients_agree_with_the_twin(dtype, width, layout, monkeypatch):
    monkeypatch.setattr("drafthead.kernels.fused.norm.BACKWARD_PROGRAMS", 2)
    x, residual = randn(5, width, dtype=dtype, layout=layout), randn(5, width, dtype=dtype)
    args = (x, residual, randn(width, dtype=dtype))

    def both_outputs(*inputs):
        return torch.cat(ops.add_rms_norm(*inputs, 1e-5))

    assert fused(both_outputs, *args).dtype == dtype
    assert_same_gradients(both_outputs, args, (), dtype)


def test_rms_norm_does_not_overflow_on_large_fp16_values():
    x = torch.full((1, 64), 60_000, dtype=torch.float16, device=DEVICE)
    assert torch.equal(fused(ops.rms_norm, x, torch.ones_like(x[0]), 1e-5), torch.ones_like(x))


@every_dtype
@every_shape
def test_silu_mul_and_its_gradient_agree_with_the_twin(dtype, width, layout):
    gate_up = randn(2, 3, 2 * width, dtype=dtype, layout=layout)
    assert_same_gradients(ops.silu_mul, [gate_up], (), dtype)


@every_dtype
@pytest.mark.parametrize(("size", "layout"), [(64, "dense"), (10, "gapped")])
def test_rotate_and_its_gradient_agree_with_the_twin(dtype, size, layout):
    x = randn(2, 3, 5, size, dtype=dtype, layout=layout)
    assert_same_gradients(ops.rotate, [x], (randint(40, 2, 3), 1e4, 2), dtype)


@every_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "layout"),
    [(9, 3, 64, "dense"), (2, 2, 10, "sliced"), (4, 1, 96, "gapped")],
)
def test_rope_writes_only_the_slots_after_each_rows_length(dtype, heads, kv_heads, size, layout):
    qkv = randn(2, 3, heads + 2 * kv_heads, size, dtype=dtype, layout=layout)
    angles, lengths = randn(2, 3, size // 2), torch.tensor([0, 6], device=DEVICE)
    args = (*qkv.split([heads, kv_heads, kv_heads], dim=2), angles.cos(), angles.sin())
    cache = randn(2, 2, kv_heads, 9, size, dtype=dtype, layout=layout)
    before, wanted_cache = cache.clone(), cache.float().clone()
    got = fused(lambda *a: ops.rope_and_cache(*a, cache, lengths), *args)
    assert_near(got, twin(ops.rope_and_cache, *args, wanted_cache, lengths), dtype)
    assert_near(cache, wanted_cache, dtype)
    assert torch.equal(cache[:, 0, :, 3:], before[:, 0, :, 3:])
    assert torch.equal(cache[:, 1, :, :6], before[:, 1, :, :6])
