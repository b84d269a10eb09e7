"""Containers and encodings: the same conversations, however the file was saved."""

import gzip
import json

import pytest

from drafthead.data.readers.conversations import read_conversations
from drafthead.data.readers.text import CHUNK
from drafthead.errors import InputError

PAIRS = [["Un café à 3 €, “noir” ?", 'Say "oui";\nthen sit.'], ["007", "NA"]]
RECORDS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CSV = 'prompt,answer\n"Un café à 3 €, “noir” ?","Say ""oui"";\nthen sit."\n007,NA\n'
TSV = 'prompt\tanswer\nUn café à 3 €, “noir” ?\t"Say ""oui"";\nthen sit."\n007\tNA\n'
FILES = {
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "no_suffix": JSONL,
    "array.JSON": json.dumps(RECORDS, ensure_ascii=False),
    "indented.jsonl": json.dumps(RECORDS, indent=2),
    "concatenated.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=2),
    "commas.json": JSONL.strip().replace("\n", ",\n"),
    "leading_commas.json": '{"data": [\n' + JSONL.replace("\n", "\n,", 1) + "]}",
    "table.csv": CSV,
    "table.tsv": TSV,
    "excel.txt": TSV,
}


@pytest.fixture
def read(tmp_path):
    def read(name, data, **options):
        path = tmp_path / name
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return [[m["content"] for m in c.messages] for c in read_conversations(path, **options)]

    return read


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encoding_line_ends_and_gzip_change_nothing(read, name, encoding):
    for line_end in ("\n", "\r\n", "\r"):
        data = FILES[name].replace("\n", line_end).encode(encoding)
        assert read(name, data) == read(name + ".GZ", gzip.compress(data)) == PAIRS


def test_a_text_file_has_one_prompt_per_line(read):
    assert read("a.txt", "One, two. \n\nthree\u2028four\n") == [["One, two."], ["three\u2028four"]]


def test_parquet_rows_are_read_and_a_cut_file_is_refused(read):
    import pyarrow
    import pyarrow.parquet

    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), sink)
    data = sink.getvalue().to_pybytes()
    assert read("a.parquet", data) == PAIRS
    with pytest.raises(InputError, match=r"a\.parquet is not a whole Parquet file"):
        read("a.parquet", data[:-20])


def test_an_array_is_read_wherever_the_buffer_ends(read):
    tail = ', "x": [null, -1.5e3, false]}, {"prompt": "\\ud83d\\ude00"}]'
    for size in range(CHUNK - 80, CHUNK):
        assert read("a.json", f'[{{"prompt": "{"a" * size}"{tail}') == [["a" * size], ["😀"]]


def test_a_list_inside_a_record_is_not_taken_for_a_wrapper(read):
    line = '{"q": "Q", "passages": [{"text": "x"}]}\n'
    assert read("a.jsonl", line, columns=["q"]) == [["Q"]]
    with pytest.raises(InputError, match="columns="):
        read("a.jsonl", line * 2)


DAMAGED = {
    "comma.json": ('[\n{"prompt": "a"},\n{"prompt": "b"\n"answer": "c"}]', "line 4: .*not valid"),
    "cut.json": ('[\n{"prompt": "a"},', "line 2: the file is cut off"),
    "deep.jsonl": ('{"x": ' + "[" * 100 + "]" * 100 + "}", "line 1: .*limit of 100 levels"),
    "deeper.json": ("[" * 100_000, "line 1: .*limit of 100 levels"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "cannot be read"),
    "cut16.csv": (CSV.encode("utf-16")[:-1], "line 4: the UTF-16 text is cut off"),
    "book.xlsx": (b"PK\x03\x04....", "save it as CSV"),
    "picture.csv": (b"\x89PNG\r\n\x1a\n\0\0\0", "line 3: .*not text"),
    "pointer.json": ("version https://git-lfs.example/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_gets_one_line_with_its_name_and_the_cause(read, name):
    data, cause = DAMAGED[name]
    with pytest.raises(InputError, match=rf"^{name}.*{cause}.*\.$"):
        read(name, data)
