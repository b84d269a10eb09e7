import pytest

from drafthead.data.distill.repetition import loops

FRESH = list(range(100, 300))
NUMBERED_LIST = [token for item in range(30) for token in (1, 2, 3, 4, 5, 100 + item)]


@pytest.mark.parametrize(
    "answer",
    [[7] * 128, [1, 2, 3] * 50, FRESH + list(range(20)) * 5],
    ids=["one token", "a short cycle", "a late cycle"],
)
def test_an_answer_that_ends_in_a_cycle_loops(answer):
    assert loops(answer)


@pytest.mark.parametrize(
    "answer",
    [[], [7] * 20, FRESH, [1, 2] * 60 + FRESH, NUMBERED_LIST, FRESH + FRESH[:30]],
    ids=["empty", "short", "fresh", "recovers", "items alike", "quotes itself once"],
)
def test_ordinary_repetition_is_not_a_loop(answer):
    assert not loops(answer)
