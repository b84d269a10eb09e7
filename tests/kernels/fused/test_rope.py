from functools import partial

import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.structs import Norm
from drafthead.kernels.twins.rope import frequencies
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


@every_dtype
@every_path
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(3, 1, 16), (1, 1, 64), (0, 2, 32)])
def test_qkv_rope_cache_norms_the_heads_of_q_and_k(dtype, path, heads, kv_heads, size):
    x, weight = randn(2, 3, 40, dtype=dtype), randn((heads + 2 * kv_heads) * size, 40, dtype=dtype)
    gains, positions = randn(2, size, dtype=dtype), randint(40, 2, 3)
    q_norm, k_norm = (Norm(gain, 1e-5) for gain in gains)
    q, k, v = (
        (x.float() @ weight.float().T)
        .unflatten(2, (-1, size))
        .tensor_split([heads, heads + kv_heads], dim=2)
    )
    q, k = (twin(ops.apply_rope, y, positions, 1e4, 0, n) for y, n in ((q, q_norm), (k, k_norm)))
    cos_sin = twin(ops.rope_cos_sin, positions, frequencies(1e4, size, DEVICE))
    for backend in ("triton", "twins"):
        cache = x.new_zeros(2, 2, kv_heads, 5, size)
        lengths = torch.tensor([2, 9, 2], device=DEVICE)[::2]
        with ops.using(backend), forced_path(path):
            norms = q_norm, k_norm
            got = ops.qkv_rope_cache(x, weight, None, None, cos_sin, cache, lengths, norms)
        assert_near(got, q, dtype)
        assert_near(cache[..., 2:, :], torch.stack([k, v]).transpose(2, 3), dtype)
