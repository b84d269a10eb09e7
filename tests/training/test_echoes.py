import itertools
from unittest.mock import patch

import pytest
import torch

from drafthead import InputError
from drafthead.training.batches import echoed
from drafthead.training.objective import Objective
from drafthead.training.trainer import Trainer
from tests.training.runs import CAPTURED, CLOSE, SAME, killed_after, last_weights, run

ECHOES = {"echoes": 2, "echo_gap": 2, "max_steps": 11, "batch_tokens": 32}


def test_a_batch_comes_again_after_each_gap_until_its_echoes_are_spent():
    steps = list(echoed("abcdef", echoes=2, gap=2))
    assert "".join(batch for batch, _ in steps) == "abcadbecafdb"
    assert [place for place, (_, again) in enumerate(steps) if not again] == [8, 11]
    assert list(echoed("abc", echoes=0, gap=2)) == list(zip("abc", itertools.repeat(False)))


@pytest.mark.parametrize("capture", CAPTURED)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_echo_trains_as_if_the_base_model_ran_again(tiny, tmp_path, accumulate, capture):
    settings = ECHOES | {"accumulate": accumulate, "capture": capture, "lr": 0.002}
    run(tiny, tmp_path / "held", "redrafter_attn", **settings)
    with patch.object(Trainer, "_passes_for", return_value=[]):
        run(tiny, tmp_path / "again", "redrafter_attn", **settings)
    torch.testing.assert_close(*(last_weights(tmp_path / n) for n in ("held", "again")), **CLOSE)


def test_the_base_model_runs_once_for_each_batch_and_only_the_gaps_are_held(tiny, tmp_path):
    held, passes_for = [], Trainer._passes_for

    def watched(trainer, *args):
        passes = passes_for(trainer, *args)
        held.append(len(trainer._base_passes))
        return passes

    with (
        patch.object(Objective, "base_pass", autospec=True, side_effect=Objective.base_pass) as ran,
        patch.object(Trainer, "_passes_for", watched),
    ):
        run(tiny, tmp_path, **ECHOES)
    assert ran.call_count == 6  # a b c a d b e c a f d
    assert max(held) == 5


def test_a_resumed_run_makes_the_passes_that_it_held_again(tiny, tmp_path):
    run(tiny, tmp_path / "whole", **ECHOES)
    with killed_after(5):
        run(tiny, tmp_path / "resumed", **ECHOES)
    for key, value in ("echoes", 0), ("echo_gap", 3):
        with pytest.raises(InputError, match=f"train.{key}=2, not {value}"):
            run(tiny, tmp_path / "resumed", resume=True, **ECHOES | {key: value})
    run(tiny, tmp_path / "resumed", resume=True, **ECHOES)
    torch.testing.assert_close(*(last_weights(tmp_path / n) for n in ("whole", "resumed")), **SAME)
