import pytest
import torch

from drafthead import InputError, quantize
from tests.helpers import DEVICE
from tests.kernels.compare import (
    randn,
)


@pytest.mark.parametrize(
    ("kind", "error", "bits"), [("int8", 0.01, 8.1), ("fp8", 0.03, 8.1), ("int4", 0.13, 4.5)]
)
def test_each_format_has_its_expected_error_and_bits_per_weight(kind, error, bits):
    weight = randn(9, 512) * torch.logspace(-4, 4, 9, device=DEVICE)[:, None]
    quantized = quantize(weight, kind)
    assert ((quantized.dequantize() - weight).norm(dim=1) < error * weight.norm(dim=1)).all()
    assert 8 * quantized.nbytes <= bits * weight.numel()
    assert not quantize(0 * weight, kind).dequantize().any()


@pytest.mark.parametrize(
    ("weight", "kind", "named"),
    [
        (torch.ones(2, 2), "int3", "int3"),
        (torch.ones(2), "int8", "matrix"),
        (torch.ones(2, 2) / 0, "fp8", "NaN"),
    ],
)
def test_what_cannot_be_quantized_is_refused(weight, kind, named):
    with pytest.raises(InputError, match=named):
        quantize(weight, kind)
