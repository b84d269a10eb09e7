"""`drafthead inspect`."""

import logging
import sys
from typing import TYPE_CHECKING

from drafthead.commands.common import Config, Figures, check_keys, model_options, run, settings_of
from drafthead.errors import require_count

if TYPE_CHECKING:
    from drafthead.data.answers import Tally
    from drafthead.data.corpus import Corpus
    from drafthead.data.settings import DataSettings
    from drafthead.models.chat import Chat

log = logging.getLogger(__name__)

KEYS = ("device", "seed", "output_dir", "model", "data", "examples")


def main() -> None:
    run("inspect", job)


def job(config: Config) -> Figures:
    from rich.console import Console

    from drafthead.data.answers import Tally
    from drafthead.data.prepare import require_answers
    from drafthead.data.settings import DataSettings
    from drafthead.data.showing import count_lines, example_lines

    check_keys(config, KEYS)
    require_count("examples", config["examples"], least=0)
    data, tally = settings_of(DataSettings, config, "data"), Tally()
    if data.path is not None:
        next(data.read())  # a missing or unreadable file fails before the model is fetched
    corpus, chat = _corpus(config, data, tally)
    lines = []
    for index in range(min(config["examples"], len(corpus))):
        lines += [*example_lines(corpus, index, chat), ("", "")]
    console, encoding = Console(highlight=False), sys.stdout.encoding or "utf-8"
    for style, text in [*lines, *count_lines(corpus, tally)]:
        console.out(text.encode(encoding, "backslashreplace").decode(encoding), style=style)
    require_answers(corpus, data, tally)
    return {"examples": len(corpus), "learned_tokens": int(corpus.answer_lengths.sum())}


def _corpus(config: Config, data: "DataSettings", tally: "Tally") -> tuple["Corpus", "Chat"]:
    """Made afresh, since a cache does not know what was left out of it."""
    from drafthead.data.prepare import kept_corpus, written_corpus
    from drafthead.data.writer import Writer
    from drafthead.models.pretrained import load_chat, load_pretrained

    model = config["model"]
    name = model["name"] and str(model["name"])
    if not data.is_written:
        chat, context_length = load_chat(name, model["tokenizer"], model["images"])
        return kept_corpus(chat, context_length, data, tally), chat
    log.info(
        "The model writes the answers, as in training; %s.",
        "data.conversations=N asks for fewer"
        if data.path is None
        else "data.limit=N reads fewer records, and data.regenerate=false shows their own answers",
    )
    base = load_pretrained(name, model["dtype"], config["device"], **model_options(config))
    return written_corpus(Writer(base, data.seed, data.batch_size), data, tally), base.chat
