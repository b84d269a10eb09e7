import math

import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.quantization import quantize
from drafthead.kernels.structs import Calibration, Noise
from drafthead.kernels.twins import topk
from tests.helpers import DEVICE
from tests.kernels.compare import (
    every_dtype,
    every_path,
    floats,
    forced_path,
    fused,
    randint,
    randn,
    twin,
)

CALIBRATION = Calibration(1.3, 0.9, 0.6)


@every_dtype
@pytest.mark.parametrize(
    ("vocab", "k", "layout"), [(6, 6, "dense"), (5001, 1, "sliced"), (1100, 10, "gapped")]
)
def test_top_tokens_agree_with_the_twin(dtype, vocab, k, layout):
    logits = randn(2, 2, vocab, dtype=dtype, layout=layout)
    log_probs, tokens = fused(ops.top_tokens, logits, k)
    torch.testing.assert_close(log_probs, twin(ops.top_tokens, logits, k)[0], atol=3e-5, rtol=0)
    # Equal logits may come in either order, so the tokens are checked by their values.
    assert torch.equal(logits.gather(-1, tokens), logits.topk(k).values)
    assert (tokens.sort().values.diff() > 0).all()


@every_path
@pytest.mark.parametrize("sampled", [False, True])
def test_the_projection_is_part_of_top_tokens_on_every_path(path, sampled):
    noise = Noise(floats(0.7, 1.6), randint(99, 2), randint(9000, 2, 3)) if sampled else None
    args = (randn(2, 3, 72), 4, noise, None, CALIBRATION, randn(300, 72, scale=0.2), randn(300))
    with forced_path(path):
        got = fused(ops.top_tokens, *args)
    torch.testing.assert_close(got, twin(ops.top_tokens, *args), atol=1e-4, rtol=0)


@pytest.mark.parametrize("subset", [False, True])
def test_the_kernels_noise_is_the_twins(subset):
    noise = Noise(
        floats(0.7, 1.6), torch.tensor([0, 2**63 - 1], device=DEVICE), randint(9000, 2, 3)
    )
    ids = torch.randperm(150_000, device=DEVICE)[:300] if subset else None
    args = (randn(2, 3, 300), 5, noise, ids, CALIBRATION)
    got, want = fused(ops.top_tokens, *args), twin(ops.top_tokens, *args)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


@pytest.mark.parametrize("run", [fused, twin])
def test_each_sequence_is_scored_at_its_own_temperature(run):
    logits, seeds, positions = randn(3, 2, 40), randint(99, 3), randint(9000, 3, 2)
    noise = Noise(floats(0, 0.5, 2), seeds, positions)
    a, b = floats(1.3, 1.1, 0.45)[:, None, None], floats(0, 0.3, 0.6)[:, None, None]
    scores = a * logits + b * topk.gumbel(seeds, positions, torch.arange(40, device=DEVICE))
    got = run(ops.top_tokens, logits, 4, noise, None, CALIBRATION)
    torch.testing.assert_close(got, tuple(scores.log_softmax(-1).topk(4)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("run", [fused, twin])
@pytest.mark.parametrize(("sampled", "k"), [(False, 3), (True, 1), (True, 3)])
def test_a_table_gives_each_node_its_own_calibration(run, sampled, k):
    noise = Noise(floats(0.7, 1.6), randint(99, 2), randint(9000, 2, 4)) if sampled else None
    x, weight, both = randn(2, 4, 16), randn(70, 16), (CALIBRATION, Calibration(0.4, 2.0, 1.1))
    table = torch.tensor(both, device=DEVICE).T
    got = run(ops.top_tokens, x, k, noise, None, table, weight)
    for first, calibration in enumerate(both):
        want = twin(ops.top_tokens, x, k, noise, None, calibration, weight)
        for ours, theirs in zip(got, want, strict=True):
            torch.testing.assert_close(ours[:, first::2], theirs[:, first::2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("run", [fused, twin])
def test_a_tie_goes_to_the_first_token(run):
    logits = torch.zeros(1, 1, 5000, device=DEVICE)
    logits[..., [4100, 77, 2500]] = 1
    assert run(ops.top_tokens, logits, 1)[1].item() == 77


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_logits_still_give_tokens_of_the_vocabulary(value):
    with ops.using("triton"):
        _, tokens = ops.top_tokens(torch.full((1, 1, 40), value, device=DEVICE), 3)
    assert tokens.tolist() == [[[0, 1, 2]]]


def test_the_generator_is_splitmix64():
    first_outputs_from_zero = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    drawn = topk.splitmix64(torch.tensor(0), torch.arange(3)).tolist()
    assert [value % 2**64 for value in drawn] == first_outputs_from_zero


def test_noise_is_gumbel_and_independent_across_seeds_positions_and_tokens():
    noise = topk.gumbel(torch.arange(64), torch.arange(64).expand(64, -1), torch.arange(64))
    error = 4 / math.sqrt(noise.numel())  # four standard errors, for a unit variance
    assert noise.mean() == pytest.approx(0.5772, abs=1.3 * error)
    assert (noise > 5).float().mean() == pytest.approx(1 - math.exp(-math.exp(-5)), abs=error / 12)
    for axis in range(3):
        pair = torch.stack([noise.flatten(), noise.roll(1, axis).flatten()])
        assert pair.corrcoef()[0, 1].abs() < error


@pytest.mark.parametrize(("nodes", "inner"), [(1, 72), (70, 72), (3, 1100)])
def test_an_int8_projection_gives_the_twins_probabilities(nodes, inner):
    x, weight = randn(1, nodes, inner, dtype=torch.float16), randn(300, inner, scale=inner**-0.5)
    args = (x, 4, None, None, Calibration(), quantize(weight, "int8"), randn(300))
    got, want = fused(ops.top_tokens, *args)[0], twin(ops.top_tokens, *args)[0]
    torch.testing.assert_close(got, want, atol=4e-3, rtol=0)  # fp16's spacing at a logit of 4
