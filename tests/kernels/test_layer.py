from functools import partial

import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.structs import Affine, Norm
from tests.helpers import DEVICE
from tests.kernels.compare import (
    assert_near,
    assert_same_gradients,
    every_dtype,
    every_path,
    forced,
    fused,
    randint,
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


def test_rms_norm_does_not_overflow_on_large_fp16_values():
    x = torch.full((1, 64), 60_000, dtype=torch.float16, device=DEVICE)
    assert torch.equal(fused(ops.rms_norm, x, torch.ones_like(x[0]), 1e-5), torch.ones_like(x))


@every_dtype
@pytest.mark.parametrize(("size", "layout"), [(64, "dense"), (10, "gapped")])
def test_rotate_and_its_gradient_agree_with_the_twin(dtype, size, layout):
    x = randn(2, 3, 5, size, dtype=dtype, layout=layout)
    assert_same_gradients(ops.apply_rope, [x], (randint(40, 2, 3), 1e4, 2), dtype)


@every_dtype
def test_rotate_norms_each_head_first(dtype):
    args = randn(2, 3, 5, 10, dtype=dtype, layout="sliced"), randn(10, dtype=dtype)
    positions = randint(40, 2, 3)

    def rotate(x, gain):
        return ops.apply_rope(x, positions, 1e4, norm=Norm(gain, 1e-5))

    assert_near(fused(rotate, *args), twin(rotate, *args), dtype)
    assert_same_gradients(rotate, args, (), dtype)


def test_angles_agree_with_the_twin_far_into_a_context():
    args = randint(130_000, 2, 3), torch.rand(5, device=DEVICE), 1.2
    torch.testing.assert_close(fused(ops.rope_cos_sin, *args), twin(ops.rope_cos_sin, *args))


@every_dtype
@every_path
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "layout"), [(3, 1, 64, "dense"), (2, 2, 10, "gapped")]
)
def test_rope_writes_only_the_slots_after_each_rows_length(
    dtype, path, heads, kv_heads, size, layout
):
    width, lengths = (heads + 2 * kv_heads) * size, torch.tensor([0, 6], device=DEVICE)
    args = [
        randn(*shape, dtype=dtype, layout=layout) for shape in ((2, 3, 40), (width, 40), (width,))
    ]
    turned = randn(2, 3, size // 2)
    cache = randn(2, 2, kv_heads, 9, size, dtype=dtype, layout=layout)
    before, wanted_cache = cache.clone(), cache.float().clone()

    def project(into, x, weight, bias):
        angles = turned.cos(), turned.sin()
        return ops.qkv_rope_cache(x, weight, bias, Norm(None, 1e-5), angles, into, lengths)

    with forced(path):
        got = fused(partial(project, cache), *args)
    assert_near(got, twin(partial(project, wanted_cache), *args), dtype)
    assert_near(cache, wanted_cache, dtype)
    assert torch.equal(cache[:, 0, :, 3:], before[:, 0, :, 3:])
    assert torch.equal(cache[:, 1, :, :6], before[:, 1, :, :6])


def test_take_moves_every_part_of_a_state():
    parts = (
        randn(2, 5, 1030),
        randint(9, 2, 5),
        randn(2, 5, 3, 4, layout="gapped"),
        randn(2, 5, 0),
    )
    parts += (randn(1, 5, 7, dtype=torch.float16).expand(2, -1, -1),)
    nodes = randint(5, 2, 7)
    torch.testing.assert_close(
        fused(ops.gather_nodes, parts, nodes), twin(ops.gather_nodes, parts, nodes), atol=0, rtol=0
    )


@every_dtype
@pytest.mark.parametrize("first_normed", [False, True])
def test_join_and_its_gradients_agree_with_the_twin(dtype, first_normed):
    args = [randn(*shape, dtype=dtype, layout="sliced") for shape in ((2, 3, 70), (2, 3, 9), (70,))]
    by = Affine(*randn(2, 9, dtype=dtype))

    def join(a, b, gain):
        return ops.norm_concat(
            a if first_normed else a * gain, b, Norm(gain, 1e-5) if first_normed else None, by
        )

    assert_near(fused(join, *args), twin(join, *args), dtype)
    assert_same_gradients(join, args, (), dtype)


def test_put_writes_only_the_given_slots():
    keys, values = randn(2, 3, 2, 3, 10).unbind(2)
    slots, cache = torch.tensor([[0, 1, 2], [5, 6, 7]], device=DEVICE), randn(2, 2, 3, 9, 10)
    want = cache.clone()
    fused(lambda *a: ops.write_kv(*a, cache), keys, values, slots)
    twin(ops.write_kv, keys, values, slots, want)
    assert torch.equal(cache, want)


def test_take_can_write_to_given_tensors():
    parts, nodes = (randn(2, 5, 9), randint(9, 2, 5)), randint(5, 2, 3)
    for backend in ("triton", "twins"):
        out = (randn(2, 3, 9), randint(9, 2, 3))
        with ops.using(backend):
            ops.gather_nodes(parts, nodes, out)
        torch.testing.assert_close(out, twin(ops.gather_nodes, parts, nodes), atol=0, rtol=0)


def test_a_span_reaches_back_no_further_than_the_first_slot():
    positions = torch.arange(300, device=DEVICE).view(2, 150)[:, ::2]
    end, first = fused(ops.window_span, positions, 5)
    assert (end[0, :4].tolist(), first[0, :4].tolist()) == ([1, 3, 5, 7], [0, 0, 0, 2])
    torch.testing.assert_close((end, first), twin(ops.window_span, positions, 5))
