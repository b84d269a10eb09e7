"""`drafthead inspect`."""

import logging
import sys
from typing import TYPE_CHECKING

from drafthead.commands.common.config import Config, Figures, check_keys, model_options, settings_of
from drafthead.commands.common.launch import run
from drafthead.errors import require_count

if TYPE_CHECKING:
    from drafthead.data.corpus import Corpus
    from drafthead.data.examples import Tally
    from drafthead.data.settings import DataSettings
    from drafthead.models.chat.tokenizer import Chat

log = logging.getLogger(__name__)

KEYS = ("device", "seed", "output_dir", "model", "data", "examples")
SAMPLE = 32  # conversations of a file that the model answers, unless data.limit says how many


def main() -> None:
    run("inspect", job)


def job(config: Config) -> Figures:
    from rich.console import Console

    from drafthead.data.examples import Tally
    from drafthead.data.prepare import require_answers
    from drafthead.data.preview import count_lines, example_lines
    from drafthead.data.readers.conversations import FOUND
    from drafthead.data.settings import DataSettings

    check_keys(config, KEYS)
    require_count("examples", config["examples"], least=0)
    data, tally = settings_of(DataSettings, config, "data"), Tally()
    data.check_source()
    most = SAMPLE if data.regenerate and data.limit is None else None
    corpus, chat = _corpus(config, data, tally, most)
    sample = most if most and tally.records[FOUND] > most else None
    lines = []
    for index in range(min(config["examples"], len(corpus))):
        lines += [*example_lines(corpus, index, chat), ("", "")]
    lines += count_lines(corpus, tally, sample)
    console, encoding = Console(highlight=False), sys.stdout.encoding or "utf-8"
    for style, text in lines:
        console.out(text.encode(encoding, "backslashreplace").decode(encoding), style=style)
    if sample is None:
        require_answers(corpus, data, tally)
    return {"examples": len(corpus), "learned_tokens": int(corpus.answer_lengths.sum())}


def _corpus(
    config: Config, data: "DataSettings", tally: "Tally", most: int | None
) -> tuple["Corpus", "Chat"]:
    """Made afresh, since a cache does not know what was left out of it."""
    from drafthead.data.distill.generator import TextGenerator
    from drafthead.data.prepare import kept_corpus, written_corpus
    from drafthead.models.loading.pretrained import load_chat, load_pretrained

    model = config["model"]
    name = model["name"] and str(model["name"])
    if not data.is_generated:
        chat, context_length = load_chat(name, model["tokenizer"], model["images"])
        chat = chat.with_options(chat_template_kwargs=model.get("chat_template_kwargs"))
        return kept_corpus(chat, context_length, data, tally), chat
    if data.path is None:
        count, advice = data.conversations, "data.conversations=N asks for fewer"
    else:
        count, advice = data.limit or SAMPLE, "data.regenerate=false shows their own answers"
    log.info("The model answers up to %s conversations, as in training; %s.", f"{count:,}", advice)
    base = load_pretrained(name, model["dtype"], config["device"], **model_options(config))
    return written_corpus(
        TextGenerator(base, data.seed, data.batch_size), data, tally, most
    ), base.chat
