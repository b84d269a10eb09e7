"""A tokenizer that works from a note of transformers' own, without importing transformers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from drafthead.models.chat.tokenizer import PLAIN

# A tokenizer whose class has its own version of one of these is left to transformers.
METHODS = ("__call__", "_encode_plus", "decode", "_decode", "apply_chat_template")
PROBE = " It 's 12,345 . Isn't it ?\n\n\tnaïve  東京 🙂 "


class _NoCalls(ImmutableSandboxedEnvironment):
    """A template comes from a stranger. Only one that calls nothing runs here."""

    def is_safe_callable(self, obj: Any) -> bool:
        return False


class NotedTokenizer:
    """Encodes, decodes and renders plain messages. All else goes to one of transformers'.

    That one is made from the note too, since the model's folder may be gone by then.
    """

    def __init__(self, note: Mapping[str, Any]) -> None:
        self._names = dict(note["special_tokens"])
        self.chat_template: str | None = note["chat_template"]
        self.backend_tokenizer = Tokenizer.from_str(note["tokenizer"])

    @cached_property
    def _real(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        backend = Tokenizer.from_str(self.backend_tokenizer.to_str())
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=self.chat_template, **self._names
        )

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
        if isinstance(texts, str) and not options:
            return SimpleNamespace(input_ids=self.backend_tokenizer.encode(texts).ids)
        if isinstance(texts, str) or options != PLAIN:
            return self._real(texts, **options)
        encoded = self.backend_tokenizer.encode_batch(texts, add_special_tokens=False)
        return SimpleNamespace(input_ids=[each.ids for each in encoded])

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False, **options: Any) -> str:
        if options:
            return self._real.decode(ids, skip_special_tokens=skip_special_tokens, **options)
        return self.backend_tokenizer.decode(ids, skip_special_tokens)

    def apply_chat_template(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Any:
        plain = all(m.keys() == {"role", "content"} and type(m["content"]) is str for m in messages)
        plain = plain and bool(messages and self.chat_template) and "_real" not in vars(self)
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


def note_of(tokenizer: Any) -> dict[str, Any] | None:
    """What a `NotedTokenizer` is made from, unless that could give other results."""
    from transformers import PreTrainedTokenizerFast as Usual

    if (
        any(getattr(type(tokenizer), n, None) is not getattr(Usual, n) for n in METHODS)
        or not isinstance(tokenizer.chat_template, str | None)
        or tokenizer.clean_up_tokenization_spaces
        or tokenizer.split_special_tokens
        # The first call clears these two, and so a probe would change the `Chat`'s fingerprint.
        or tokenizer.backend_tokenizer.truncation
        or tokenizer.backend_tokenizer.padding
    ):
        return None
    with suppress(Exception):  # which is all that `tokenizers` raises
        note = {
            "tokenizer": tokenizer.backend_tokenizer.to_str(),
            "special_tokens": tokenizer.special_tokens_map,
            "chat_template": tokenizer.chat_template,
        }
        if _probed(NotedTokenizer(note)) == _probed(tokenizer):
            return note
    return None


def _probed(tokenizer: Any) -> list[Any]:
    """What it makes of a text with every special token, alone and in a conversation."""
    texts = []
    for roles in (["user"], ["system", "user"], ["user", "assistant", "user"]):
        messages = [{"role": role, "content": PROBE} for role in roles]
        with suppress(Exception):  # there may be no template, or one that refuses a role
            texts.append(
                tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            )
    added = tokenizer.added_tokens_decoder  # only now, for it brings in transformers' renderer
    texts.append(PROBE.join(["", *(str(added[index]) for index in sorted(added)), ""]))
    ids = [*tokenizer(texts, **PLAIN).input_ids, tokenizer(PROBE).input_ids]
    decoded = [tokenizer.decode(x, skip_special_tokens=s) for x in ids for s in (False, True)]
    own = len(tokenizer), tokenizer.special_tokens_map, tokenizer.backend_tokenizer.to_str()
    return [texts, ids, decoded, own]
