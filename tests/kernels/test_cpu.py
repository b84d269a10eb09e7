import pytest
import torch

from drafthead.kernels import cpu

pytestmark = pytest.mark.skipif(not cpu._available(), reason="needs oneDNN on x86")


def test_a_packed_copy_follows_its_weight_and_dies_with_it():
    x, weight, bias = torch.randn(2, 3, 70), torch.randn(33, 70), torch.randn(33)
    for _ in range(2):
        torch.testing.assert_close(cpu.packed_product(x, weight, bias), x @ weight.T + bias)
        weight.mul_(-0.5)
    held = len(cpu._copies)
    del weight
    assert len(cpu._copies) < held


def test_no_copy_is_made_past_the_limit(monkeypatch):
    monkeypatch.setattr(cpu, "MOST_BYTES", 0)
    assert cpu.packed_product(torch.randn(1, 8), torch.randn(4, 8), None) is None
