import pytest

from drafthead.eval.grading import final_answer, is_correct


@pytest.mark.parametrize(
    ("reference", "wanted"),
    [
        ("So it cost 600+400=$<<600+400=1000>>1000.\n#### 1,000", "1,000"),
        (" -2.5\n", "-2.5"),
        (r"Not \boxed{1}, but $\boxed{\frac{1}{2}}.$", r"\frac{1}{2}"),
        ("#### Summary\nThere are 3.", None),
        (r"\boxed{1", None),
        (None, None),
    ],
)
def test_only_a_stated_final_answer_is_checkable(reference, wanted):
    assert final_answer(reference) == wanted


@pytest.mark.parametrize(
    ("text", "right", "correct"),
    [
        ("600 + 400 = $1,000.00.", "1000", True),
        ("It is 1000, in 2 trips.", "1000", False),
        (r"It is \boxed{\$1,\!000}, in 2 trips.", "1000", True),
        ("It fell to -3.", "-3", True),
        ("So 10-3", "-3", False),
        (r"\boxed{\left( 3, \dfrac{\pi}{2} \right)}", r"(3,\frac{\pi}{2})", True),
        (r"\boxed{(1,2)}", "12", False),
        ("No idea.", "0", False),
    ],
)
def test_an_answer_is_its_last_box_or_number(text, right, correct):
    assert is_correct(text, right) == correct
