"""The public reader: the sample files, skipping and counting, folders, and fingerprints."""

import csv
import gzip
import itertools
import json
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet
import pytest

from drafthead.data.readers.conversations import (
    Conversation,
    read_conversations,
    source_fingerprint,
)
from drafthead.errors import InputError
from tests.data.readers.file_variants import ENCODINGS, FORMATS, LINE_ENDS, Variant, read_back

ROOT = Path(__file__).resolve().parents[3]
SHARED = Path(__file__).resolve().parents[4] / "shared"
SAMPLES = SHARED / "data" / "conversations"
needs_shared = pytest.mark.skipif(not SAMPLES.is_dir(), reason="no shared/ beside the checkout")

MIXED = '{"prompt": "a"}\n{"messages": []}\n{"prompt": \n{"messages": 5}\n{"prompt": "b"}\n'


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def prompts(source, **options):
    return [c.messages[0]["content"] for c in read_conversations(source, **options)]


def sample_cases(key):
    lines = (SAMPLES / "expected.ndjson").read_text().splitlines() if SAMPLES.is_dir() else []
    cases = [case for case in map(json.loads, lines) if key in case]
    return [pytest.param(SAMPLES / case["file"], case[key], id=case["file"]) for case in cases]


@needs_shared
@pytest.mark.parametrize(("path", "expected"), sample_cases("conversations"))
def test_a_good_sample_gives_its_expected_conversations(path, expected):
    found = [[[m["role"], m["content"]] for m in c.messages] for c in read_conversations(path)]
    assert found == expected


def records_of(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    text = (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes())
    if path.suffix == ".csv":  # which has a title above its header
        lines = text.decode("utf-8-sig").replace("\r\n", "\n").splitlines(keepends=True)
        return [row for row in csv.DictReader(lines[2:], delimiter=";") if any(row.values())]
    with suppress(ValueError):
        whole = json.loads(text)
        return whole if isinstance(whole, list) else [whole]
    lines = text.decode(json.detect_encoding(text)).split("\n")
    return [json.loads(line) for line in lines if line.strip()]


@needs_shared
@pytest.mark.parametrize(("path", "expected"), sample_cases("conversations"))
def test_a_good_sample_gives_the_same_when_saved_in_every_other_way(path, expected, tmp_path):
    records, flags = records_of(path), (False, True)
    for choices in itertools.product(FORMATS, ENCODINGS[:3], LINE_ENDS[:2], flags, flags):
        variant = Variant(*choices)
        # A column of mixed types has no Parquet form.
        if not (variant.format == "parquet" and path.name == "openai_tools.jsonl"):
            assert read_back(tmp_path / variant.name, variant.encode(records)) == expected, variant


@needs_shared
@pytest.mark.parametrize(("path", "words"), sample_cases("error_names"))
def test_a_bad_sample_names_its_error(path, words):
    with pytest.raises(InputError) as error:
        prompts(path)
    assert all(word in str(error.value) for word in words)


@needs_shared
@pytest.mark.parametrize(("path", "words"), sample_cases("error_names"))
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bad_sample_names_its_error_when_saved_again(path, words, encoding, tmp_path):
    data = path.read_text("utf-8-sig").replace("\n", "\r\n").encode(encoding)
    with pytest.raises(InputError) as error:
        read_back(tmp_path / f"{path.name}.gz", gzip.compress(data))
    assert all(word in str(error.value) for word in words)


@needs_shared
def test_spec_bench_gives_480_conversations_with_categories():
    found = list(read_conversations(SHARED / "data" / "spec_bench" / "question.jsonl"))
    assert len(found) == 480
    assert all(c.category for c in found)
    assert {m["role"] for c in found for m in c.messages} == {"user"}


def test_the_built_in_prompts_cycle_through_six_kinds():
    found = list(read_conversations(ROOT / "eval" / "prompts.jsonl"))
    kinds = ["writing", "knowledge", "summary", "translation", "code", "math"]
    assert [c.category for c in found] == kinds * 10
    assert max(Counter(c.messages[0]["content"] for c in found).values()) == 1


def test_a_conversation_has_its_category_and_place(tmp_path):
    path = write(tmp_path / "chats.jsonl", '\n\n{"category": "math", "turns": ["1+1?"]}')
    expected = Conversation([{"role": "user", "content": "1+1?"}], "math", "chats.jsonl, line 3")
    assert list(read_conversations(path)) == [expected]


def test_a_broken_record_raises_with_its_line(tmp_path):
    with pytest.raises(InputError, match=r"^chats\.jsonl, line 3: this is not valid JSON"):
        prompts(write(tmp_path / "chats.jsonl", MIXED))


def test_skipped_records_are_counted_in_one_warning(tmp_path, caplog):
    assert prompts(write(tmp_path / "chats.jsonl", MIXED), skip_broken=True) == ["a", "b"]
    (warning,) = caplog.messages
    assert "1 empty conversation and 2 broken records (the first is chats.jsonl, line 3" in warning


def test_a_caller_who_stops_early_still_gets_the_warning(tmp_path, caplog):
    reader = read_conversations(write(tmp_path / "a.jsonl", '{}\n"a"\n"b"\n'))
    next(reader)
    assert not caplog.messages
    reader.close()
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("name", "text"), [("a.jsonl", ""), ("a.json", "[]"), ("a.csv", "prompt\n"), ("a.jsonl", "x")]
)
def test_a_source_without_conversations_is_an_error_even_when_skipping(tmp_path, name, text):
    with pytest.raises(InputError, match="holds no conversations"):
        prompts(write(tmp_path / name, text), skip_broken=True)


