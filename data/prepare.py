"""The corpus that a run trains on: self-written or the user's, cached on disk as tokens."""

import hashlib
import itertools
import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from drafthead.data.answers import answer_all, as_message, kept_answers, regenerated_answers
from drafthead.data.conversations import Conversation, read_conversations, source_fingerprint
from drafthead.data.corpus import Corpus
from drafthead.data.journal import Journal
from drafthead.data.questions import OPENERS, Asker, check_mix
from drafthead.data.writer import Writer
from drafthead.errors import InputError, require_count, require_flag, require_number
from drafthead.files import make_folder
from drafthead.models.pretrained import Pretrained
from drafthead.models.processes import ALONE, Processes

log = logging.getLogger(__name__)

SAMPLED_TEMPERATURE = 0.9
SELF_WRITTEN = ("conversations", "mix", "sampled", "follow_ups", "prompt_tokens", "document_tokens")


@dataclass(frozen=True)
class DataSettings:
    """See configs/data/default.yaml."""

    path: str | None
    split: str | None
    subset: str | None
    columns: Sequence[str] | None
    skip_broken: bool
    limit: int | None
    regenerate: bool
    conversations: int
    mix: Mapping[str, float]
    follow_ups: float
    sampled: float
    prompt_tokens: int
    document_tokens: int
    answer_tokens: int
    max_length: int
    batch_size: int | None
    seed: int
    cache_dir: str

    def __post_init__(self) -> None:
        for name in ("conversations", "prompt_tokens", "document_tokens"):
            require_count(f"data.{name}", getattr(self, name))
        for name in ("limit", "batch_size"):
            if getattr(self, name) is not None:
                require_count(f"data.{name}", getattr(self, name))
        require_count("data.answer_tokens", self.answer_tokens, least=2)
        require_count("data.max_length", self.max_length, least=3)
        require_count("data.seed", self.seed, least=0)
        require_flag("data.regenerate", self.regenerate)
        require_flag("data.skip_broken", self.skip_broken)
        require_number("data.follow_ups", self.follow_ups, most=1, zero=True)
        require_number("data.sampled", self.sampled, most=0.9, zero=True)
        if not self.cache_dir:
            raise InputError("data.cache_dir must name a folder.")
        check_mix(self.mix)

    def read(self) -> Iterator[Conversation]:
        """The user's conversations. A source that is not there fails at this call."""
        conversations = read_conversations(
            str(self.path),
            split=self.split,
            subset=self.subset,
            columns=self.columns,
            skip_broken=self.skip_broken,
        )
        return itertools.islice(conversations, self.limit)


def prepare_corpus(
    base: Pretrained, settings: DataSettings, processes: Processes = ALONE
) -> Corpus:
    """The same in every process. Only the main one reads and writes the cache."""
    folder = Path(settings.cache_dir).expanduser()
    path = folder / f"{processes.on_main(lambda: _cache_key(base, settings))}.safetensors"
    if (cached := processes.on_main(lambda: _cached(path))) is not None:
        return cached
    make_folder(folder)  # before the work, which it would be a pity to lose
    journal = Journal(path.with_suffix(".unfinished"))
    skipped: Counter[str] = Counter()
    writer = Writer(base, settings.seed, settings.batch_size, journal, processes)
    corpus = _make(writer, settings, skipped)
    if corpus:
        processes.on_main(lambda: corpus.save(path))
    journal.remove()
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in skipped.items())
    if not corpus:
        cause = "it has no answers, so set data.regenerate=true"
        cause = f"every answer was skipped ({reasons})" if skipped else cause
        raise InputError(
            f"{settings.path or 'The self-written text'} has nothing to learn: {cause}."
        )
    if skipped:
        log.warning("Answers skipped: %s.", reasons)
    return corpus


def _cached(path: Path) -> Corpus | None:
    if path.exists():
        try:
            corpus = Corpus.load(path)
            log.info("Using the tokens cached in %s.", path)
            return corpus
        except InputError as error:
            log.warning("%s It is made again.", error)
    return None


def _cache_key(base: Pretrained, settings: DataSettings) -> str:
    """A hash of everything that decides the tokens."""
    described = asdict(settings)
    del described["cache_dir"], described["batch_size"]
    described["path"] = OPENERS
    if settings.path is not None:
        described = {key: value for key, value in described.items() if key not in SELF_WRITTEN}
        described["path"] = source_fingerprint(
            str(settings.path), split=settings.split, subset=settings.subset
        )
    model = base.model
    made_by = [
        model.spec.fingerprint,
        model.context_length,
        str(model.dtype) + (model.quant or ""),
        base.repetition_penalty,
    ]
    text = json.dumps([described, made_by, base.chat.fingerprint()], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _make(writer: Writer, settings: DataSettings, skipped: Counter[str]) -> Corpus:
    base = writer.base
    max_length = min(settings.max_length, base.model.context_length)
    limits = (settings.answer_tokens, max_length, skipped)
    if settings.path is not None:
        conversations = (conversation.messages for conversation in settings.read())
        if settings.regenerate:
            return Corpus.of(regenerated_answers(conversations, writer, *limits))
        return Corpus.of(kept_answers(conversations, base.chat, max_length, skipped))

    asker = Asker(writer, settings.prompt_tokens, settings.document_tokens)
    asked = asker.first_turns(settings.conversations, settings.mix)
    asked = [asked[index] for index in writer.random.permutation(len(asked))]
    cut = int(len(asked) * settings.sampled)
    # On greedy text alone, a head would never meet a root other than the likeliest token.
    sampled = list(filter(None, answer_all(asked[:cut], writer, *limits, SAMPLED_TEMPERATURE)))
    first = answer_all(asked[cut:], writer, *limits)
    answered = [
        [*messages, as_message(example, base.chat)]
        for messages, example in zip(asked[cut:], first, strict=True)
        if example and writer.random.random() < settings.follow_ups
    ]
    greedy = list(filter(None, first + answer_all(asker.next_turns(answered), writer, *limits)))
    return replace(Corpus.of(greedy + sampled), sampled=len(sampled) if greedy else 0)
