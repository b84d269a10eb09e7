import copy
import dataclasses
import errno
import hashlib
import json
import logging
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from drafthead import InputError
from drafthead.data import prepare
from drafthead.data.corpus import Corpus
from drafthead.data.distill.generator import TextGenerator
from drafthead.data.distill.questions import OPENERS
from drafthead.data.prepare import prepare_corpus
from drafthead.data.settings import DataSettings
from drafthead.data.token_cache import SELF_WRITTEN
from drafthead.decoding.scheduler import Scheduler
from drafthead.models.chat.tokenizer import Chat
from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import (
    DEVICE,
    TEMPLATE,
    chat_of,
    composed,
    cut_short,
    greedy_examples,
    save_tiny_model,
    without_stops,
    write_jsonl,
)
from tests.models.chat.templates import AGENT, ScriptedModel, chat_with

CHATS = [{"messages": chat_of(f"question {i}", f"answer number {i}")} for i in range(4)]


@pytest.fixture
def settings(tmp_path):
    path = write_jsonl(tmp_path / "chats.jsonl", CHATS)
    changes = {"path": str(path), "regenerate": False, "cache_dir": str(tmp_path / "cache")}
    changes |= {"conversations": 12, "prompt_tokens": 6, "answer_tokens": 10}
    defaults = composed("train")["data"] | changes
    return lambda **more: DataSettings(**defaults | more)


def examples(base, settings):
    corpus = prepare_corpus(base, settings)
    return [corpus.example(index) for index in range(len(corpus))]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def test_kept_answers_are_the_files_own_up_to_the_limit(tiny, settings):
    texts = [tiny.chat.decode(answer) for _, answer in examples(tiny, settings(limit=2))]
    assert texts == ["answer number 0", "answer number 1"]


@pytest.mark.parametrize("source", [{"regenerate": True}, {"path": None}], ids=str)
def test_written_answers_are_the_decoders_greedy_ones(tiny, settings, source):
    base = without_stops(tiny)
    written = examples(base, settings(**source))
    assert len(written) >= 4
    assert written == greedy_examples(base, [prompt for prompt, _ in written], 10)


def test_follow_ups_add_examples_that_go_on_from_earlier_ones(tiny, settings):
    base = without_stops(tiny)
    single, double = (examples(base, settings(path=None, follow_ups=share)) for share in (0, 1))
    assert double[: len(single)] == single
    assert len(double) > len(single)
    for prompt, _ in double[len(single) :]:
        assert any(prompt[: len(first)] == first for first, _ in single)


def test_the_cache_is_reused_and_holds_only_tokens(tiny, settings, tmp_path, monkeypatch):
    first = examples(tiny, settings(regenerate=True))
    monkeypatch.setattr(prepare, "TextGenerator", Mock(side_effect=AssertionError("written again")))
    assert examples(tiny, settings(regenerate=True, batch_size=3)) == first
    (cached,) = (tmp_path / "cache").iterdir()
    assert cached.stat().st_size < 1024 + 8 * sum(len(p) + len(a) for p, a in first)


CHANGES = ("template", "tokenizer", "model", "length limit", "content", "BOS", "stop", "rope")


@pytest.mark.parametrize("change", CHANGES)
def test_the_cache_is_rebuilt_when_anything_behind_it_changes(
    tiny_folder, settings, tmp_path, change
):
    folder, options = shutil.copytree(tiny_folder, tmp_path / "model"), {"regenerate": True}
    before = examples(load_pretrained(folder, "float32", DEVICE), settings(**options))
    if change == "template":
        (folder / "chat_template.jinja").write_text(TEMPLATE.replace(":", "?"))
    elif change == "tokenizer":
        rules = folder / "tokenizer.json"
        rules.write_text(rules.read_text().replace('"q":', '"Q":'))
    elif change == "model":
        shutil.rmtree(folder)
        save_tiny_model(folder, seed=1)
    elif change == "BOS":
        edit_json(folder / "tokenizer_config.json", bos_token="<unk>")
    elif change == "stop":
        edit_json(folder / "generation_config.json", eos_token_id=before[0][1][3])
    elif change == "rope":
        edit_json(
            folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 3.0}
        )
    elif change == "length limit":
        options["max_length"] = 20
    else:
        write_jsonl(tmp_path / "chats.jsonl", CHATS[::-1])
    base = load_pretrained(folder, "float32", DEVICE)
    after = examples(base, settings(**options))
    assert before != after == examples(base, settings(**options, cache_dir=str(tmp_path / "new")))