@pytest.mark.parametrize(
    "source",
    ["chats", "a/chats.JSONL.gz", "./a/b", "/a/b", "~/a", "~nobody-here/a", "here/b", "a/b/c", ""],
)
def test_a_missing_path_fails_at_the_call_and_is_no_hub_name(tmp_path, monkeypatch, source):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    for function in (read_conversations, source_fingerprint):
        with pytest.raises(InputError, match="There is no file or folder"):
            function(source)


def test_more_than_two_columns_are_refused(tmp_path):
    with pytest.raises(InputError, match="columns takes"):
        read_conversations(write(tmp_path / "a.csv", "a,b,c"), columns=["a", "b", "c"])


def test_a_folder_is_read_in_order_without_its_notes_and_hidden_files(tmp_path):
    write(tmp_path / "set" / "b" / "more.CSV", "prompt\nsecond\n")
    write(tmp_path / "set" / "a.jsonl", '{"prompt": "first"}')
    for name in ("README.txt", "notes.md", ".cache/x.json", "._a.jsonl", "dataset_info.json"):
        write(tmp_path / "set" / name, "not data")
    places = [c.place for c in read_conversations(tmp_path / "set")]
    assert places == ["set/a.jsonl, line 1", "set/b/more.CSV, line 2"]


def test_split_and_subset_choose_among_the_files_of_a_folder(tmp_path):
    for name in ("en/train-0", "en/test-0", "en/latest", "fr/test-0"):
        write(tmp_path / f"{name}.txt", name)
    assert prompts(tmp_path, split="test", subset="en") == ["en/test-0"]
    with pytest.raises(InputError, match="split=dev"):
        prompts(tmp_path, split="dev")


def test_a_fingerprint_follows_the_content_and_not_the_name(tmp_path):
    one, two = write(tmp_path / "one.txt", "a"), write(tmp_path / "two.txt", "a")
    folder = source_fingerprint(tmp_path)
    assert source_fingerprint(one) == source_fingerprint(two)
    write(two, "b")
    assert source_fingerprint(one) != source_fingerprint(two)
    assert source_fingerprint(tmp_path) != folder


def test_importing_the_reader_loads_no_heavy_library():
    code = "import sys, drafthead.data.readers.conversations; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert {"torch", "transformers", "hydra", "datasets", "pyarrow"}.isdisjoint(loaded)
