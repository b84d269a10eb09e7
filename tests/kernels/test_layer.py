import pytest
import torch

from drafthead.kernels import ops
from tests.helpers import DEVICE
from tests.kernels.compare import assert_near, every_dtype, fused, randn, twin

SHAPES = [(1, "dense"), (77, "sliced"), (576, "gapped"), (4099, "dense")]
every_shape = pytest.mark.parametrize(("width", "layout"), SHAPES)


@every_dtype
@every_shape
def test_rms_norm_agrees_with_its_twin(dtype, width, layout):
    args = randn(2, 3, width, dtype=dtype, layout=layout), randn(width, dtype=dtype, layout=layout)
    assert_near(fused(ops.rms_norm, *args, 1e-5), twin(ops.rms_norm, *args, 1e-5), dtype)


@every_dtype
@every_shape
def test_add_rms_norm_agrees_with_its_twin(dtype, width, layout):
    x, residual = randn(5, width, dtype=dtype, layout=layout), randn(5, width, dtype=dtype)
    args = (x, residual, randn(width, dtype=dtype), 1e-5)
    for got, want in zip(
        fused(ops.add_rms_norm, *args), twin(ops.add_rms_norm, *args), strict=True
    ):
        assert got.dtype == dtype
        assert_near(got, want, dtype)


def test_rms_norm_does_not_overflow_on_large_fp16_values():
    x = torch.full((1, 64), 60_000, dtype=torch.float16, device=DEVICE)
    assert torch.equal(fused(ops.rms_norm, x, torch.ones_like(x[0]), 1e-5), torch.ones_like(x))


@every_dtype
@every_shape
def test_silu_mul_agrees_with_its_twin(dtype, width, layout):
    gate, up = randn(2, 3, 2 * width, dtype=dtype, layout=layout).chunk(2, dim=-1)
    assert_near(fused(ops.silu_mul, gate, up), twin(ops.silu_mul, gate, up), dtype)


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
