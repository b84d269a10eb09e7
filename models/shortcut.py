"""Starting without transformers, whose import takes as long as all the rest of a start-up.

What it made of a checkpoint's config and tokenizer is noted in the user's cache folder, under a
hash of their files and the libraries' versions. A later process works from the note, and loads
transformers only for what the note cannot do.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from drafthead.errors import InputError
from drafthead.files import read_json_object, write_json
from drafthead.models.rope import UNSCALED

FORMAT_VERSION = 1
DESCRIBING = ("*.json", "*.jinja", "*.txt", "*.model")
# A tokenizer whose class has its own version of one of these is left to transformers.
METHODS = ("__call__", "_encode_plus", "decode", "_decode", "apply_chat_template")
PROBE = " It 's 12,345 . Isn't it ?\n\n\tnaïve  東京 🙂 "


class Noted(NamedTuple):
    config: Any
    tokenizer: "NotedTokenizer"
    generation_fields: list[str]


class _NoCalls(ImmutableSandboxedEnvironment):
    """A template comes from a stranger. Only one that calls nothing runs here."""

    def is_safe_callable(self, obj: Any) -> bool:
        return False


class NotedTokenizer:
    """Encodes, decodes and renders plain messages. All else goes to transformers' tokenizer."""

    def __init__(self, note: Mapping[str, Any], load: Callable[[], Any]) -> None:
        self._load, self._names = load, dict(note["special_tokens"])
        self.chat_template: str | None = note["chat_template"]
        self._backend = Tokenizer.from_str(note["tokenizer"])
        self._backend.no_padding()
        self._backend.no_truncation()

    @cached_property
    def _real(self) -> Any:
        return self._load()

    @cached_property
    def _template(self) -> Template:
        sandbox = _NoCalls(trim_blocks=True, lstrip_blocks=True)
        sandbox.filters = {name: sandbox.filters[name] for name in ("trim", "length")}
        defined = dict.fromkeys(("raise_exception", "strftime_now"), True)
        return sandbox.from_string(self.chat_template or "", defined)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._real, name)

    def __len__(self) -> int:
        return len(self._real)

    def __call__(self, texts: Any, **options: Any) -> Any:
        if options != {
            "add_special_tokens": False,
            "return_attention_mask": False,
            "verbose": False,
        }:
            return self._real(texts, **options)
        encoded = self._backend.encode_batch(texts, add_special_tokens=False)
        return SimpleNamespace(input_ids=[each.ids for each in encoded])

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False, **options: Any) -> str:
        if options:
            return self._real.decode(ids, skip_special_tokens=skip_special_tokens, **options)
        return self._backend.decode(ids, skip_special_tokens)

    def apply_chat_template(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Any:
        plain = all(m.keys() == {"role", "content"} and type(m["content"]) is str for m in messages)
        plain = plain and bool(messages and self.chat_template)
        if plain and options.keys() == {"add_generation_prompt", "tokenize"}:
            with suppress(Exception):  # a template is a program, and can raise anything
                return self._template.render(
                    self._names,
                    messages=[dict(message) for message in messages],
                    add_generation_prompt=options["add_generation_prompt"],
                    tools=None,
                    documents=None,
                )
        return self._real.apply_chat_template(messages, **options)


def note_path(folder: Path) -> Path | None:
    """None where transformers has been imported, so that a note would save nothing."""
    if "transformers" in sys.modules:
        return None
    versions = [FORMAT_VERSION, *map(version, ("transformers", "tokenizers", "jinja2"))]
    digest = hashlib.sha256(json.dumps(versions).encode())
    try:
        for path in sorted(path for pattern in DESCRIBING for path in folder.glob(pattern)):
            digest.update(os.fsencode(path.name) + hashlib.sha256(path.read_bytes()).digest())
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except (OSError, RuntimeError):
        return None
    home = Path(os.environ.get("DRAFTHEAD_CACHE") or caches / "drafthead")
    return home / f"{digest.hexdigest()[:24]}.json"


def read_note(path: Path, load_tokenizer: Callable[[], Any]) -> Noted | None:
    """None if it is absent or damaged."""
    with suppress(Exception):  # which is all that `tokenizers` raises
        note = read_json_object(path)
        if note.pop("checksum") == _checksum(note):
            tokenizer = NotedTokenizer(note, load_tokenizer)
            return Noted(SimpleNamespace(**note["config"]), tokenizer, note["generation_fields"])
    return None


def write_note(path: Path, config: Any, tokenizer: Any, generation_fields: Sequence[str]) -> None:
    """Unless the note would give other results than transformers, or cannot be written."""
    from transformers import PreTrainedTokenizerFast as Usual

    if (
        config.rope_parameters.get("rope_type", "default") not in UNSCALED
        or any(getattr(type(tokenizer), n, None) is not getattr(Usual, n) for n in METHODS)
        or not isinstance(tokenizer.chat_template, str | None)
    ):
        return
    note = {
        "format_version": FORMAT_VERSION,
        "config": config.to_dict(),
        "generation_fields": list(generation_fields),
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "special_tokens": tokenizer.special_tokens_map,
        "chat_template": tokenizer.chat_template,
    }
    with suppress(InputError, TypeError, ValueError):
        note = json.loads(json.dumps(note))
        if _probed(NotedTokenizer(note, lambda: tokenizer)) == _probed(tokenizer):
            write_json(path, note | {"checksum": _checksum(note)})


def _checksum(note: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(note).encode()).hexdigest()


def _probed(tokenizer: Any) -> list[Any]:
    """What it makes of a text with every special token, alone and in a conversation."""
    found: list[Any] = [PROBE.join(["", *tokenizer.all_special_tokens, ""])]
    for roles in (["user"], ["system", "user"], ["user", "assistant", "user"]):
        messages = [{"role": role, "content": PROBE} for role in roles]
        with suppress(Exception):  # there may be no template, or one that refuses a role
            found.append(
                tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            )
    ids = tokenizer(found, add_special_tokens=False, return_attention_mask=False, verbose=False)
    decoded = [
        tokenizer.decode(ids.input_ids[0], skip_special_tokens=skip) for skip in (False, True)
    ]
    return [found, ids.input_ids, decoded]
