import pytest

from drafthead.eval.metrics import acceptance_by_depth, tokens_per_step

RUNS = [4, 1, 2]  # steps that accept 3, 0 and 1 drafted tokens


def test_tokens_per_step_counts_the_base_models_own_token():
    assert tokens_per_step(RUNS) == pytest.approx(7 / 3)


def test_acceptance_at_a_depth_is_given_the_one_before():
    assert acceptance_by_depth(RUNS, 3) == pytest.approx([2 / 3, 1 / 2, 1])


def test_a_depth_that_no_step_reached_has_no_rate():
    assert acceptance_by_depth([1, 2], 3) == [0.5, 0, None]


def test_no_steps_score_as_plain_decoding():
    assert tokens_per_step([]) == 1
    assert acceptance_by_depth([], 2) == [None, None]
