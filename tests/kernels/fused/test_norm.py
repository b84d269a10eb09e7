import pytest
import torch

from drafthead.kernels import ops
from tests.helpers import DEVICE
from tests.kernels.compare import (
    assert_near,
    assert_same_gradients,
    every_dtype,
    fused,
    randn,
    twin,
)

SHAPES = [(3, "dense"), (77, "sliced"), (576, "gapped"), (4099, "dense")]
every_shape = pytest.mark.parametrize(("width", "layout"), SHAPES)


@every_dtype
@every_shape
def test_rms_norm_and_its_gradients_agree_with_the_twin(dtype, width, layout, monkeypatch):
    monkeypatch.setattr("drafthead.kernels.fused.norm.BACKWARD_PROGRAMS", 2)
    args = randn(2, 3, width, dtype=dtype, layout=layout), randn(width, dtype=dtype, layout=layout)
    assert_near(fused(ops.rms_norm, *args, 1e-5), twin(ops.rms_norm, *args, 1e-5), dtype)
    assert_same_gradients(ops.rms_norm, args, (1e-5,), dtype)


def test_many_narrow_rows_share_a_program(monkeypatch):
    monkeypatch.setattr("drafthead.kernels.fused.norm.MANY_ROWS", 5)
    args = randn(7, 576, dtype=torch.float32), None, 1e-5
    assert_near(fused(ops.rms_norm, *args), twin(ops.rms_norm, *args), torch.float32)


def test_rms_norm_does_not_overflow_on_large_fp16_values():
    x = torch.full((1, 64), 60_000, dtype=torch.float16, device=DEVICE)
    assert torch.equal(fused(ops.rms_norm, x, torch.ones_like(x[0]), 1e-5), torch.ones_like(x))
