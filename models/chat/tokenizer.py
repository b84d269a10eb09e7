"""Text to token ids. Data, training and evaluation all come through here, so they cannot drift."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from drafthead.models.chat.template import SEPARATOR, Messages, Template

TAIL = 64  # characters of a text that may decide how what follows it is encoded
PLAIN = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}


class Chat:
    """A transformers tokenizer with the model's stop tokens."""

    def __init__(self, tokenizer: Any, stop_ids: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = tuple(stop_ids)
        self.has_template = bool(tokenizer.chat_template)
        self._template = Template(tokenizer)

    def render(self, messages: Messages, open_answer: bool = True) -> str:
        """The conversation as the model reads it; with `open_answer`, ready for its reply."""
        if not self.has_template:
            return SEPARATOR.join(message["content"] for message in messages)
        return self._template.render(messages, open_answer)

    def encode_rendered(self, texts: Sequence[str]) -> list[list[int]]:
        """Rendered texts. A template writes its own BOS, so the tokenizer must not add another."""
        start = [] if self.has_template else self._start
        return [
            ids if ids[: len(start)] == start else start + ids
            for ids in self.encode_continuations(texts)
        ]

    @cached_property
    def _start(self) -> list[int]:
        """What the tokenizer puts before a text. An EOS that it puts after one ends no prompt."""
        (plain,), whole = self.encode_continuations(["a"]), self.tokenizer("a").input_ids
        return whole[: whole.index(plain[0])] if plain else whole[:1]

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        if not texts:
            return []
        # JSON can hold half of a surrogate pair, which the tokenizer cannot take.
        whole = [text.encode(errors="replace").decode() for text in texts]
        return self.tokenizer(whole, **PLAIN).input_ids

    def encode_after(self, before: str, text: str) -> list[int]:
        """`text` as it goes on from `before`. Alone, SentencePiece would give it a first space."""
        for anchor in (before[-TAIL:], "\n", "0"):  # the first that does not merge with the text
            known, ids = self.encode_continuations([anchor, anchor + text])
            if ids[: len(known)] == known:
                return ids[len(known) :]
        return self.encode_continuations([text])[0]

    def encode_prompts(self, conversations: Sequence[Messages]) -> list[list[int]]:
        return self.encode_rendered([self.render(messages) for messages in conversations])

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(token_ids), skip_special_tokens=True)

    def fingerprint(self) -> str:
        """Of the vocabulary, its rules, the template and the stop tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        described = json.dumps([rules, self.tokenizer.chat_template, self.stop_ids])
        return hashlib.sha256(described.encode()).hexdigest()[:16]
