import pytest
import torch

from drafthead import InputError, linear
from drafthead.kernels import ops
from tests.kernels.compare import (
    assert_near,
    every_backend,
    forced_path,
    randn,
)
from tests.kernels.fused.test_gemm import random_inputs, reference


@every_backend
@pytest.mark.parametrize("target", ["dense", "gapped", "residual", "x", "both"])
def test_out_receives_the_result_even_where_it_is_an_input(backend, target):
    x, weight, bias, residual = random_inputs(torch.float32, outputs=70, inputs=70)
    residual = x if target == "both" else residual
    want = reference(x, weight, bias, residual)
    out = {"residual": residual, "x": x, "both": x}.get(target, randn(2, 3, 70, layout=target))
    with ops.using(backend), forced_path("tiled"):
        assert linear(x, weight, bias, activation="silu", residual=residual, out=out) is out
    assert_near(out, want, torch.float32)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"activation": "tanh"}, "activation"),
        ({"weight": torch.zeros(3, 5)}, "takes 5 inputs"),
        ({"weight": torch.zeros(3, 4).half()}, "dtype"),
        ({"x": torch.zeros(2, 4).long()}, "x must be"),
        ({"bias": torch.zeros(4)}, "bias"),
        ({"residual": torch.zeros(3)}, "residual"),
        ({"out": torch.zeros(2, 3).half()}, "out must be"),
        ({"out": torch.zeros(2, 3), "bias": torch.zeros(3, requires_grad=True)}, "gradient"),
        ({"max_blocks": 0}, "max_blocks"),
    ],
)
def test_a_bad_argument_is_named(change, named):
    with pytest.raises(InputError, match=named):
        linear(**{"x": torch.zeros(2, 4), "weight": torch.zeros(3, 4)} | change)
