import pytest
import torch

from drafthead.kernels import ops
from tests.helpers import DEVICE, needs_gpu
from tests.kernels.compare import (
    assert_near,
    assert_same_gradients,
    every_dtype,
    fused,
    randn,
    twin,
)

SHAPES = [(1, 7, "dense"), (10, 80, "sliced"), (133, 150, "gapped")]
every_shape = pytest.mark.parametrize(("rows", "width", "layout"), SHAPES)


def layer(width, dtype, layout):
    return randn(width, width, dtype=dtype, layout=layout, scale=width**-0.5)


@every_dtype
@every_shape
def test_res_block_and_its_gradients_agree_with_the_twin(dtype, rows, width, layout):
    x = randn(1, rows, width, dtype=dtype, layout=layout)
    inputs = (x, layer(width, dtype, layout), randn(width, dtype=dtype, layout=layout))
    assert_same_gradients(ops.res_block, inputs, (), dtype)
    with torch.no_grad():
        assert_near(fused(ops.res_block, *inputs), twin(ops.res_block, *inputs), dtype)


@every_dtype
@every_shape
def test_rnn_cell_and_its_gradients_agree_with_the_twin(dtype, rows, width, layout):
    embeddings, state = randn(2, 1, rows, width, dtype=dtype, layout=layout)
    weights = (layer(width, dtype, layout), layer(width, dtype, layout), randn(width, dtype=dtype))
    inputs = (embeddings, state, *weights)
    assert_same_gradients(ops.rnn_cell, inputs, (), dtype)
    with torch.no_grad():
        assert_near(fused(ops.rnn_cell, *inputs), twin(ops.rnn_cell, *inputs), dtype)


@needs_gpu
def test_under_autocast_fp32_weights_get_fp32_gradients():
    inputs = (randn(4000, 1152), layer(1152, torch.float32, "dense"), randn(1152))

    def mixed(*args):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ops.uses_triton(DEVICE)):
            return ops.res_block(*args)

    assert fused(mixed, *inputs).dtype == torch.bfloat16
    assert_same_gradients(mixed, inputs, (), torch.bfloat16)
