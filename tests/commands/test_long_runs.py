import random
import time

import pytest
import torch

from drafthead import load_head
from tests.commands.forking import finish, start, wait_for
from tests.commands.running import TRAIN, assert_one_sentence, command, evaluate, losses, train
from tests.helpers import save_apple_head, save_tiny_model
from tests.training.runs import contents, figures, last_checkpoint

LONG = [*TRAIN, "train.max_steps=24", "train.checks=4", "train.checkpoint_seconds=0"]


@pytest.fixture(scope="module")
def arguments(tiny_folder):
    return ["train", f"model.name={tiny_folder}", *LONG, "output_dir=run"]


@pytest.fixture(scope="module")
def unbroken(arguments, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert finish(start(folder, *arguments)) == 0, (folder / "log.txt").read_text()
    return folder / "run"


def assert_resumes_to(unbroken, folder, arguments):
    assert finish(start(folder, *arguments, "resume=true")) == 0, (folder / "log.txt").read_text()
    name = "head/model.safetensors"
    assert (folder / "run" / name).read_bytes() == (unbroken / name).read_bytes()
    ours, theirs = last_checkpoint(folder / "run"), last_checkpoint(unbroken)
    torch.testing.assert_close(ours.head, theirs.head, atol=0, rtol=0)
    assert figures(folder / "run") == figures(unbroken)


def test_a_run_killed_at_random_moments_ends_the_same_and_loses_nothing(
    arguments, unbroken, tmp_path
):
    (tmp_path / "run/head").mkdir(parents=True)
    earlier = {"head/config.json": b"{}", "head/model.safetensors": b"a head", "results.json": b"1"}
    for name, content in earlier.items():
        (tmp_path / "run" / name).write_bytes(content)
    moments, killed = random.Random(0), 0
    # Soon after the first text is written, the first step is saved, and the tenth and twentieth
    for sign in ["outputs/cache/*", *(f"run/checkpoints/step-{n}.*" for n in ("*", "??", "2?"))]:
        process = start(tmp_path, *arguments, "resume=true")
        wait_for(process, tmp_path, sign)
        time.sleep(moments.uniform(0, 0.1))
        process.kill()
        killed += finish(process) == -9
    assert killed
    assert_resumes_to(unbroken, tmp_path, arguments)
    assert set(earlier.values()) < set(contents(tmp_path / "run").values())


def test_sigterm_saves_and_a_full_disk_then_spoils_nothing(arguments, unbroken, tmp_path):
    process = start(tmp_path, *arguments)
    wait_for(process, tmp_path, "run/head")
    process.terminate()
    assert finish(process) == 143
    step = last_checkpoint(tmp_path / "run").state.step
    assert f"Saved after step {step}." in (tmp_path / "log.txt").read_text()

    kept = [tmp_path / "run/checkpoints", tmp_path / "run/head"]
    before = [contents(folder) for folder in kept]
    assert finish(start(tmp_path, *arguments, "resume=true", file_limit=20_000)) == 1
    assert (tmp_path / "log.txt").read_text().splitlines()[-1].startswith("Error: Cannot write run")
    assert [contents(folder) for folder in kept] == before
    assert_resumes_to(unbroken, tmp_path, arguments)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["resume=true"], "output_dir="),
        (["resume=outputs/run"], "true or false"),
        (["train.accumulate=0"], "train.accumulate"),
        (["train.checkpoint_seconds=-1"], "train.checkpoint_seconds"),
        (["init_head=./absent"], "absent"),
    ],
    ids=str,
)
def test_a_bad_setting_gets_one_sentence(tiny_folder, tmp_path, settings, cause):
    assert_one_sentence(command(tmp_path, "train", f"model.name={tiny_folder}", *settings), cause)


@pytest.fixture(scope="module")
def first(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    attention = ["drafter=redrafter_attn", "drafter.draft_vocab_size=30"]
    train(folder, tiny_folder, *attention, "train.max_steps=20")
    return folder


def test_fine_tuning_starts_from_the_heads_weights_and_vocabulary(tiny_folder, first, tmp_path):
    before = contents(first / "run")
    gently = ["optimizer.lr=1e-6", "data.seed=1", "seed=1", "model=of_head"]
    train(tmp_path, "null", f"init_head={first / 'run'}", *gently)
    old, new = (load_head(folder / "run").state_dict() for folder in (first, tmp_path))
    torch.testing.assert_close(new, old, atol=1e-5, rtol=0)
    assert not torch.equal(new["read.weight"], old["read.weight"])
    assert contents(first / "run") == before


def test_a_head_moves_to_another_base_model_only_on_request(first, tmp_path):
    other, head = save_tiny_model(tmp_path / "other", seed=1), f"init_head={first / 'run'}"
    outcome = command(tmp_path, "train", f"model.name={other}", head)
    assert_one_sentence(outcome, "allow_other_base", "model=of_head")
    train(tmp_path, other, head, "allow_other_base=true")
    results, _ = evaluate(tmp_path)
    assert results["model"] == str(other.resolve())


@pytest.mark.parametrize("setting", ["drafter=medusa", "drafter.draft_vocab_size=9"])
def test_a_drafter_other_than_the_heads_is_refused(first, tmp_path, setting):
    assert_one_sentence(command(tmp_path, "train", f"init_head={first / 'run'}", setting), setting)


def test_an_apple_head_is_fine_tuned_into_one_of_ours(tiny_folder, tmp_path):
    save_apple_head(tmp_path / "apple [1]")
    train(tmp_path, tiny_folder, "init_head=apple [1]", "train.max_steps=20")
    assert losses(tmp_path)[-1] < losses(tmp_path)[0]
    assert load_head(tmp_path / "run").base.name == str(tiny_folder.resolve())
