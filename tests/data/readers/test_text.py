"""Choosing an encoding, naming one, and bad bytes."""

import gzip
import json

import pytest

from drafthead.data.readers.text import SAMPLE
from drafthead.data.settings import DataSettings
from drafthead.errors import InputError
from drafthead.eval.prompts import BenchSettings, load_prompts
from tests.data.readers.file_variants import ENCODINGS, read_back
from tests.helpers import composed

TURKISH, POLISH = "Işık hızı nedir?", "Zażółć gęślą jaźń"  # noqa: RUF001


@pytest.fixture
def read(tmp_path):
    def read(data, name="a.txt", **options):
        return [messages[0][1] for messages in read_back(tmp_path / name, data, **options)]

    return read


@pytest.mark.parametrize("encoding", [*ENCODINGS, "utf-32-le", "utf-32-be"])
def test_unicode_is_read_without_a_warning(read, encoding, caplog):
    assert read(f"café\n{TURKISH}\n😀".encode(encoding)) == ["café", TURKISH, "😀"]
    assert not caplog.messages


@pytest.mark.parametrize("text", ["你好世界", "上海"])
def test_utf16_without_a_zero_byte_is_told_by_its_bom(read, text):
    assert read(text.encode("utf-16")) == [text]


@pytest.mark.parametrize(
    "text", ["café", "Größe?", "It\u2019s “free”, or 3 €.", "¿Qué año es?", "Blåbær på øya", "£5"]
)
def test_windows_1252_is_read_with_a_warning_that_names_the_option(read, text, caplog):
    assert read(f"{text}\n".encode("cp1252")) == [text]
    (warning,) = caplog.messages
    assert warning.startswith("a.txt is not Unicode")
    assert "encoding=" in warning


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(TURKISH, "cp1254"), (POLISH, "cp1250"), ("Привет", "cp1251"), ("你好", "gbk")],
)
def test_another_code_page_is_never_misread_silently_and_can_be_named(read, text, encoding, caplog):
    data = f"prompt\n{text}\n".encode(encoding)
    assert read(data, "a.csv", encoding=encoding) == [text]
    assert read(gzip.compress(data), "a.csv.gz", encoding=encoding) == [text]
    assert not caplog.messages
    try:
        read(data, "a.csv")
        told = caplog.text
    except InputError as error:
        told = str(error)
    assert "encoding=" in told


@pytest.mark.parametrize("bad", [b"\xff", b"\xe9", "é".encode()[:1], b"\x81"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_bad_byte_breaks_only_its_record(read, name, bad):
    texts = ["plain", "BAD", "café"]
    records = [{"prompt": text} for text in texts]
    text = {
        "a.jsonl": "\n".join(json.dumps(record, ensure_ascii=False) for record in records),
        "a.json": json.dumps(records, ensure_ascii=False),
        "a.csv": "\n".join(["prompt", *texts]),
    }[name]
    data = text.encode().replace(b"BAD", b"caf" + bad)
    assert read(data, name, skip_broken=True) == ["plain", "café"]
    with pytest.raises(InputError, match=r"not valid Unicode.*encoding="):
        read(data, name)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
def test_a_lone_surrogate_breaks_only_its_record(read, encoding):
    data = "a\n\ud83d\nb\n".encode(encoding, "surrogatepass")
    assert read(data, skip_broken=True) == ["a", "b"]


def test_a_character_across_the_end_of_the_sample_is_read(read, caplog):
    text = "a" * (SAMPLE - 1) + "é"
    assert read(text.encode()) == [text]
    assert not caplog.messages


def test_concatenated_files_may_each_have_a_bom(read):
    assert read("a\n".encode("utf-8-sig") * 2) == ["a", "a"]


@pytest.mark.parametrize("encoding", ["turkish", "base64", 1254, ""])
def test_an_unknown_encoding_is_refused(read, encoding):
    with pytest.raises(InputError, match="encoding must name a text encoding"):
        read(b"a", encoding=encoding)


def test_training_and_evaluation_have_a_key_for_it(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(TURKISH.encode("cp1254"))
    data = composed("train", f"data.path={path}", "data.encoding=cp1254")["data"]
    bench = composed("eval", f"bench.path={path}", "bench.encoding=cp1254")["bench"]
    found = [*DataSettings(**data).read(), *load_prompts(BenchSettings(**bench))]
    assert [each.messages[0]["content"] for each in found] == [TURKISH] * 2
