"""The corpus that a run trains on: self-written or the user's, cached on disk as tokens."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tqdm.auto import tqdm

from drafthead.data.corpus import Corpus, Example
from drafthead.data.distill.generator import TextGenerator
from drafthead.data.distill.journal import Journal
from drafthead.data.distill.questions import Asker
from drafthead.data.examples import AT_BUDGET, Examples, Tally, as_message, listed
from drafthead.data.readers.conversations import Conversation
from drafthead.data.settings import DataSettings
from drafthead.data.token_cache import UNFINISHED, cache_path, read_cache
from drafthead.errors import InputError
from drafthead.files import make_folder
from drafthead.memory import naming_memory
from drafthead.models.chat.template import Messages
from drafthead.models.chat.tokenizer import Chat
from drafthead.models.distributed import ALONE, Processes
from drafthead.models.loading.pretrained import Pretrained

log = logging.getLogger(__name__)

SAMPLED_TEMPERATURE = 0.9
PATIENCE = 3  # seconds of reading without a word


def prepare_corpus(
    base: Pretrained, settings: DataSettings, processes: Processes = ALONE
) -> Corpus:
    """The same in every process. Only the main one reads and writes the cache."""
    path = processes.on_main(lambda: cache_path(base, settings))
    if (cached := processes.on_main(lambda: read_cache(path, "tokens"))) is not None:
        return cached
    make_folder(path.parent)  # before the work, which it would be a pity to lose
    journal, tally = Journal(path.with_suffix(UNFINISHED)), Tally()
    if settings.is_generated:
        writer = TextGenerator(base, settings.seed, settings.batch_size, journal, processes)
        corpus = written_corpus(writer, settings, tally)
    else:
        corpus = kept_corpus(base.chat, base.model.context_length, settings, tally)
    if corpus:
        processes.on_main(lambda: corpus.save(path))
    journal.remove()
    require_answers(corpus, settings, tally)
    del tally.truncated[AT_BUDGET]  # which was asked for
    for what, counts in (("skipped", tally.skipped), ("truncated", tally.truncated)):
        if counts:
            log.warning("Answers %s: %s.", what, listed(counts))
    return corpus


def require_answers(corpus: Corpus, settings: DataSettings, tally: Tally) -> None:
    if corpus:
        return
    if tally.skipped:
        cause = f"every answer was skipped ({listed(tally.skipped)})"
    elif settings.is_generated:
        cause = "it has no user message to answer"
    else:
        cause = (
            "it has no answers, so set data.regenerate=true, or name their column with "
            "data.columns=[prompt,answer]"
        )
    raise InputError(f"{settings.path or 'The self-written text'} has nothing to learn: {cause}.")


def _reading(settings: DataSettings, tally: Tally) -> Iterable[Conversation]:
    """The user's conversations, with a running count if they take long."""
    quiet = not log.isEnabledFor(logging.WARNING)  # as it is in all processes but the main one
    found = settings.read(tally.records)
    return tqdm(found, "Reading", unit=" conversations", delay=PATIENCE, disable=quiet)


def kept_corpus(chat: Chat, context_length: int, settings: DataSettings, tally: Tally) -> Corpus:
    """The user's own answers, which need no weights."""
    examples = _examples(chat, context_length, settings, tally)
    return Corpus.of(examples.kept(_reading(settings, tally)))


@naming_memory("writing")
def written_corpus(
    writer: TextGenerator, settings: DataSettings, tally: Tally, most: int | None = None
) -> Corpus:
    """The base model's answers to its own prompts, or to `most` of the user's conversations."""
    chat, tokens = writer.chat, settings.answer_tokens
    examples = _examples(chat, writer.base.model.context_length, settings, tally)
    if settings.path is not None:
        found = enumerate(_reading(settings, tally))  # all of them, so that they are counted
        chosen = (conversation for n, conversation in found if most is None or n < most)
        return Corpus.of(examples.regenerated(chosen, writer, tokens))

    def answers(prompts: Sequence[Messages], temperature: float = 0.0) -> list[Example | None]:
        return examples.written([*map(chat.render, prompts)], writer, tokens, temperature)

    asker = Asker(writer, settings.prompt_tokens, settings.document_tokens)
    asked = asker.first_turns(settings.conversations, settings.mix)
    asked = [asked[index] for index in writer.random.permutation(len(asked))]
    cut = int(len(asked) * settings.sampled)
    # On greedy text alone, a head would never meet a root other than the likeliest token.
    sampled = list(filter(None, answers(asked[:cut], SAMPLED_TEMPERATURE)))
    first = answers(asked[cut:])
    answered = [
        [*messages, as_message(example, chat)]
        for messages, example in zip(asked[cut:], first, strict=True)
        if example and writer.random.random() < settings.follow_ups
    ]
    greedy = list(filter(None, first + answers(asker.next_turns(answered))))
    return replace(Corpus.of(greedy + sampled), sampled=len(sampled) if greedy else 0)


def _examples(chat: Chat, context_length: int, settings: DataSettings, tally: Tally) -> Examples:
    return Examples(chat, min(settings.max_length, context_length), tally, settings.skip_broken)
