"""Token caches, each named by a hash of everything that decides the tokens."""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from drafthead.data.corpus import Corpus
from drafthead.data.distill.questions import OPENERS
from drafthead.data.readers.conversations import source_fingerprint, source_suffixes
from drafthead.data.settings import DataSettings
from drafthead.errors import InputError
from drafthead.files import read_json_object
from drafthead.models.loading.pretrained import Pretrained

log = logging.getLogger(__name__)

SELF_WRITTEN = ("conversations", "mix", "sampled", "follow_ups", "prompt_tokens", "document_tokens")
UNFINISHED = ".unfinished"  # the suffix of a cache's journal


def cache_path(base: Pretrained, settings: DataSettings) -> Path:
    """Where this corpus is cached, or will be. One under its first name is moved there."""
    folder = Path(settings.cache_dir).expanduser()
    first = _first_key(base, settings)
    earlier, path = (
        folder / f"{key}.safetensors" for key in (first, _hash(first, _more(base, settings)))
    )
    for suffix in (path.suffix, UNFINISHED):
        if earlier.with_suffix(suffix).exists() and not path.with_suffix(suffix).exists():
            with suppress(OSError):
                earlier.with_suffix(suffix).rename(path.with_suffix(suffix))
                log.warning(
                    "An earlier release made %s; delete it to have it made by today's rules.",
                    path.with_suffix(suffix),
                )
    return earlier if earlier.exists() and not path.exists() else path  # a read-only folder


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


def _first_key(base: Pretrained, settings: DataSettings) -> str:
    """The whole name in the first releases, whose runs need their caches to resume."""
    described = asdict(settings)
    del described["cache_dir"], described["batch_size"]
    if settings.encoding is None:
        del described["encoding"]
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
    return _hash(described, made_by, base.chat.fingerprint())


def _more(base: Pretrained, settings: DataSettings) -> list[object]:
    """What changes the tokens too, and is in no weight, vocabulary, template or file content."""
    tokenizer = base.chat.tokenizer
    more = [tokenizer.special_tokens_map, getattr(tokenizer, "split_special_tokens", False)]
    if settings.path is not None:
        more.append(source_suffixes(str(settings.path), settings.split, settings.subset))
    if settings.is_generated and base.folder and (base.folder / "config.json").exists():
        config = read_json_object(base.folder / "config.json")  # such as rope's settings
        more.append(config | {"transformers_version": None})
    return more


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
