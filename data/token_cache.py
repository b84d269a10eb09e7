"""Token caches, each named by a hash of everything that decides the tokens."""

import hashlib
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from drafthead.data.corpus import Corpus
from drafthead.data.distill.questions import OPENERS, end_of_question
from drafthead.data.readers.conversations import source_fingerprint, source_suffixes
from drafthead.data.settings import DataSettings
from drafthead.errors import InputError
from drafthead.files import make_folder, read_json_object, write_json
from drafthead.models.chat.reasoning import reasoning_format
from drafthead.models.chat.template import DATE_KEY
from drafthead.models.chat.tokenizer import Chat
from drafthead.models.loading.pretrained import Pretrained

log = logging.getLogger(__name__)

RULES_VERSION = 2  # raise it when the same inputs come to give other tokens
JOURNAL_SUFFIX = ".unfinished"
# The settings in the keys of version 1. Later ones belong in `_later_inputs`.
SETTINGS_V1 = ("split", "subset", "columns", "skip_broken", "limit", "regenerate", "answer_tokens")
SELF_WRITTEN = ("conversations", "mix", "sampled", "follow_ups", "prompt_tokens", "document_tokens")


class CachePaths(NamedTuple):
    current: Path
    older: list[Path]  # the same data's under the rules of version 1, the newer key first

    @property
    def journals(self) -> list[Path]:
        """A text there is keyed by its exact prompt, so older rules cannot have spoilt it."""
        return [path.with_suffix(JOURNAL_SUFFIX) for path in (self.current, self.older[0])]


def cache_paths(base: Pretrained, settings: DataSettings) -> CachePaths:
    first = _first_key(base, settings)
    second = hash_key(first, _other_inputs(base, settings))
    later = _later_inputs(base.chat, settings)
    keys = hash_key(second, later) if later else second, second, first
    current, *older = (Path(settings.cache_dir).expanduser() / f"{k}.safetensors" for k in keys)
    return CachePaths(current, older)


def read_cache(path: Path, what: str) -> Corpus | None:
    """None where it has to be made: it is absent, damaged or of a newer version."""
    if path.exists():
        try:
            corpus = Corpus.load(path)
            log.info("Using the %s cached in %s.", what, path)
            return corpus
        except InputError as error:
            log.warning("%s It is made again.", error)
    return None


def find_cache(paths: CachePaths, fingerprint: str | None) -> Corpus | None:
    """The current cache, or an older one if a resumed run's `fingerprint` says that it used it."""
    for path in paths.older if fingerprint else ():
        with suppress(InputError):
            if path.exists() and (corpus := Corpus.load(path)).fingerprint() == fingerprint:
                log.info("Using the run's own tokens, cached in %s.", path)
                return corpus
    return read_cache(paths.current, "tokens")


def cached_date(chat: Chat, path: Path) -> str | None:
    """The date for a template that writes one: the user's, or else that of `path`'s first use."""
    date = chat.template.date
    if date is None or chat.template.kwargs.get(DATE_KEY):
        return date
    with suppress(InputError):  # absent or damaged
        stored = chat.with_options(None, {DATE_KEY: read_json_object(path).get(DATE_KEY)})
        return stored.template.date
    with suppress(InputError):  # a read-only folder may still hold what a resumed run needs
        make_folder(path.parent)
        write_json(path, {DATE_KEY: date})
    return date


def hash_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def _first_key(base: Pretrained, settings: DataSettings) -> str:
    names = SETTINGS_V1 + (SELF_WRITTEN if settings.path is None else ())
    described = {name: getattr(settings, name) for name in (*names, "seed")}
    described |= {"max_length": settings.max_lengths[0], "path": OPENERS}
    if settings.path is not None:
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
    return hash_key(described, made_by, base.chat.fingerprint())


def _other_inputs(base: Pretrained, settings: DataSettings) -> list[object]:
    """What changes the tokens too, and is in no weight, vocabulary, template or file content."""
    tokenizer = base.chat.tokenizer
    inputs = [tokenizer.special_tokens_map, getattr(tokenizer, "split_special_tokens", False)]
    if settings.path is not None:
        inputs.append(source_suffixes(str(settings.path), settings.split, settings.subset))
    if settings.is_generated and base.folder and (base.folder / "config.json").exists():
        config = read_json_object(base.folder / "config.json")  # such as RoPE's settings
        inputs.append(config | {"transformers_version": None})
    return inputs


def _later_inputs(chat: Chat, settings: DataSettings) -> list[object]:
    """Empty for the self-written data that version 1 got right, so that its caches stay in use."""
    options = [chat.template.kwargs, settings.thinking_modes]
    # Version 1 dropped an answer's special tokens on its way into a follow-up.
    is_plain = not (
        any(options) or settings.follow_ups or chat.template.date or reasoning_format(chat)
    )
    if settings.path is None and is_plain and end_of_question(chat) in (None, *chat.stop_ids):
        return []
    lengths = settings.reasoning_tokens, settings.max_lengths
    return [RULES_VERSION, options, lengths, settings.encoding]
