"""`drafthead inspect`."""

import logging
import sys
from typing import TYPE_CHECKING

from drafthead.commands.common.config import Config, Metrics, check_keys, model_options, settings_of
from drafthead.commands.common.launch import run
from drafthead.errors import require_count

if TYPE_CHECKING:
    from drafthead.data.corpus import Corpus
    from drafthead.data.settings import DataSettings
    from drafthead.data.stats import DataStats
    from drafthead.models.chat.tokenizer import Chat

log = logging.getLogger(__name__)

KEYS = ("device", "seed", "output_dir", "model", "data", "examples")
SAMPLE = 32  # conversations of a file that the model answers, unless data.limit says how many


def main() -> None:
    run("inspect", job)


def job(config: Config) -> Metrics:
    from rich.console import Console

    from drafthead.data.prepare import require_answers
    from drafthead.data.preview import count_lines, example_lines
    from drafthead.data.readers.conversations import FOUND
    from drafthead.data.settings import DataSettings
    from drafthead.data.stats import DataStats
    from drafthead.training.budget import with_budget

    check_keys(config, KEYS)
    require_count("examples", config["examples"], least=0)
    data, stats = settings_of(DataSettings, with_budget(config), "data"), DataStats()
    data.check_source()
    limit = SAMPLE if data.regenerate and data.limit is None else None
    corpus, chat = _corpus(config, data, stats, limit)
    sample = limit if limit and stats.records[FOUND] > limit else None
    lines = []
    for index in range(min(config["examples"], len(corpus))):
        lines += [*example_lines(corpus, index, chat), ("", "")]
    lines += count_lines(corpus, stats, sample)
    console, encoding = Console(highlight=False), sys.stdout.encoding or "utf-8"
    for style, text in lines:
        console.out(text.encode(encoding, "backslashreplace").decode(encoding), style=style)
    if sample is None:
        require_answers(corpus, data, stats)
    return {"examples": len(corpus), "learned_tokens": int(corpus.answer_lengths.sum())}


def _corpus(
    config: Config, data: "DataSettings", stats: "DataStats", limit: int | None
) -> tuple["Corpus", "Chat"]:
    """Built without the token cache, which does not record what was skipped."""
    from drafthead.data.distill.generator import TextGenerator
    from drafthead.data.prepare import generated_corpus, recorded_corpus
    from drafthead.data.settings import DataSettings
    from drafthead.models.loading.pretrained import load_chat, load_pretrained
    from drafthead.training.budget import budget_for, with_budget

    model = config["model"]
    name = model["name"] and str(model["name"])
    if not data.is_generated:
        chat, context_length = load_chat(name, model["tokenizer"], model["images"])
        chat = chat.with_options(chat_template_kwargs=model.get("chat_template_kwargs"))
        return recorded_corpus(chat, context_length, data, stats), chat
    base = load_pretrained(name, model["dtype"], config["device"], **model_options(config))
    budget = budget_for(base.model.spec, base.chat, data)
    data = settings_of(DataSettings, with_budget(config, budget), "data")
    if data.path is None:
        count, advice = data.conversations, "data.conversations=N asks for fewer"
    else:
        count, advice = data.limit or SAMPLE, "data.regenerate=false shows their own answers"
    log.info("The model answers up to %s conversations, as in training; %s.", f"{count:,}", advice)
    generator = TextGenerator(base, data.seed, data.batch_size)
    return generated_corpus(generator, data, stats, limit), base.chat
