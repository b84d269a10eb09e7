import pytest

from drafthead.eval.report.sweep import Curve, Point

pytest.importorskip("matplotlib")

from drafthead.eval.report.sweep_figures import by_setting, training_curves

ARMS = [
    Point(0, {"head": head, "lr": lr}, {"tokens_per_step": gain + rate, "prompts": 8})
    for head, gain in (("long/a", 0), ("long/b", 10))
    for lr, rate in (("0.01", 3), ("0.0001", 1), ("0.001", 2))
]


def test_a_number_is_an_axis_with_a_line_for_each_other_choice():
    (axes,) = by_setting(ARMS, "lr", {}).axes
    assert [bars[0].get_ydata().tolist() for bars in axes.containers] == [[1, 2, 3], [11, 12, 13]]
    assert (axes.get_xscale(), axes.get_xlabel()) == ("log", "lr")


def test_a_choice_is_a_labelled_row():
    (axes,) = by_setting(ARMS, "head", {"long/a": "a"}).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["a", "long/b"]
    assert [bars[0].get_xdata().tolist() for bars in axes.containers] == [[3, 13], [1, 11], [2, 12]]


def test_a_curve_is_the_mean_of_seeds_that_logged_unequally_often():
    def curve(seed, *losses):
        records = [{"step": 10 * n, "seconds": n, "loss": x} for n, x in enumerate(losses, 1)]
        records[-1]["tokens_per_step"] = 2 + seed
        return Curve({"seed": str(seed)}, records)

    loss, _, held_out, _ = training_curves([curve(0, 4, 3, 2), curve(1, 6, 2)]).axes
    assert loss.lines[0].get_xydata().tolist() == [[10, 5], [17.5, 3.5], [25, 2]]
    assert held_out.lines[0].get_xydata().tolist() == [[25, 2.5]]
