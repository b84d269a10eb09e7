import pytest
from tokenizers.decoders import ByteFallback

from drafthead.models.chat.detokenizer import Detokenizer


def from_bytes(ids):
    return bytes(ids).decode(errors="replace")


def pieces(detokenizer, ids):
    return [(detokenizer.push([token]), detokenizer.take())[1] for token in ids]


def test_a_character_is_held_back_until_it_is_whole():
    ids = [*"né 😀".encode(), 0xF0]
    assert pieces(Detokenizer(from_bytes), ids) == ["n", "", "é", " ", "", "", "", "😀", ""]


@pytest.mark.parametrize("group", [1, 2, 9])
@pytest.mark.parametrize(
    ("data", "text"), [(b"a\n\xf0", "a\n�"), (b"a\xc3\xa9\xe2", "aé�"), (b"\xc3\xa9\xe2a", "é�a")]
)
def test_under_byte_fallback_a_cut_character_spoils_no_other(data, text, group):
    def decode(ids):
        return ByteFallback().decode(["a" if i == ord("a") else f"<0x{i:02X}>" for i in ids])

    detokenizer = Detokenizer(decode)
    for start in range(0, len(data), group):
        detokenizer.push(data[start : start + group])
    assert detokenizer.final_text == text


def test_a_word_keeps_its_space_after_a_token_without_text():
    def sentencepiece(ids):
        return "".join(["", " to", " be", " "][i] for i in ids).removeprefix(" ")

    ids = [1, 0, 0, 2, 3, 1]
    assert "".join(pieces(Detokenizer(sentencepiece), ids)) == sentencepiece(ids) == "to be  to"


def test_what_may_begin_a_stop_string_is_held_back_until_it_cannot():
    detokenizer = Detokenizer(from_bytes, ["abc"])
    assert pieces(detokenizer, b"xabaab") == ["x", "", "", "ab", "a", ""]
    assert detokenizer.push(b"cd")
    assert detokenizer.text == "xaba"


@pytest.mark.parametrize("stop", [["bc", "abcd"], ["abcd", "bc"]])
def test_the_text_ends_before_the_earliest_stop_string(stop):
    detokenizer = Detokenizer(from_bytes, stop)
    assert detokenizer.push(b"xabcd")
    assert detokenizer.text == "x"


def test_a_long_answer_is_decoded_a_few_tokens_at_a_time():
    lengths = []
    detokenizer = Detokenizer(lambda ids: lengths.append(len(ids)) or from_bytes(ids), ["zz"])
    assert "".join(pieces(detokenizer, ("né😀" * 500).encode())) == "né😀" * 500
    assert max(lengths) <= 6
