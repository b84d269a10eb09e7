import gc
from unittest.mock import Mock

import pytest
import torch

import drafthead
from drafthead import Decoder
from drafthead.memory import explain_oom, gc_paused
from tests.commands.running import EVAL, TRAIN, command

CAUSE = "CUDA out of memory. Tried to allocate 2.00 GiB."
STEP, LOAD = "decoding.runner.Runner.step", "models.native.reading.read_weights"
TUNE = ["tune", "data.conversations=4", "data.prompt_tokens=4", "data.answer_tokens=8"]
LEARN = ["train", *TRAIN, "data.conversations=4"]


@pytest.fixture
def failing(monkeypatch):
    def fail(place):
        error = torch.OutOfMemoryError(CAUSE)
        monkeypatch.setattr(f"drafthead.{place}", Mock(side_effect=error))

    return fail


@pytest.fixture
def folder(trained_head, tmp_path):
    trained_head.save_pretrained(tmp_path / "head")
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "place", "setting"),
    [
        (LEARN, LOAD, "quant"),
        (LEARN, STEP, "data.batch_size"),
        (LEARN, "training.trainer.Trainer.train_step", "train.batch_tokens"),
        (["eval", *EVAL, "head=head"], "drafters.base.Drafter.for_decoding", "quant"),
        (["eval", *EVAL, "head=head"], STEP, "bench.batch_size"),
        (["eval", *EVAL, "head=head", "mode=replay"], STEP, "bench.limit"),
        (["generate", "why?", "head=head"], STEP, "lower max_new_tokens"),
        (["verify", "head=head", "bench.limit=1"], STEP, "bench.batch_size"),
        ([*TUNE, "head=head"], "eval.tuning.Tuner.candidates", "tune.batch_sizes"),
        (["bench", "parts=batches", "bench.limit=1", "head=head"], STEP, "batch_sizes"),
    ],
)
def test_a_command_ends_in_the_setting_to_lower(tiny, folder, failing, arguments, place, setting):
    failing(place)
    outcome = command(folder, *arguments, f"model.name={tiny.folder}")
    last = outcome.err.splitlines()[-1]
    assert (outcome.status, CAUSE in outcome.err) == (1, False)
    assert last.startswith("Error: Memory ran out while ")
    assert setting in last


def test_a_sweep_names_it_for_each_point(folder, failing):
    failing(STEP)
    outcome = command(folder, "eval", "-m", *EVAL, "head=head", "tree.nodes=2,4")
    assert outcome.err.count("lower bench.batch_size") == 2
    assert "Traceback" not in outcome.err


def raises_advice(setting):
    return pytest.raises(torch.OutOfMemoryError, match=f"^Memory ran out .*{setting}.*\n{CAUSE}$")


def test_a_program_still_catches_torchs_error_and_may_try_again(tiny, trained_head, failing):
    decoder = Decoder(tiny, trained_head)
    before = decoder.generate("why?", max_new_tokens=8, seed=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"drafthead.{STEP}", Mock(side_effect=torch.OutOfMemoryError(CAUSE)))
        with raises_advice("lower batch_size"):
            decoder.generate(["why?"] * 2)
        with raises_advice("max_new_tokens"):
            list(Decoder(tiny).stream("why?"))
    assert decoder.generate("why?", max_new_tokens=8, seed=0) == before
    failing(LOAD)
    with raises_advice("quant"):
        Decoder.from_pretrained(tiny.folder)


def test_train_and_evaluate_raise_torchs_error_with_the_advice(tiny, folder, failing, monkeypatch):
    monkeypatch.chdir(folder)
    failing(STEP)
    with raises_advice("data.batch_size"):
        drafthead.train(*TRAIN, model={"name": tiny.folder}, device="cpu")
    failing(STEP)
    with raises_advice("bench.batch_size"):
        drafthead.evaluate(*EVAL, head="head", device="cpu")


@pytest.mark.parametrize(
    ("message", "is_memory"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_only_a_lack_of_memory_gets_advice(message, is_memory):
    with pytest.raises(RuntimeError) as raised, explain_oom("training"):
        raise RuntimeError(message)
    assert str(raised.value).endswith(message)
    assert ("train.batch_tokens" in str(raised.value)) == is_memory


def test_a_real_allocation_failure_gets_advice():
    with pytest.raises(RuntimeError, match=r"train\.batch_tokens"), explain_oom("training"):
        torch.empty(2**60, dtype=torch.uint8)


def test_garbage_collection_resumes_after_the_outermost_pause_and_after_an_error():
    with gc_paused():
        with gc_paused():
            pass
        assert not gc.isenabled()
    with pytest.raises(KeyError), gc_paused():
        raise KeyError
    assert gc.isenabled()
