"""A corpus as text for a terminal: its examples with their loss mask, and its counts."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby

from drafthead.data.corpus import Corpus
from drafthead.data.readers.conversations import BROKEN, EMPTY, FOUND
from drafthead.data.stats import DataStats, format_counts
from drafthead.models.chat.tokenizer import Chat

Line = tuple[str, str]  # a style of rich's, and the text
# Controls, invisible marks such as those that reverse text, and other line breaks
INVISIBLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}


def example_lines(corpus: Corpus, index: int, chat: Chat) -> Iterator[Line]:
    """Every line of text starts with its label, so no text can pass for the other kind."""
    prompt, answer = corpus.example(index)
    ends = "" if answer[-1] in chat.stop_ids else ", no stop token"
    sizes = f"{len(prompt):,} masked and {len(answer):,} learned tokens{ends}"
    yield "bold", f"Example {index + 1:,} of {len(corpus):,}: {sizes}"
    # Decoded after the prompt's last token, or a tokenizer may drop the space between the two.
    learned = _decode([prompt[-1], *answer], chat).removeprefix(_decode(prompt[-1:], chat))
    parts = (("dim", "masked ", _decode(prompt, chat)), ("green", "LEARNED", learned))
    for style, label, text in parts:
        for line in re.findall(r"[^\n]*\n|[^\n]+", text):
            yield style, f"  {label} | {escape(line)}"


def count_lines(corpus: Corpus, stats: DataStats, sample: int | None = None) -> Iterator[Line]:
    """With `sample`, the corpus was made of only that many of the conversations."""
    records, tokens = stats.records, corpus.lengths.sum()
    learned = corpus.answer_lengths.sum()
    read = [
        ("records", records.total(), ""),
        ("  empty", records[EMPTY], ""),
        ("  broken", records[BROKEN], ""),
        ("  conversations", records[FOUND], ""),
    ]
    if sample:
        read.append(("  answered", sample, "only these count below; data.limit=N answers N"))
    made = [
        ("examples", len(corpus), "one for each answer"),
        ("  truncated", stats.truncated.total(), format_counts(stats.truncated)),
        ("answers skipped", stats.skipped.total(), format_counts(stats.skipped)),
        ("tokens", tokens, f"the longest example has {corpus.lengths.max(initial=0):,}"),
        ("learned tokens", learned, f"{learned / max(tokens, 1):.0%}"),
    ]
    if stats.lost_reasoning:
        made.append(("reasoning lost", stats.lost_reasoning, "the template has no place for it"))
    if (share := stats.finished_share) is not None:
        made.append(("reasoning", stats.began_reasoning, "answers that begin it"))
        made.append(("  finished", stats.finished_reasoning, f"{share:.0%}"))
    for name, count, note in read + made if records else made:
        yield "", f"{name:<16}{count:>12,}  {note}".rstrip()


def escape(text: str) -> str:
    """Escape the characters that a terminal would obey or hide."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in INVISIBLE else c for c in text)


def _decode(token_ids: Sequence[int], chat: Chat) -> str:
    """With the special tokens. An id past the vocabulary is a row of an image."""
    size, pieces = len(chat.tokenizer), []
    for known, run in groupby(token_ids, lambda token: token < size):
        ids = list(run)
        pieces.append(
            chat.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            if known
            else f"<{len(ids)} ids past the vocabulary>"
        )
    return "".join(pieces)
