import math

import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.structs import Truncation
from tests.helpers import DEVICE
from tests.kernels.compare import (
    every_dtype,
    floats,
    fused,
    randn,
    twin,
)


@every_dtype
@pytest.mark.parametrize(("k", "p"), [(1, 1), (50, 1), (9000, 0.9), (50, 0.5), (9000, 1e-6)])
def test_the_threshold_is_that_of_a_sort(dtype, k, p):
    logits = randn(2, 2, 9000, dtype=dtype, layout="sliced", scale=3)
    logits[0, 0, 10:] = -math.inf
    logits[0, 1] = logits[0, 1].round()  # ties
    args = (logits, Truncation(floats(0.8, 1.2), floats(k, k), floats(p, p), floats(0, 0)))
    assert torch.equal(
        fused(ops.truncation_threshold, *args).float(), twin(ops.truncation_threshold, *args)
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 0])
def test_the_search_terminates_on_non_finite_logits(value):
    logits = torch.full((1, 1, 40), float(value), device=DEVICE)
    truncation = Truncation(floats(1), floats(5), floats(0.9), floats(0))
    with ops.using("triton"):
        assert not (logits < ops.truncation_threshold(logits, truncation)).any()


@pytest.mark.parametrize("run", [fused, twin])
def test_each_sequence_is_truncated_by_its_own_settings(run):
    logits = floats(0.5, 0.3, 0.15, 0.05).log().expand(5, 1, 4)
    k, p, min_p = floats(4, 1, 4, 4, 2), floats(1, 1, 0.7, 1, 1), floats(0, 0, 0, 0.2, 0.2)
    threshold = run(
        ops.truncation_threshold, logits, Truncation(floats(0, 1, 1, 1, 1), k, p, min_p)
    )
    assert (logits >= threshold).sum(-1).flatten().tolist() == [4, 1, 2, 3, 2]
