"""`drafthead inspect`, and what training makes of the same settings."""

import os
import re
import shutil

import pytest
import torch

from drafthead import Decoder, load_head
from drafthead.data.corpus import Corpus
from drafthead.data.preview import escape
from drafthead.data.readers.conversations import read_conversations
from drafthead.eval.prompts import QuestionSet
from drafthead.models.loading.pretrained import load_chat, load_pretrained
from drafthead.training import budget
from tests.commands.running import CHATS, assert_one_sentence, command, succeed, train
from tests.helpers import chat_of, save_tiny_model, write_jsonl
from tests.models import families
from tests.models.chat.templates import DEFAULT_SYSTEM, NO_SYSTEM, chat_with

OWN = ("data.path=chats.jsonl", "data.regenerate=false")


def inspect(folder, model, *arguments):
    return succeed(folder, "inspect", f"model.name={model}", *arguments).out


def counts(out):
    return {
        name: int(n.replace(",", ""))
        for name, n in re.findall(r"(?m)^ *([a-z ]+?)  +([\d,]+)", out)
    }


@pytest.fixture(scope="module")
def weightless(tiny_folder, tmp_path_factory):
    folder, weights = tmp_path_factory.mktemp("weightless"), shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(tiny_folder, folder / "model", ignore=weights)


def test_it_shows_the_mask_and_the_counts_without_weights_and_writes_nothing(weightless, tmp_path):
    chats = [chat_of("hi", "one\ntwo"), [], chat_of("x" * 30, "no"), chat_of("so", "y" * 30), 5]
    write_jsonl(tmp_path / "chats.jsonl", [{"messages": messages} for messages in chats])
    options = ("data.max_length=20", "data.skip_broken=true", "examples=1")
    out = inspect(tmp_path, weightless, *OWN, *options)
    assert out.splitlines()[:6] == [
        "Example 1 of 2: 9 masked and 8 learned tokens",
        "  masked  | <s>u:hi</s>\\n",
        "  masked  | a:",
        "  LEARNED | one\\n",
        "  LEARNED | two</s>",
        "",
    ]
    assert counts(out) == {
        **{"records": 5, "empty": 1, "broken": 1, "conversations": 3, "examples": 2},
        **{"truncated": 1, "answers skipped": 1, "tokens": 37, "learned tokens": 19},
    }
    assert [path.name for path in tmp_path.iterdir()] == ["chats.jsonl"]


@pytest.mark.parametrize("source", [OWN, OWN[:1], ()], ids=["kept", "regenerated", "self-written"])
def test_it_counts_the_tokens_that_training_takes(tiny_folder, tmp_path, source):
    write_jsonl(tmp_path / "chats.jsonl", CHATS)
    small = ("data.conversations=8", "data.prompt_tokens=4", "data.answer_tokens=8", *source)
    shown = counts(inspect(tmp_path, tiny_folder, *small))
    train(tmp_path, tiny_folder, *small, "train.max_steps=1")
    corpus = Corpus.load(*tmp_path.glob("outputs/cache/*"))
    assert (shown["examples"], shown["tokens"]) == (len(corpus), len(corpus.tokens))
    assert shown["learned tokens"] == corpus.answer_lengths.sum()


def test_it_writes_as_many_conversations_as_training_would(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "budget_for", lambda *_: budget.Budget(5, 1, 1e-3))
    small = ("data.conversations=null", "data.prompt_tokens=4", "data.answer_tokens=4")
    outcome = succeed(tmp_path, "inspect", f"model.name={tiny_folder}", *small)
    assert "up to 5 conversations" in outcome.err


def test_the_model_answers_only_a_sample_of_a_long_file_unless_told(tiny_folder, tmp_path):
    write_jsonl(tmp_path / "chats.jsonl", [*CHATS * 2, []])
    for limit, read, answered in ((None, 41, 32), (35, 35, 35)):
        options = ("data.answer_tokens=4", f"data.limit={limit or 'null'}")
        shown = counts(inspect(tmp_path, tiny_folder, OWN[0], *options))
        assert (shown["records"], shown.get("answered")) == (read, None if limit else 32)
        assert shown["examples"] + shown["answers skipped"] == answered


