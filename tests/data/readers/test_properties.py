"""The reader over generated files, whole and damaged."""

import json
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, configuration, given, settings
from hypothesis import strategies as st

from drafthead import InputError
from tests.data.readers.file_variants import ENCODINGS, FORMATS, LINE_ENDS, Variant, read_back

configuration.set_hypothesis_home_dir(Path(tempfile.gettempdir()) / "hypothesis")
SETTINGS = settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

TRAPS = (
    *",;|\t\n\"'\\[]{} é☕😀\u2028\x85",
    "007",
    "NA",
    '{"a": 1}',
    "\n| Input | Output | Target |\n",
    "```",
)
# A table cannot hold a zero byte, and has one kind of line end.
letters = st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")
texts = st.lists(st.sampled_from(TRAPS) | letters, min_size=1, max_size=6).map("".join)
texts = texts.filter(lambda text: text.strip() not in ("", "```"))


def pair(prompt, answer):
    return {"prompt": prompt, "answer": answer}, [["user", prompt], ["assistant", answer]]


def dialogue(lines):
    roles = [("human", "user"), ("gpt", "assistant")] * len(lines)
    turns = [{"from": name, "value": text} for (name, _), text in zip(roles, lines, strict=False)]
    return {"conversations": turns}, [
        [role, text] for (_, role), text in zip(roles, lines, strict=False)
    ]


SHAPES = (
    st.builds(pair, texts, texts),
    st.lists(texts, min_size=1, max_size=3).map(dialogue),
    st.lists(texts, min_size=1, max_size=2).map(lambda t: ({"turns": t}, [["user", x] for x in t])),
    texts.map(lambda text: ({"text": text}, [["user", text]])),
)
# Records, and the conversations that they hold
contents = st.one_of(st.lists(shape, min_size=1, max_size=4) for shape in SHAPES).map(
    lambda both: [list(side) for side in zip(*both, strict=True)]
)


def variants(formats=FORMATS, compressed=(False, True), encodings=ENCODINGS):
    choices = (formats, encodings, LINE_ENDS, compressed, (False, True))
    return st.builds(Variant, *map(st.sampled_from, choices))


@st.composite
def damaged(draw, data):
    """Cut off, or with a few bytes lost, added or changed."""
    at = draw(st.integers(0, 1000)) * len(data) // 1001
    lost = draw(st.sampled_from([0, 1, 1, 5, len(data)]))
    added = draw(st.binary(max_size=2) | st.sampled_from([b'"', b"\n", b",", b"]", b"\xff"]))
    return data[:at] + added + data[at + lost :]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("generated")


def read_or_refusal(path, data, **options):
    """None for a refusal, which must be one line that names the file."""
    try:
        return read_back(path, data, **options)
    except InputError as error:
        message = str(error)
    assert path.name in message
    assert re.fullmatch(r".*\.", message)
    if not (path.name.endswith((".gz", ".parquet")) or data.startswith(b"\x1f\x8b")):
        assert re.search(r", (line|record) \d+|holds no conversations", message)
    return None


@SETTINGS
@given(contents, variants())
def test_a_file_gives_back_its_conversations_however_it_was_saved(folder, content, variant):
    records, expected = content
    assert read_back(folder / variant.name, variant.encode(records)) == expected


@SETTINGS
@given(contents, variants(compressed=[False]), st.booleans(), st.data())
def test_any_damage_gives_conversations_or_a_refusal(folder, content, variant, skip, draws):
    data = draws.draw(damaged(variant.encode(content[0])))
    for found in read_or_refusal(folder / variant.name, data, skip_broken=skip) or []:
        assert all(text.encode().decode() == text for _, text in found)


@SETTINGS
@given(contents, variants(compressed=[True]), st.data())
def test_a_damaged_gzip_file_is_never_read_as_other_content(folder, content, variant, draws):
    records, expected = content
    data = draws.draw(damaged(variant.encode(records)))
    assert read_or_refusal(folder / variant.name, data) in (None, expected)


@SETTINGS
@given(contents, variants(FORMATS[:5], compressed=[False]), st.integers(0, 1000))
def test_a_file_cut_anywhere_gives_only_whole_records(folder, content, variant, permille):
    """Only JSON Lines can be cut between two records without a trace."""
    expected, data = content[1], variant.encode(content[0])
    found = read_or_refusal(folder / variant.name, data[: len(data) * permille // 1001])
    assert found is None or (variant.format == "jsonl" and found == expected[: len(found)])


@SETTINGS
@given(contents, st.data())
def test_a_broken_line_is_named_and_skipping_it_keeps_all_others(folder, content, draws):
    (records, expected), path = content, folder / "data.jsonl"
    lines = [json.dumps(record) for record in records * 2]
    index = draws.draw(st.integers(0, len(lines) - 1))
    lines[index] = lines[index][: draws.draw(st.integers(1, len(lines[index]) - 1))]
    data = "\n".join(lines).encode()
    with pytest.raises(InputError, match=rf"^data\.jsonl, line {index + 1}: "):
        read_back(path, data)
    others = [each for n, each in enumerate(expected * 2) if n != index]
    assert read_back(path, data, skip_broken=True) == others


KEYS = ("messages", "turns", "prompt", "input", "answer", "history", "system", "role", "content")
values = st.recursive(
    st.sampled_from([None, True, 7, float("nan"), "", "user", "tool", "[{", "['a']", "\ud83d"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from((*KEYS, "text", "category")), inner, max_size=3)
    ),
    max_leaves=8,
)


@SETTINGS
@given(values)
def test_any_json_value_gives_messages_of_text_or_a_refusal(folder, value):
    data = f'"first"\n{json.dumps(value)}'.encode()
    for found in read_or_refusal(folder / "data.jsonl", data) or []:
        assert all(isinstance(text, str) and text.encode().decode() == text for _, text in found)
