import json
import logging
import shutil
from types import SimpleNamespace

import pytest
import torch

from drafthead import InputError
from drafthead.models import noted, shortcut
from drafthead.models.loading import pretrained
from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import DEVICE, REAL_MODEL, chat_of, run_python, save_tiny_model
from tests.models.families import packed_logits, random_module, with_tokenizer

ODD = [chat_of(" why <b> 1,234 ?\n", "so . </s>", "naïve 東京 🙂"), chat_of("")]


@pytest.fixture
def notes(monkeypatch, tmp_path):
    """Every load is like a new process's first."""
    monkeypatch.setattr(shortcut, "sys", SimpleNamespace(modules={}))
    monkeypatch.setenv("DRAFTHEAD_CACHE", str(tmp_path / "notes"))
    return tmp_path / "notes"


def twice(folder):
    return [load_pretrained(folder, "float32", DEVICE) for _ in range(2)]


def is_noted(base):
    return isinstance(base.chat.tokenizer, noted.NotedTokenizer)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_text(first, second):
    ids = first.chat.encode_prompts(ODD)
    assert second.chat.encode_prompts(ODD) == ids
    assert second.chat.decode(ids[0]) == first.chat.decode(ids[0])


def test_a_second_start_gives_the_same_answer_without_importing_transformers(tiny_folder, notes):
    script = (
        f"import sys, drafthead; d = drafthead.Decoder.from_pretrained({str(tiny_folder)!r});"
        "print('transformers' in sys.modules, d.generate('why?', max_new_tokens=1).token_ids,"
        "'transformers' in sys.modules)"
    )
    first, second = (run_python("-c", script).stdout for _ in range(2))
    assert first.startswith("True [")
    assert second == first.replace("True", "False")


def test_a_real_tokenizer_is_noted_as_transformers_made_it(real, notes):
    first, second = twice(REAL_MODEL)
    assert_same_text(first, second)
    assert "_real" not in vars(second.chat.tokenizer)
    assert second.chat.fingerprint() == first.chat.fingerprint()  # which token caches go by


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_noted_config_gives_the_same_model(family, tiny_folder, tmp_path, notes):
    window = {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 1}
    folder = with_tokenizer(tmp_path / "m", tiny_folder)
    random_module(family, **({} if family == "llama" else window)).save_pretrained(folder)
    first, second = twice(folder)
    assert (is_noted(first), is_noted(second)) == (False, True)
    assert second.model.spec == first.model.spec
    text = list(range(3, 15))
    assert torch.equal(packed_logits(second.model, text), packed_logits(first.model, text))


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {{ m.content | trim }}{{ eos_token }}\n  {% endfor %}",
        "{{ messages | tojson }}",
        "{{ messages[-1].content.upper() }}",
        "{% if strftime_now is defined %}{{ strftime_now('%Y')[:2] }}{% endif %}a",
        "{% set n = namespace(x='b') %}{{ n.x }}",
        None,
    ],
)
def test_any_template_gives_what_transformers_gives(template, tmp_path, notes):
    first, second = twice(save_tiny_model(tmp_path / "m", template=template))
    assert is_noted(second)
    assert second.chat.render(ODD[0]) == first.chat.render(ODD[0])
    assert_same_text(first, second)


def test_a_refusal_and_a_warning_come_every_time(tmp_path, notes, caplog):
    refusing, settings = "{{ raise_exception('no thanks') }}", {"num_beams": 3}
    for base in twice(save_tiny_model(tmp_path / "m", template=refusing, generation=settings)):
        with pytest.raises(InputError, match="no thanks"):
            base.chat.render(ODD[0])
    assert caplog.text.count("num_beams") == 2


def test_a_changed_file_or_a_damaged_note_is_not_used(tiny_folder, tmp_path, notes):
    folder = shutil.copytree(tiny_folder, tmp_path / "m")
    assert is_noted(twice(folder)[1])
    (path,) = notes.iterdir()
    note = json.loads(path.read_text())
    for damaged in ("{", json.dumps(note | {"chat_template": "x"})):
        path.write_text(damaged)
        assert [is_noted(base) for base in twice(folder)] == [False, True]
    (folder / "chat_template.jinja").write_text("other")
    assert [base.chat.render(ODD[0]) for base in twice(folder)] == ["other", "other"]


def test_what_a_note_cannot_hold_is_left_to_transformers(tmp_path, notes):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    assert not is_noted(twice(save_tiny_model(tmp_path / "m", rope_parameters=rope))[1])
    for setting in ("split_special_tokens", "clean_up_tokenization_spaces"):
        folder = save_tiny_model(tmp_path / setting)
        edit(folder / "tokenizer_config.json", **{setting: True})
        assert not is_noted(twice(folder)[1])


def test_a_template_added_in_its_own_folder_is_seen(tiny_folder, tmp_path, notes):
    folder = shutil.copytree(tiny_folder, tmp_path / "m")
    twice(folder)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "default.jinja").write_text("other")
    assert [base.chat.render(ODD[0]) for base in twice(folder)] == ["other", "other"]


def test_a_token_cache_keeps_its_name_where_the_tokenizer_was_saved_truncating(
    tiny_folder, tmp_path, notes
):
    folder = shutil.copytree(tiny_folder, tmp_path / "m")
    cut = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    edit(folder / "tokenizer.json", truncation=cut)
    usual = load_pretrained(folder, "float32", DEVICE, tokenizer=folder)  # which takes no note
    assert {base.chat.fingerprint() for base in twice(folder)} == {usual.chat.fingerprint()}


@pytest.mark.parametrize("template", ["{{ messages[-1].content.upper() }}", None])
def test_a_loaded_model_needs_its_folder_no_more(template, tmp_path, notes):
    first, second = twice(save_tiny_model(tmp_path / "m", template=template))
    shutil.rmtree(tmp_path / "m")
    assert is_noted(second)
    assert_same_text(first, second)
    for name in ("bos_token", "special_tokens_map", "added_tokens_decoder", "split_special_tokens"):
        assert getattr(second.chat.tokenizer, name) == getattr(first.chat.tokenizer, name)


def test_a_tokenizer_that_fails_on_the_probe_still_loads(tiny_folder, tmp_path, notes):
    folder = shutil.copytree(tiny_folder, tmp_path / "m")
    words = {"type": "WordLevel", "vocab": {"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3}}
    edit(folder / "tokenizer.json", model=words | {"unk_token": "absent"})
    assert [base.chat.encode_continuations(["a"]) for base in twice(folder)] == [[[3]]] * 2


def test_a_model_that_transformers_warns_of_is_not_noted(tiny_folder, notes, monkeypatch):
    def warning(*arguments, find=pretrained.find_tokenizer):
        logging.getLogger("transformers.tokenizers").warning("Its pattern is wrong.")
        return find(*arguments)

    monkeypatch.setattr(pretrained, "find_tokenizer", warning)
    assert not is_noted(twice(tiny_folder)[1])


def test_a_cache_folder_that_cannot_be_made_stops_nothing(tiny_folder, notes):
    notes.write_text("a file")
    assert_same_text(*twice(tiny_folder))
