import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS, INVARIANT
from drafthead.kernels.structs import Experts, Norm
from drafthead.kernels.twins.experts import route
from tests.helpers import DEVICE
from tests.kernels.compare import assert_near, every_backend, every_dtype, floats, fused, randn

NORM = Norm(None, 1e-5)


def case(tokens, dtype, hidden=40, inner=24, routed=6, top_k=2, shared=1, renormalize=True):
    count = routed + shared
    gate_up = randn(count, 2 * inner, hidden, dtype=dtype, scale=hidden**-0.5)
    down = randn(count, hidden, inner, dtype=dtype, scale=8 * inner**-0.5)  # to outweigh x
    x, logits = randn(1, tokens, hidden, dtype=dtype), randn(1, tokens, count + 1, dtype=dtype)
    return x, logits, Experts(gate_up, down, top_k, shared, renormalize)


def check(x, logits, experts, with_squares=False):
    squares = x[0].float().square().unflatten(1, (4, -1)).sum(2) if with_squares else None
    with FROZEN_WEIGHTS.on():
        got, sums = fused(ops.add_experts, x, logits, experts, NORM._replace(squares=squares))
    wide = experts._replace(gate_up=experts.gate_up.float(), down=experts.down.float())
    with ops.using("twins"):
        assert_near(got, ops.add_experts(x.float(), logits, wide, NORM)[0], x.dtype)
    if sums is not None:
        assert_near(sums.sum(1), got[0].float().square().sum(1), torch.float32)


def test_routing_takes_the_best_and_then_the_shared_experts():
    experts = Experts(torch.empty(5, 2, 1), torch.empty(5, 1, 1), 2, 1, False)
    logits = floats(1, 4, 2, 1, 3, 99).log()[None]
    ids, gates = route(logits, experts)
    assert ids.tolist() == [[1, 2, 4]]
    torch.testing.assert_close(gates[0], floats(1 / 2, 1 / 4, 3 / 4))
    gates = route(logits, experts._replace(renormalize=True))[1]
    torch.testing.assert_close(gates[0], floats(2 / 3, 1 / 3, 3 / 4))


@every_dtype
@pytest.mark.parametrize("tokens", [1, 5, 19])
def test_the_kernels_equal_the_twin(dtype, tokens):
    check(*case(tokens, dtype), with_squares=tokens == 5)


@pytest.mark.parametrize("tokens", [1, 18])
def test_tied_tokens_fill_several_tiles_and_no_other_expert_is_read(tokens):
    x, logits, experts = case(tokens, torch.float32, shared=0, renormalize=False)
    logits[:] = floats(-3, -1, -2, -1, -1, -9, 0)
    for weight in experts[:2]:
        weight[[0, 2, 4, 5]] = torch.nan
    check(x, logits, experts)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="too slow for the interpreter")
@pytest.mark.parametrize("tokens", [1, 16, 300, 3000])
@pytest.mark.parametrize("sizes", [(2048, 768, 32, 8, 0), (512, 256, 256, 8, 1)])
def test_the_kernels_equal_the_twin_with_their_larger_tiles(tokens, sizes):
    check(*case(tokens, torch.bfloat16, *sizes), with_squares=tokens == 16)


@every_backend
def test_an_invariant_token_is_the_same_alone_and_beside_nan(backend, ordered_sums):
    x, logits, experts = case(3, torch.float16)
    x[0, 0] = logits[0, 0] = torch.nan
    with ops.using(backend), INVARIANT.on():
        together = ops.add_experts(x, logits, experts, NORM)[0]
        alone = ops.add_experts(x[:, 2:], logits[:, 2:], experts, NORM)[0]
    assert torch.equal(together[:, 2:], alone)
