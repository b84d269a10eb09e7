"""stopped_run/ is a run of 0.1.0 on `model/`, stopped after two of its four steps."""

import shutil

import pytest
import yaml

from tests.commands.running import losses, succeed
from tests.formats.released import FOLDER

TRAIN = ["train", "model.name=model", "drafter=medusa", "drafter.heads=1"]
TRAIN += ["drafter.draft_vocab_size=8", "train.batch_tokens=128", "train.max_steps=4"]
TRAIN += ["data.path=chats.jsonl", "data.regenerate=false", "data.cache_dir=cache"]
LAST_LOSS = 0.1375795  # when 0.1.0 itself finished it


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(FOLDER / "model", tmp_path / "model")
    return shutil.copytree(FOLDER / "stopped_run", tmp_path, dirs_exist_ok=True)


def test_it_resumes_with_its_cache_and_settings_and_ends_as_it_would_have(folder):
    cached = list(folder.glob("cache/*"))
    for step in (2, 4):  # the second time, with the config.yaml that the first one wrote
        outcome = succeed(folder, *TRAIN, "output_dir=run", "resume=true")
        assert f"Resuming after step {step}." in outcome.err
        config = yaml.safe_load((folder / "run/config.yaml").read_bytes())
        assert config["data"]["reasoning_tokens"] == 0
    assert losses(folder)[-1] == pytest.approx(LAST_LOSS, rel=1e-4)
    assert list(folder.glob("cache/*")) == cached


def test_a_new_run_does_not_take_its_cache(folder):
    assert "cached in" not in succeed(folder, *TRAIN, "output_dir=new").err
    assert len(list(folder.glob("cache/*"))) == 2


def test_its_cache_is_not_taken_with_an_option_that_it_was_made_without(folder):
    switch = "model.chat_template_kwargs={enable_thinking:false}"
    assert "cached in" not in succeed(folder, *TRAIN, "output_dir=run", "resume=true", switch).err


def test_its_config_repeats_or_resumes_it(folder):
    own = ["train", "--config-dir", "run", "--config-name", "config"]
    assert "Resuming after step 2." in succeed(folder, *own, "+resume=true").err
    succeed(folder, *own, "output_dir=again/run")
    assert losses(folder / "again") == pytest.approx(losses(folder), rel=1e-4)
