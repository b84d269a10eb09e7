"""The stated limits, and memory that does not grow with the file."""

import gzip
import os
import time
import tracemalloc
from threading import Thread

import pytest

from drafthead import InputError
from drafthead.data.readers.conversations import read_conversations
from drafthead.data.readers.limits import MAX_NESTING, MAX_RECORD
from tests.data.readers.file_variants import Variant, parquet, read_back

TOO_LONG = "limit of 32,000,000 characters"


def nested(levels):
    value = "x"
    for _ in range(levels - 1):
        value = [value]
    return {"prompt": "a", "extra": value}


@pytest.mark.parametrize(
    ("start", "filler", "cause"),
    [
        ('{"prompt": "', "a", f"line 1: .*{TOO_LONG}"),
        ('[{"prompt": "', "a", f"line 1: .*{TOO_LONG}"),
        ('{"data": [\n', '"' + "a" * 997 + '",\n', f"{TOO_LONG}; if it wraps an array"),
        ("prompt\n", "a", f"line 2: .*{TOO_LONG}"),
        ("prompt,answer\n", '"' + "a" * 996 + '\n",', f"line 2: .*{TOO_LONG}"),
    ],
    ids=["line", "array", "wrapper", "cell", "row of many cells"],
)
def test_a_record_over_the_size_limit_is_refused(tmp_path, start, filler, cause):
    text = start + filler * (MAX_RECORD // len(filler) * 101 // 100)
    with pytest.raises(InputError, match=cause):
        read_back(tmp_path / "data", text.encode(), skip_broken=True)


def test_a_parquet_row_over_the_size_limit_is_refused(tmp_path):
    data = parquet({"prompt": ["fine", "a" * (MAX_RECORD + 1)]}, compression="zstd")
    with pytest.raises(InputError, match=f"row 2: .*{TOO_LONG}"):
        read_back(tmp_path / "data", data)


def test_parquet_rows_that_must_be_too_long_are_not_decompressed(tmp_path, monkeypatch):
    monkeypatch.setattr("drafthead.data.readers.parquet.MAX_RECORD", 1000)
    with pytest.raises(InputError, match=f"row 1 or soon after: .*{TOO_LONG}"):
        read_back(tmp_path / "data", parquet({"prompt": ["a" * 5000]}))


@pytest.mark.parametrize("kind", ["jsonl", "array", "parquet", ","])
def test_a_record_of_a_million_tokens_is_read(tmp_path, kind):
    text = "word " * 1_000_000
    variant = Variant(kind, compressed=True)
    assert read_back(tmp_path / variant.name, variant.encode([{"prompt": text}])) == [
        [["user", text]]
    ]


@pytest.mark.parametrize("kind", ["jsonl", "array"])
def test_nesting_is_read_up_to_its_limit(tmp_path, kind):
    path, variant = tmp_path / "data", Variant(kind)
    assert read_back(path, variant.encode([nested(MAX_NESTING)])) == [[["user", "a"]]]
    with pytest.raises(InputError, match=r"line 1.*limit of 100 levels"):
        read_back(path, variant.encode([nested(MAX_NESTING + 1)]))


@pytest.mark.parametrize("filler", [b"\n", b"{}\n"])
def test_a_gzip_bomb_is_refused_before_its_lines_are_read(tmp_path, filler):
    data, started = gzip.compress(filler * 10_000_000) * 100, time.thread_time()
    with pytest.raises(InputError, match=r"a\.jsonl\.gz expands .* limit of 500 times"):
        read_back(tmp_path / "a.jsonl.gz", data)
    assert time.thread_time() - started < 3


@pytest.mark.parametrize("kind", ["jsonl", "array", ","])
def test_ten_times_the_data_takes_about_the_same_memory(tmp_path, kind):
    peaks = []
    for count in (200, 2000):
        (tmp_path / "data").write_bytes(Variant(kind).encode([{"prompt": "word " * 1500}] * count))
        tracemalloc.start()
        assert sum(1 for _ in read_conversations(tmp_path / "data")) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < min(2 * peaks[0], 8e6)  # of 15 MB


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_gzip_is_read_from_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    Thread(target=pipe.write_bytes, args=[gzip.compress(b'{"prompt": "a"}')], daemon=True).start()
    assert [each.messages[0]["content"] for each in read_conversations(pipe)] == ["a"]
