import pytest

from drafthead import InputError
from drafthead.eval.report.runs import Run, compare_runs, merge_seeds, paired_runs, short_names


def run(rate, **settings):
    answers = [{"place": p, "runs": [rate], "plain_decode_seconds": None} for p in "ab"]
    results = {"tokens_per_step": rate, "speedup": None, "answers": answers, "batch_size": 1}
    return Run(results, {key: str(value) for key, value in settings.items()})


def test_seeds_are_averaged_and_each_is_paired_with_the_same_one():
    runs = [run(1 + 2 * seed, head="a", seed=seed) for seed in (0, 1, 2)]
    runs += [run(2 + 2 * seed, head="b", seed=seed) for seed in (2, 1)]
    a, b = merge_seeds(runs)
    assert (a.name, a.mean("tokens_per_step"), a.estimate("speedup")) == ("head=a", 3, None)
    assert a.estimate("tokens_per_step").interval == pytest.approx([-1.97, 7.97], abs=0.01)
    found = compare_runs(b, a)
    assert (found.difference, found.interval, found.wins, found.prompts) == (1, [1, 1], 4, 4)
    assert compare_runs(a, run(1)).difference == 2


def test_the_baseline_is_the_run_with_the_chosen_settings_and_otherwise_the_same():
    a1, a2, b1, b2 = runs = [run(1, head=h, lr=lr) for h in "ab" for lr in (0.001, 0.01)]
    assert paired_runs(runs, ["head=b"]) == paired_runs(runs, ["b"]) == [(a1, b1), (a2, b2)]
    assert paired_runs(runs, ["lr=1e-3"]) == [(a2, a1), (b2, b1)]
    assert paired_runs(runs, ["b", "lr=0.01"]) == [(a1, b2), (a2, b2), (b1, b2)]
    with pytest.raises(InputError, match=r"baseline=head=c must name one .*head=b"):
        paired_runs(runs, ["head=c"])
    with pytest.raises(InputError, match="No run has"):
        paired_runs([a1, b2], ["a", "0.01"])


@pytest.mark.parametrize(
    ("values", "short"),
    [
        (["outputs/a-long-sweep/one/head", "outputs/a-long-sweep/two/head"], ["one", "two"]),
        (
            ["my_package.my_losses.Regression", "my_package.my_losses.Other"],
            ["Regression", "Other"],
        ),
        (
            ["outputs/a-long-sweep/first", "outputs/a-long-sweep/first/head"],
            ["first", "first/head"],
        ),
        (["0.001", "0.003"], []),
    ],
)
def test_long_values_lose_what_they_share(values, short):
    names = short_names(values)
    assert [names[value] for value in values if value in names] == short