def test_the_same_bytes_under_another_suffix_are_read_again(tiny, settings, tmp_path):
    for name, count in (("a.txt", 3), ("a.csv", 2)):
        (tmp_path / name).write_text("prompt\nwhy?\nhow?\n")
        found = examples(without_stops(tiny), settings(path=str(tmp_path / name), regenerate=True))
        assert len(found) == count


def digest(*parts):
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def save_old_cache(tiny, tmp_path, described, other_inputs=None):
    """Under the name that version 1 of the rules gave it. Returns its fingerprint."""
    described = described | {"split": None, "subset": None, "columns": None, "limit": None}
    described |= {"skip_broken": False, "regenerate": False, "seed": 0}
    described |= {"answer_tokens": 10, "max_length": 2048}
    made_by = [tiny.model.spec.fingerprint, 384, "torch.float32", 1.0]
    name = digest(described, made_by, tiny.chat.fingerprint())[:24]
    if other_inputs is not None:
        name = digest(name, [tiny.chat.tokenizer.special_tokens_map, False, other_inputs])[:24]
    corpus = Corpus.of([([1, 5], [6, 2])])
    (tmp_path / "cache").mkdir(exist_ok=True)
    corpus.save(tmp_path / f"cache/{name}.safetensors")
    return corpus.fingerprint()


@pytest.mark.parametrize("suffixes", [None, [".jsonl"]], ids=["first key", "second key"])
def test_an_older_cache_of_a_file_serves_only_the_run_that_used_it(
    tiny, settings, tmp_path, suffixes
):
    content = digest(hashlib.sha256((tmp_path / "chats.jsonl").read_bytes()).hexdigest())
    old = save_old_cache(tiny, tmp_path, {"path": content}, suffixes)
    new = prepare_corpus(tiny, settings())
    assert len(new) == len(CHATS)
    for fingerprint in (old, new.fingerprint()):
        assert prepare_corpus(tiny, settings(), resumed=fingerprint).fingerprint() == fingerprint


@pytest.mark.parametrize("follow_ups", [0, 0.5])
def test_an_older_cache_of_self_written_data_serves_unless_the_rules_changed(
    tiny, settings, tmp_path, follow_ups
):
    own = settings(path=None, follow_ups=follow_ups)
    described = {name: getattr(own, name) for name in SELF_WRITTEN} | {"path": OPENERS}
    config = json.loads((tiny.folder / "config.json").read_bytes()) | {"transformers_version": None}
    old = save_old_cache(tiny, tmp_path, described, config)
    assert (prepare_corpus(tiny, own).fingerprint() == old) == (not follow_ups)
    assert prepare_corpus(tiny, own, resumed=old).fingerprint() == old
    assert prepare_corpus(tiny.with_template_kwargs({"a": 1}), own).fingerprint() != old


def test_self_written_data_covers_each_thinking_mode(tiny, settings):
    tokenizer = copy.deepcopy(tiny.chat.tokenizer)
    tokenizer.chat_template = "{{ mode }}" + TEMPLATE
    base = dataclasses.replace(tiny, chat=Chat(tokenizer, []))
    for modes in ("xy", "z"):
        options = {"thinking_modes": [{"mode": mode} for mode in modes], "follow_ups": 1}
        found = examples(base, settings(path=None, **options))
        assert {base.chat.decode(prompt)[0] for prompt, _ in found} == set(modes)