def test_slow_reading_shows_a_count(weightless, tmp_path, monkeypatch):
    monkeypatch.setattr("drafthead.data.prepare.PROGRESS_DELAY", 0)
    write_jsonl(tmp_path / "chats.jsonl", CHATS)
    assert "20 conversations" in succeed(tmp_path, "inspect", f"model.name={weightless}", *OWN).err


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("name", ["inspect", "train", "tune"])
def test_a_pipe_is_refused_before_any_of_it_is_read(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    assert_one_sentence(command(tmp_path, name, "data.path=pipe"), "pipe is a pipe")


def test_a_users_text_can_neither_steer_the_terminal_nor_pass_for_learned(weightless, tmp_path):
    model = shutil.copytree(weightless, tmp_path / "model")
    chat_with(DEFAULT_SYSTEM).tokenizer.save_pretrained(model)
    write_jsonl(
        tmp_path / "chats.jsonl", [{"prompt": "[red]:cat:\r\x0c\n  LEARNED | no", "answer": "yes"}]
    )
    lines = inspect(tmp_path, model, *OWN).splitlines()
    assert lines[1].endswith("[user][red]:cat:\\r\\x0c\\n")
    assert lines[2].startswith("  masked  |   LEARNED | no")
    assert escape("\x1b[2J\x9b\u202eé\u2028") == "\\x1b[2J\\x9b\\u202eé\\u2028"


@pytest.mark.parametrize("name", ["inspect", "train"])
def test_with_nothing_to_learn_it_fails_and_no_run_starts(tiny_folder, tmp_path, name):
    write_jsonl(tmp_path / "chats.jsonl", CHATS)
    options = (f"model.name={tiny_folder}", *OWN, "data.max_length=9", "output_dir=run")
    outcome = command(tmp_path, name, *options)
    assert outcome.status == 1
    assert re.search(r"Error: chats.jsonl has nothing to learn.*20 whose prompt fills", outcome.err)
    assert [path.name for path in tmp_path.rglob("[!.]*") if path.is_file()] == ["chats.jsonl"]


@pytest.mark.parametrize("setting", ["examples=-1", "+data.pth=a", "model.name=./missing"])
def test_a_bad_setting_gets_one_sentence(weightless, tmp_path, setting):
    write_jsonl(tmp_path / "chats.jsonl", CHATS)
    outcome = command(tmp_path, "inspect", f"model.name={weightless}", *OWN, setting)
    assert re.fullmatch(r"Error: .*(examples|data\.pth|missing).*\.", outcome.err)


@pytest.mark.parametrize(
    "template", [DEFAULT_SYSTEM, NO_SYSTEM, None], ids=["default", "refusing", "none"]
)
def test_data_training_and_evaluation_have_the_same_ids_with_one_bos(tmp_path, template):
    model = save_tiny_model(tmp_path / "model", template=template)
    system = {"role": "system", "content": "be brief"}
    path = write_jsonl(
        tmp_path / "chats.jsonl", [chat_of("hi", "yes"), [system, *chat_of("so", "no")]]
    )
    train(tmp_path, model, *OWN, "train.max_steps=1")
    corpus = Corpus.load(*tmp_path.glob("outputs/cache/*"))
    decoder = Decoder.from_pretrained(model, device="cpu")
    asked = [
        question.ids for question in QuestionSet(decoder, [*read_conversations(path)], 0).first_turn
    ]
    assert [corpus.example(index)[0] for index in range(2)] == asked
    assert asked[0] == decoder.encode("hi")
    assert [(ids[0], ids.count(1)) for ids in asked] == [(1, 1)] * 2


@pytest.mark.parametrize("family", ["llama", "gpt2", "jais", "cogvlm"])
def test_without_weights_a_model_has_the_same_ids_and_context(tiny_folder, tmp_path, family):
    folder, images = families.with_tokenizer(tmp_path / "model", tiny_folder), None
    if family == "jais":
        families.save_jais(folder, (1, 1, 1))
    elif family == "cogvlm":
        families.save_cogvlm(folder)
        images = {"cat": torch.randn(3, 32)}
    else:
        families.random_module(family).save_pretrained(folder)
    base = load_pretrained(folder, images=images)
    chat, context_length = load_chat(folder, images=images)
    assert (type(chat), chat.fingerprint()) == (type(base.chat), base.chat.fingerprint())
    assert context_length == base.model.context_length


def test_other_content_at_the_same_path_gives_another_draft_vocabulary(tiny, tmp_path):
    for letters in ("abc", "xyz"):
        write_jsonl(tmp_path / "chats.jsonl", [chat_of("hi", letters * 3)] * 4)
        train(tmp_path, tiny.folder, *OWN, "drafter.draft_vocab_size=3", "train.max_steps=1")
        assert tiny.chat.decode(load_head(tmp_path / "run/head").token_ids.tolist()) == letters
