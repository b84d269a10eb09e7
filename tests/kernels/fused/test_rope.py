from functools import partial

import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.structs import Norm
from tests.helpers import DEVICE
from tests.kernels.compare import (
    assert_near,
    assert_same_gradients,
    every_dtype,
    every_path,
    forced_path,
    fused,
    randint,
    randn,
    twin,
)


@every_dtype
@pytest.mark.parametrize(("size", "layout"), [(64, "dense"), (10, "gapped")])
def test_apply_rope_and_its_gradient_agree_with_the_twin(dtype, size, layout):
    x = randn(2, 3, 5, size, dtype=dtype, layout=layout)
    assert_same_gradients(ops.apply_rope, [x], (randint(40, 2, 3), 1e4, 2), dtype)


@every_dtype
def test_apply_rope_norms_each_head_first(dtype):
    args = randn(2, 3, 5, 10, dtype=dtype, layout="sliced"), randn(10, dtype=dtype)
    positions = randint(40, 2, 3)

    def rotate(x, gain):
        return ops.apply_rope(x, positions, 1e4, norm=Norm(gain, 1e-5))

    assert_near(fused(rotate, *args), twin(rotate, *args), dtype)
    assert_same_gradients(rotate, args, (), dtype)


def test_cos_and_sin_agree_with_the_twin_far_into_a_context():
    args = randint(130_000, 2, 3), torch.rand(5, device=DEVICE), 1.2
    torch.testing.assert_close(fused(ops.rope_cos_sin, *args), twin(ops.rope_cos_sin, *args))


@every_dtype
@every_path
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "layout"), [(3, 1, 64, "dense"), (2, 2, 10, "gapped")]
)
def test_qkv_rope_cache_writes_only_past_each_sequences_length(
    dtype, path, heads, kv_heads, size, layout
):
    width, lengths = (heads + 2 * kv_heads) * size, torch.tensor([0, 6], device=DEVICE)
    args = [
        randn(*shape, dtype=dtype, layout=layout) for shape in ((2, 3, 40), (width, 40), (width,))
    ]
    angles = randn(2, 3, size // 2)
    cache = randn(2, 2, kv_heads, 9, size, dtype=dtype, layout=layout)
    before, wanted_cache = cache.clone(), cache.float().clone()

    def project(into, x, weight, bias):
        cos_sin = angles.cos(), angles.sin()
        return ops.qkv_rope_cache(x, weight, bias, Norm(None, 1e-5), cos_sin, into, lengths)

    with forced_path(path):
        got = fused(partial(project, cache), *args)
    assert_near(got, twin(partial(project, wanted_cache), *args), dtype)
    assert_near(cache, wanted_cache, dtype)
    assert torch.equal(cache[:, 0, :, 3:], before[:, 0, :, 3:])
    assert torch.equal(cache[:, 1, :, :6], before[:, 1, :, :6])
