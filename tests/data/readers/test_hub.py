"""Hub data sets, with a local folder in the Hub's place and the real `datasets` library."""

from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest

from drafthead.data.readers.conversations import read_conversations, source_fingerprint
from drafthead.errors import InputError

NAME = "someone/chats"
TWO_SUBSETS = """---
configs:
- {config_name: en, data_files: en.jsonl}
- {config_name: fr, data_files: fr.jsonl}
---
"""


@pytest.fixture
def publish(tmp_path, monkeypatch):
    folder, load = tmp_path / "repository", datasets.load_dataset
    folder.mkdir()

    def load_locally(name, subset, **options):
        return load(str(folder), subset, cache_dir=str(tmp_path / "cache"), **options)

    def publish(*stems):
        for stem in stems:
            (folder / f"{stem}.jsonl").write_text(f'{{"prompt": ["{stem}"], "category": "c"}}\n')
        return folder

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    return publish


def prompts(**options):
    return [c.messages[0]["content"] for c in read_conversations(NAME, **options)]


def fail(*args, **options):
    raise ConnectionError("No route. Try later.\nA long story follows.")


def test_the_split_is_train_unless_another_is_named(publish):
    publish("train", "test")
    assert (prompts(), prompts(split="test")) == (["train"], ["test"])


def test_the_only_split_is_the_default(publish):
    publish("test")
    (conversation,) = read_conversations(NAME)
    assert (conversation.category, conversation.place) == ("c", f"{NAME}, split test, row 1")


def test_several_splits_without_train_are_listed(publish):
    publish("validation", "test")
    with pytest.raises(InputError, match="validation, test with split="):
        read_conversations(NAME)


def test_a_missing_or_unknown_subset_lists_the_subsets(publish):
    (publish("en", "fr") / "README.md").write_text(TWO_SUBSETS)
    assert prompts(subset="fr") == ["fr"]
    for subset in (None, "de"):
        with pytest.raises(InputError, match="'en', 'fr'; choose one with subset="):
            read_conversations(NAME, subset=subset)


def test_an_unreachable_data_set_gets_one_sentence(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", fail)
    with pytest.raises(InputError, match=rf"^{NAME} .* on the Hub \(No route; Try later\)\.$"):
        read_conversations(NAME)


def test_a_stream_that_breaks_names_its_row(monkeypatch):
    def rows():
        yield {"text": "a"}
        fail()

    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **options: {"train": rows()})
    with pytest.raises(InputError, match="row 2: the Hub's stream failed"):
        prompts()


def test_a_fingerprint_covers_the_part_and_the_revision_if_known(monkeypatch):
    info = SimpleNamespace(sha="1")
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *args, **options: info)
    keys = [source_fingerprint(NAME, **part) for part in ({}, {}, {"split": "a"}, {"subset": "a"})]
    info.sha = "2"
    keys.append(source_fingerprint(NAME))
    monkeypatch.setattr(huggingface_hub, "dataset_info", fail)
    keys.append(source_fingerprint(NAME))
    assert keys[0] == keys[1]
    assert len(set(keys)) == 5