@pytest.mark.parametrize(
    ("budget", "share"), [(1, "0% finish their reasoning; raise"), (300, "100%")]
)
def test_the_share_that_finishes_its_reasoning_is_reported(
    tiny, settings, caplog, monkeypatch, budget, share
):
    caplog.set_level(logging.INFO)
    chat = chat_with(AGENT, markers=["<think>", "</think>"])
    monkeypatch.setattr(TextGenerator, "complete", ScriptedModel(chat).complete)
    options = {"regenerate": True, "answer_tokens": 2, "reasoning_tokens": budget}
    prepare_corpus(dataclasses.replace(tiny, chat=chat), settings(**options))
    assert f"Of the 4 answers that reason, {share}" in caplog.text


def test_a_large_corpus_takes_four_bytes_a_token_on_disk(tiny, settings, tmp_path):
    write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "why?", "answer": "so. " * 90}] * 500)
    corpus = prepare_corpus(tiny, settings())
    assert len(corpus.tokens) > 180_000
    assert sum(p.stat().st_size for p in tmp_path.glob("cache/**/*")) < 4.1 * len(corpus.tokens)


def test_a_full_disk_is_named_and_loses_no_written_answer(tiny, settings, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
        with pytest.raises(InputError, match=r"Cannot write .*No space left"):
            prepare_corpus(tiny, settings(regenerate=True))
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".unfinished"]
    whole = examples(tiny, settings(regenerate=True, cache_dir=str(tmp_path / "other")))
    monkeypatch.setattr(Scheduler, "run", Mock(side_effect=AssertionError("written again")))
    assert examples(tiny, settings(regenerate=True)) == whole


def test_a_damaged_cache_is_made_again(tiny, settings, tmp_path, caplog):
    first = examples(tiny, settings())
    cut_short(*(tmp_path / "cache").iterdir())
    assert examples(tiny, settings()) == first
    assert "made again" in caplog.text


def test_skipped_and_truncated_answers_are_counted_aloud(tiny, settings, tmp_path, caplog):
    write_jsonl(tmp_path / "chats.jsonl", [*CHATS, {"messages": chat_of("x" * 400, "no room")}])
    assert len(examples(tiny, settings(max_length=20))) == 4
    assert "skipped: 1 whose prompt fills" in caplog.text
    assert "truncated: 4 at data.max_length" in caplog.text


def test_nothing_to_learn_is_an_error_that_gives_the_cause(tiny, settings, tmp_path):
    with pytest.raises(InputError, match=r"nothing to learn.*4 whose prompt fills"):
        prepare_corpus(tiny, settings(max_length=5))
    write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat_of("only a question")}])
    with pytest.raises(InputError, match=r"nothing to learn.*regenerate=true"):
        prepare_corpus(tiny, settings())
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("conversations", 0),
        ("answer_tokens", 1),
        ("follow_ups", 2),
        ("regenerate", "maybe"),
        ("reasoning_tokens", -1),
        ("thinking_modes", [True]),
        ("thinking_modes", [{"enable_thinking": True}]),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, name, value):
    with pytest.raises(InputError, match=f"data.{name}"):
        dataclasses.replace(settings(), **{name: value})


def test_sampled_answers_are_trained_on_but_never_held_out(tiny, settings):
    base = without_stops(tiny)
    corpus = prepare_corpus(base, settings(path=None, sampled=0.5))
    for _ in range(2):  # as made, then as cached
        rest, held_out = corpus.split(100)
        assert len(rest) == corpus.sampled > 0
        for part, greedy in ((held_out, True), (rest, False)):
            found = [part.example(index) for index in range(len(part))]
            assert (found == greedy_examples(base, [p for p, _ in found], 10)) is greedy
        corpus = prepare_corpus(base, settings(path=None, sampled=0.5))
