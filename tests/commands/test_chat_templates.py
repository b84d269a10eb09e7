"""A chat template's variables and date, through training and evaluation."""

import datetime
import json
import shutil
from types import SimpleNamespace

import pytest
import yaml

from drafthead.data.corpus import Corpus
from drafthead.decoding.decoder import TreeDecoder
from drafthead.models.chat import template
from drafthead.models.loading.pretrained import load_chat
from tests.commands.running import CHATS, evaluate, succeed, train
from tests.helpers import TEMPLATE, save_tiny_model, write_jsonl

OWN = ("data.path=chats.jsonl", "data.regenerate=false")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    source = "{{ strftime_now('%d') }}{{ mode }}" + TEMPLATE
    return save_tiny_model(tmp_path_factory.mktemp("dated"), template=source)


@pytest.fixture
def set_day(monkeypatch):
    def set_day(day):
        today = {"today": classmethod(lambda _: datetime.date(2001, 2, day))}
        clock = SimpleNamespace(date=type("date", (datetime.date,), today))
        monkeypatch.setattr(template, "datetime", clock)

    return set_day


def test_a_run_records_its_date_and_resumes_the_next_day_even_without_its_cache(
    model, tmp_path, set_day
):
    write_jsonl(tmp_path / "chats.jsonl", CHATS)
    options = (*OWN, "model.chat_template_kwargs={mode:x}", "resume=true")
    set_day(11)
    train(tmp_path, model, *options, "train.max_steps=1")
    set_day(12)
    assert (
        "cached in" in train(tmp_path, model, *options, "output_dir=other", "train.max_steps=1").err
    )
    shutil.rmtree(tmp_path / "outputs/cache")
    assert "Resuming after step 1" in train(tmp_path, model, *options, "train.max_steps=2").err

    prompt, _ = Corpus.load(*tmp_path.glob("outputs/cache/*.safetensors")).example(0)
    assert load_chat(model)[0].decode(prompt).startswith("11xu:question 0")
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_bytes())
    assert config["model"]["chat_template_kwargs"] == {"mode": "x", "today": "2001-02-11"}


@pytest.mark.parametrize(("mode", "later_date"), [("live", "2001-02-12"), ("replay", "2001-02-11")])
def test_results_record_the_variables_the_date_and_the_skipped_prompts(
    model, tmp_path, set_day, mode, later_date
):
    write_jsonl(tmp_path / "asked.jsonl", [{"prompt": "why?"}, {"prompt": "x" * 400}])
    options = ("head=none", "lookup=true", f"model.name={model}", "bench.path=asked.jsonl")
    options += (f"mode={mode}", "model.chat_template_kwargs={mode:x}")
    for day, date in ((11, "2001-02-11"), (12, later_date)):
        set_day(day)
        results, outcome = evaluate(tmp_path, *options)
        assert (results["template_date"], results["chat_template_kwargs"]) == (date, {"mode": "x"})
    assert ("Using the answers cached" in outcome.err) == (mode == "replay")
    assert (results["prompts"], results["skipped_prompts"]) == (1, 1)
    assert "too long for the model's context: 1." in outcome.out


@pytest.mark.parametrize(
    "arguments",
    [
        ["verify", "verify.samples=4", "verify.sample_tokens=4"],
        ["bench", "parts=batches", "batch_sizes=1"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_records_variables_win_in_the_prompts_and_the_date_is_recorded(
    model, tmp_path, set_day, monkeypatch, arguments
):
    def encode(decoder, *given, original=TreeDecoder.encode):
        ids = original(decoder, *given)
        prompts.add(decoder.base.chat.decode(ids))
        return ids

    prompts = set()
    monkeypatch.setattr(TreeDecoder, "encode", encode)
    set_day(11)
    own = {"prompt": "so?", "chat_template_kwargs": {"mode": "y"}}
    write_jsonl(tmp_path / "asked.jsonl", [{"prompt": "why?"}, own])
    options = ("head=none", "lookup=true", f"model.name={model}", "bench.path=asked.jsonl")
    options += ("model.chat_template_kwargs={mode:x}", "max_new_tokens=4", "output_dir=.")
    succeed(tmp_path, *arguments, *options)
    assert {"11xu:why?\na:", "11yu:so?\na:"} <= prompts
    record = json.loads((tmp_path / f"{arguments[0]}.json").read_bytes())
    assert record["template_date"] == "2001-02-11"
    assert record["config"]["model"]["chat_template_kwargs"] == {"mode": "x"}
