import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.structs import Affine, Gathered, NGrams, Norm
from tests.helpers import DEVICE
from tests.kernels.compare import (
    assert_near,
    assert_same_gradients,
    every_backend,
    every_dtype,
    fused,
    randint,
    randn,
    row,
    twin,
)


def test_gather_nodes_takes_tensors_of_any_shape_and_dtype():
    tensors = (
        randn(2, 5, 1030),
        randint(9, 2, 5),
        randn(2, 5, 3, 4, layout="gapped"),
        randn(2, 5, 0),
    )
    tensors += (randn(1, 5, 7, dtype=torch.float16).expand(2, -1, -1),)
    nodes = randint(5, 2, 7)
    torch.testing.assert_close(
        fused(ops.gather_nodes, tensors, nodes),
        twin(ops.gather_nodes, tensors, nodes),
        atol=0,
        rtol=0,
    )


@every_dtype
@pytest.mark.parametrize("first_normed", [False, True])
def test_norm_concat_and_its_gradients_agree_with_the_twin(dtype, first_normed):
    args = [randn(*shape, dtype=dtype, layout="sliced") for shape in ((2, 3, 70), (2, 3, 9), (70,))]
    affine = Affine(*randn(2, 9, dtype=dtype))

    def concat(a, b, gain):
        return ops.norm_concat(
            a if first_normed else a * gain, b, Norm(gain, 1e-5) if first_normed else None, affine
        )

    assert_near(fused(concat, *args), twin(concat, *args), dtype)
    assert_same_gradients(concat, args, (), dtype)


@every_backend
@every_dtype
def test_norm_concat_appends_the_rows_of_each_token_and_its_bigram(dtype, backend):
    a, b, table = randn(1, 2, 7, dtype=dtype), randn(1, 2, 9, dtype=dtype), randn(1001, 6).to(dtype)
    with ops.using(backend):
        got = ops.norm_concat(a, b, ngrams=NGrams(table, row(0, 128_255), row(5, 70_000)))
    rows = 20 * table[[1, 10, 128, 230]].view(1, 2, 12)  # which stored heads rely on
    assert_near(got, torch.cat([a, b, rows], dim=-1).float(), dtype)


@every_backend
@every_dtype
@pytest.mark.parametrize("nodes", [1, 5])
def test_norm_concat_gathers_its_inputs_as_gather_nodes_would(dtype, backend, nodes):
    states, tables = randn(2, 3, 70, dtype=dtype, layout="sliced"), randn(1, 40, 9, dtype=dtype)
    parents, tokens, table = randint(3, 2, nodes), randint(40, 2, nodes), randn(99, 6).to(dtype)
    lazy = (
        Gathered(states, parents),
        Gathered(tables.expand(2, -1, -1), tokens),
        Gathered(randint(40, 2, 3), parents),
    )
    norms = Norm(None, 1e-5), Affine(*randn(2, 9, dtype=dtype))

    def concat(a, b, previous):
        return ops.norm_concat(a, b, *norms, NGrams(table, tokens, previous))

    with ops.using(backend):
        gathered = (ops.gather_nodes((x.source,), x.nodes)[0] for x in lazy)
        assert torch.equal(concat(*lazy), concat(*gathered))


def test_write_kv_writes_only_the_given_slots():
    keys, values = randn(2, 3, 2, 3, 10).unbind(2)
    slots, cache = torch.tensor([[0, 1, 2], [5, 6, 7]], device=DEVICE), randn(2, 2, 3, 9, 10)
    want = cache.clone()
    fused(lambda *a: ops.write_kv(*a, cache), keys, values, slots)
    twin(ops.write_kv, keys, values, slots, want)
    assert torch.equal(cache, want)


def test_gather_nodes_can_write_to_given_tensors():
    tensors, nodes = (randn(2, 5, 9), randint(9, 2, 5)), randint(5, 2, 3)
    for backend in ("triton", "twins"):
        out = (randn(2, 3, 9), randint(9, 2, 3))
        with ops.using(backend):
            ops.gather_nodes(tensors, nodes, out)
        torch.testing.assert_close(out, twin(ops.gather_nodes, tensors, nodes), atol=0, rtol=0)


def test_window_span_is_clamped_at_the_first_slot():
    positions = torch.arange(300, device=DEVICE).view(2, 150)[:, ::2]
    end, first = fused(ops.window_span, positions, 5)
    assert (end[0, :4].tolist(), first[0, :4].tolist()) == ([1, 3, 5, 7], [0, 0, 0, 2])
    torch.testing.assert_close((end, first), twin(ops.window_span, positions, 5))
