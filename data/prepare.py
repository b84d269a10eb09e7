"""The corpus that a run trains on: self-written or the user's, cached on disk as tokens."""

import itertools
import logging
from collections.abc import Iterable
from dataclasses import replace

from tqdm.auto import tqdm

from drafthead.data.corpus import Corpus
from drafthead.data.distill.answers import AnswerWriter
from drafthead.data.distill.generator import TextGenerator
from drafthead.data.distill.journal import Journal
from drafthead.data.distill.questions import QuestionWriter
from drafthead.data.examples import ExampleBuilder
from drafthead.data.readers.conversations import Conversation
from drafthead.data.settings import DataSettings
from drafthead.data.stats import AT_BUDGET, DataStats, format_counts
from drafthead.data.token_cache import cache_paths, cached_date, find_cache
from drafthead.errors import InputError
from drafthead.files import make_folder
from drafthead.memory import explain_oom, gc_paused
from drafthead.models.chat.messages import message
from drafthead.models.chat.reasoning import parse_answer
from drafthead.models.chat.template import DATE_KEY
from drafthead.models.chat.tokenizer import Chat
from drafthead.models.distributed import ALONE, Processes
from drafthead.models.loading.pretrained import Pretrained

log = logging.getLogger(__name__)

SAMPLED_TEMPERATURE = 0.9
PROMPTS_PER_STEP = 24  # the host renders and tokenizes so many in about a large batch's step
PROGRESS_DELAY = 3  # seconds of reading before a progress bar appears


def prepare_corpus(
    base: Pretrained,
    settings: DataSettings,
    processes: Processes = ALONE,
    resumed: str | None = None,
) -> Corpus:
    """The same in every process. Only the main one reads and writes the cache.

    `resumed` is the fingerprint of the corpus that a resumed run has been training on.
    """
    if date := processes.on_main(lambda: corpus_date(base, settings)):
        base = base.with_template_kwargs({DATE_KEY: date})
    paths = processes.on_main(lambda: cache_paths(base, settings))
    if (cached := processes.on_main(lambda: find_cache(paths, resumed))) is not None:
        return cached
    make_folder(paths.current.parent)  # fail before the work, not after it
    journal = Journal(*paths.journals)
    stats = DataStats()
    if settings.is_generated:
        generator = TextGenerator(base, settings.seed, settings.batch_size, journal, processes)
        corpus = generated_corpus(generator, settings, stats)
    else:
        corpus = recorded_corpus(base.chat, base.model.context_length, settings, stats)
    if corpus:
        processes.on_main(lambda: corpus.save(paths.current))
    journal.remove()
    require_answers(corpus, settings, stats)
    _report(stats)
    return corpus


def corpus_date(base: Pretrained, settings: DataSettings) -> str | None:
    """The date in the corpus's prompts, if the template writes one. It outlasts midnight."""
    template = base.chat.template
    if template.date is None or template.kwargs.get(DATE_KEY):
        return template.date
    return cached_date(base.chat, cache_paths(base, settings).current.with_suffix(".date"))


def _report(stats: DataStats) -> None:
    del stats.truncated[AT_BUDGET]  # which was asked for
    for what, counts in (("skipped", stats.skipped), ("truncated", stats.truncated)):
        if counts:
            log.warning("Answers %s: %s.", what, format_counts(counts))
    if stats.lost_reasoning:
        log.warning(
            "The reasoning of %s answers is not learned: the chat template, or its thinking mode, "
            "has no place for it.",
            f"{stats.lost_reasoning:,}",
        )
    if (share := stats.finished_share) is not None:
        log.log(
            logging.INFO if share > 0.5 else logging.WARNING,
            "Of the %s answers that reason, %s finish their reasoning%s.",
            f"{stats.began_reasoning:,}",
            f"{share:.0%}",
            "" if share > 0.5 else "; raise data.reasoning_tokens",
        )


