"""Hub data sets, with a local folder in the Hub's place and the real `datasets` library."""

from itertools import islice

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


def fail(*args, **options):
    raise ConnectionError("No route. Try later.\nA long story follows.")


class Hub:
    def __init__(self, folder):
        self.folder, self.sha, self.online, self.opened = folder, "1", True, []
        folder.mkdir()

    def publish(self, *stems, rows=1):
        for stem in stems:
            lines = (f'{{"prompt": ["{stem} {n}"], "category": "c"}}\n' for n in range(rows))
            (self.folder / f"{stem}.jsonl").write_text("".join(lines))

    def dataset_info(self, name, timeout):
        return self if self.online else fail()

    def serving(self, function):
        def serve(name, *args, revision, **options):
            self.opened.append(revision)
            cache = str(self.folder.parent / f"datasets-{len(self.opened)}")
            call = function if self.online else fail
            return call(str(self.folder), *args, cache_dir=cache, **options)

        return serve


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "repository")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(huggingface_hub, "dataset_info", hub.dataset_info)
    monkeypatch.setattr("drafthead.data.readers.hub.SHARD_ROWS", 3)
    for name in ("load_dataset", "get_dataset_config_names"):
        monkeypatch.setattr(datasets, name, hub.serving(getattr(datasets, name)))
    return hub


def prompts(limit=None, **options):
    return [c.messages[0]["content"] for c in islice(read_conversations(NAME, **options), limit)]


def test_the_split_is_train_unless_another_is_named(hub):
    hub.publish("train", "test")
    assert (prompts(), prompts(split="test")) == (["train 0"], ["test 0"])


def test_the_only_split_is_the_default(hub):
    hub.publish("test")
    (conversation,) = read_conversations(NAME)
    assert (conversation.category, conversation.place) == ("c", f"{NAME}, split test, row 1")


def test_several_splits_without_train_are_listed(hub):
    hub.publish("validation", "test")
    with pytest.raises(InputError, match="validation, test with split="):
        read_conversations(NAME)


def test_a_missing_or_unknown_subset_lists_the_subsets(hub):
    hub.publish("en", "fr")
    (hub.folder / "README.md").write_text(TWO_SUBSETS)
    assert prompts(subset="fr") == ["fr 0"]
    for subset in (None, "de"):
        with pytest.raises(InputError, match="'en', 'fr'; choose one with subset="):
            read_conversations(NAME, subset=subset)


def test_an_unreachable_data_set_gets_one_sentence(hub):
    hub.online = False
    with pytest.raises(InputError, match=rf"^{NAME} .* on the Hub \(No route; Try later\)\.$"):
        read_conversations(NAME)


def test_a_stream_that_breaks_names_its_row_and_is_not_cached_as_complete(hub, monkeypatch):
    def rows():
        yield {"text": "a"}
        fail()

    with monkeypatch.context() as patch:
        patch.setattr(datasets, "load_dataset", lambda *args, **options: {"train": rows()})
        with pytest.raises(InputError, match="row 2: the Hub's stream failed"):
            prompts()
    hub.publish("train", rows=2)
    assert prompts() == ["train 0", "train 1"]


@pytest.mark.parametrize("rows", [2, 3, 7])
def test_what_was_read_once_is_read_offline_under_the_same_key(hub, rows):
    hub.publish("train", rows=rows)
    online = list(read_conversations(NAME)), source_fingerprint(NAME)
    hub.online = False
    assert (list(read_conversations(NAME)), source_fingerprint(NAME)) == online
    assert (len(online[0]), hub.opened) == (rows, ["1"])


def test_a_partial_read_caches_only_its_shards_and_a_later_one_goes_on_from_there(hub):
    hub.publish("train", rows=8)
    everything = [f"train {n}" for n in range(8)]
    assert prompts(limit=4) == everything[:4]
    hub.online = False
    assert prompts(limit=6) == everything[:6]
    with pytest.raises(InputError, match=f"Only 6 rows of {NAME} are cached"):
        prompts()
    hub.online = True
    assert prompts() == everything


def test_two_readers_share_the_cache_without_losing_their_place(hub):
    hub.publish("train", rows=11)
    slow = read_conversations(NAME)
    everything = prompts(limit=6) + [f"train {n}" for n in range(6, 11)]
    assert [c.messages[0]["content"] for c in slow] == everything


def test_a_new_revision_is_streamed_again(hub):
    hub.publish("train")
    assert prompts() == ["train 0"]
    hub.publish("train", rows=2)
    hub.sha = "2"
    assert (prompts(), hub.opened) == (["train 0", "train 1"], ["1", "2"])


def test_a_damaged_shard_is_named(hub, tmp_path):
    hub.publish("train")
    prompts()
    next(tmp_path.glob("assets/**/0.jsonl")).write_text('["cut')
    with pytest.raises(InputError, match=r"0\.jsonl are damaged; delete it"):
        prompts()


def test_rows_are_streamed_where_the_cache_cannot_be_made(hub, tmp_path):
    hub.publish("train")
    (tmp_path / "assets").write_text("not a folder")
    assert prompts() == ["train 0"]


def test_a_fingerprint_covers_the_part_and_the_revision(hub):
    keys = [source_fingerprint(NAME, **part) for part in ({}, {}, {"split": "a"}, {"subset": "a"})]
    hub.sha = "2"
    keys.append(source_fingerprint(NAME))
    assert keys[0] == keys[1]
    assert len(set(keys)) == 4
