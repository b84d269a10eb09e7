import numpy as np
import pytest

from drafthead.eval.report.intervals import (
    Estimate,
    compare,
    intervals,
    over_seeds,
    tokens_per_step_interval,
)


def answers(*runs, **more):
    timed = {"decode_seconds": 1.0, "plain_decode_seconds": 2.0}
    return [{"place": str(i), "runs": own, **timed, **more} for i, own in enumerate(runs)]


def test_the_interval_is_as_wide_as_the_spread_between_prompts_calls_for():
    rates = np.random.default_rng(1).integers(1, 8, 400)
    low, high = tokens_per_step_interval(answers(*([int(rate)] * 20 for rate in rates)))
    reach = 1.96 * rates.std() / 20
    assert [low, high] == pytest.approx([rates.mean() - reach, rates.mean() + reach], abs=0.03)


def test_one_conversation_has_no_interval_and_a_batchs_speedup_has_none():
    assert tokens_per_step_interval(answers([1], [5], conversation=0)) is None
    assert tokens_per_step_interval(answers([], [])) is None
    assert intervals(answers([1], [5], []), 1)["speedup"] == [2, 2]
    assert intervals(answers([1], [5]), 2)["speedup"] is None


def test_pairing_finds_a_small_gain_that_separate_intervals_hide():
    worse, better = (answers(*([n] * 9 + [n + gain] for n in range(1, 9))) for gain in (0, 1))
    assert tokens_per_step_interval(better)[0] < tokens_per_step_interval(worse)[1]
    found = compare(better, worse[::-1][:6])
    assert (found.wins, found.losses, found.prompts) == (6, 0, 6)
    assert [found.difference, *found.interval] == pytest.approx([0.1] * 3)
    assert compare(better, answers([2], place="elsewhere")) is None


@pytest.mark.parametrize(("count", "student"), [(2, 12.706), (3, 4.303), (10, 2.262), (31, 2.042)])
def test_seeds_get_students_interval(count, student):
    mean, (low, high) = over_seeds([Estimate(float(n)) for n in range(count)])
    reach = student * np.arange(count).std(ddof=1) / count**0.5
    assert (mean, mean - low, high - mean) == pytest.approx(((count - 1) / 2, reach, reach), 1e-3)


def test_the_error_over_prompts_adds_to_that_over_seeds_and_does_not_shrink():
    assert over_seeds([Estimate(2, [1, 3])] * 9) == (2, [1, 3])
    assert over_seeds([Estimate(2)] * 9) == (2, None)
    _, (_, high) = over_seeds([Estimate(n, [n - 3, n + 3]) for n in (-1, 0, 1)])
    assert high == pytest.approx(np.hypot(3, 4.303 / 3**0.5), 1e-3)
