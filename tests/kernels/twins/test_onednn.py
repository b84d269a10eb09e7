from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from drafthead.kernels.twins import onednn

pytestmark = pytest.mark.skipif(not onednn._available(), reason="needs oneDNN on x86")


def test_a_packed_copy_follows_its_weight_and_dies_with_it():
    x, weight, bias = torch.randn(2, 3, 70), torch.randn(33, 70), torch.randn(33)
    for _ in range(2):
        torch.testing.assert_close(onednn.packed_linear(x, weight, bias), x @ weight.T + bias)
        weight.mul_(-0.5)
    held = len(onednn._packed_weights)
    del weight
    assert len(onednn._packed_weights) < held


@pytest.mark.parametrize(("name", "packed"), [("AMD EPYC", True), ("Intel Xeon", False)])
def test_one_row_is_packed_only_where_the_gemv_of_blas_is_slow(monkeypatch, name, packed):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name})
    monkeypatch.setattr(onednn, "_least_rows", onednn._least_rows.__wrapped__)
    assert (onednn.packed_linear(torch.randn(1, 8), torch.randn(4, 8), None) is not None) == packed


def test_no_copy_is_made_past_the_limit(monkeypatch):
    monkeypatch.setattr(onednn, "MAX_BYTES", 0)
    assert onednn.packed_linear(torch.randn(2, 8), torch.randn(4, 8), None) is None


def test_threads_pack_their_weights_at_the_same_time():
    x, weights = torch.randn(2, 8), [torch.randn(4, 8) for _ in range(400)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda weight: onednn.packed_linear(x, weight, None), weights))
    torch.testing.assert_close(results, [x @ weight.T for weight in weights])