def require_answers(corpus: Corpus, settings: DataSettings, stats: DataStats) -> None:
    if corpus:
        return
    if stats.skipped:
        cause = f"every answer was skipped ({format_counts(stats.skipped)})"
    elif settings.is_generated:
        cause = "it has no user message to answer"
    else:
        cause = (
            "it has no answers, so set data.regenerate=true, or name their column with "
            "data.columns=[prompt,answer]"
        )
    raise InputError(f"{settings.path or 'The self-written text'} has nothing to learn: {cause}.")


def recorded_corpus(
    chat: Chat, context_length: int, settings: DataSettings, stats: DataStats
) -> Corpus:
    """The user's own answers, which need no weights."""
    builder = _builder(chat, context_length, settings, stats)
    return Corpus.of(builder.build(_read(settings, stats)))


@explain_oom("writing")
def generated_corpus(
    generator: TextGenerator, settings: DataSettings, stats: DataStats, limit: int | None = None
) -> Corpus:
    """The base model's answers to its own prompts, or to `limit` of the user's conversations."""
    builder = _builder(generator.chat, generator.base.model.context_length, settings, stats)
    budgets = settings.answer_tokens, settings.reasoning_tokens
    writer = AnswerWriter(generator, builder, *budgets, settings.thinking_modes)
    if settings.path is None:
        return _self_written_corpus(writer, settings)
    found = enumerate(_read(settings, stats))  # all of them, so that they are counted
    return Corpus.of(writer.regenerate(each for n, each in found if limit is None or n < limit))


@gc_paused()  # or the collector would walk every list of tokens again and again
def _self_written_corpus(writer: AnswerWriter, settings: DataSettings) -> Corpus:
    rng = writer.generator.random
    question_writer = QuestionWriter(
        writer.generator, settings.prompt_tokens, settings.document_tokens
    )
    questions = question_writer.first_turns(settings.conversations, settings.mix)
    questions = [questions[index] for index in rng.permutation(len(questions))]
    chats = [writer.chat(number) for number in range(len(questions))]

    def encode(start: int, end: int) -> list[list[int]]:
        return writer.encode([chats[i].render(questions[i]) for i in range(start, end)])

    # On greedy text alone, a head would never meet a root other than the likeliest token.
    cut = int(len(questions) * settings.sampled)
    edges = itertools.pairwise([*range(cut, len(questions), PROMPTS_PER_STEP), len(questions)])
    later = writer.generator.meanwhile(itertools.starmap(encode, edges))
    sampled = list(filter(None, writer.answer(encode(0, cut), SAMPLED_TEMPERATURE)))
    greedy = writer.answer([prompt for part in later for prompt in part])

    continued = [
        (chat, [*question, parse_answer(chat, *example).message])
        for chat, question, example in zip(chats[cut:], questions[cut:], greedy, strict=True)
        if example and rng.random() < settings.follow_ups
    ]
    follow_ups = question_writer.follow_ups([history for _, history in continued])
    second_turns = [
        chat.render([*history, message("user", text)])
        for (chat, history), text in zip(continued, follow_ups, strict=True)
        if text
    ]
    greedy += writer.answer(writer.encode(second_turns))
    examples = list(filter(None, greedy))
    return replace(Corpus.of(examples + sampled), sampled=len(sampled) if examples else 0)


def _read(settings: DataSettings, stats: DataStats) -> Iterable[Conversation]:
    """The user's conversations, with a running count if they take long."""
    quiet = not log.isEnabledFor(logging.WARNING)  # as it is in all processes but the main one
    found = settings.read(stats.records)
    return tqdm(found, "Reading", unit=" conversations", delay=PROGRESS_DELAY, disable=quiet)


def _builder(
    chat: Chat, context_length: int, settings: DataSettings, stats: DataStats
) -> ExampleBuilder:
    plain, with_reasoning = (min(length, context_length) for length in settings.max_lengths)
    return ExampleBuilder(chat, plain, with_reasoning, stats, settings.skip_broken)
