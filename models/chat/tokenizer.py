"""Text to token ids. Data, training and evaluation all come through here, so they cannot drift."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from drafthead.models.chat.messages import Messages
from drafthead.models.chat.template import ChatTemplate

TAIL = 64  # the characters or tokens at a text's end that may merge with what follows
CHARS_PER_TOKEN = 8  # a first guess of how much text gives a number of tokens
BATCH_TEXTS = 4096  # a tokenizer holds each token's text and offsets until its call ends
PLAIN = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}


class Chat:
    """A transformers tokenizer with the model's chat template and stop tokens.

    The methods that take a `limit` stop tokenizing a long text early. They return all its ids, or
    else at least the first `limit` of them.
    """

    def __init__(self, tokenizer: Any, stop_ids: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = tuple(stop_ids)
        self.has_template = bool(tokenizer.chat_template)
        self.template = ChatTemplate(tokenizer)

    def with_options(
        self,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        """A copy that renders with these tools, and with these variables on top of its own."""
        if tools is None and chat_template_kwargs is None:
            return self
        chat = copy.copy(self)
        chat.template = self.template.with_options(tools, chat_template_kwargs)
        return chat

    def render(self, messages: Messages, add_generation_prompt: bool = True) -> str:
        return self.template.render(messages, add_generation_prompt)

    def encode_prompts(
        self, conversations: Sequence[Messages], limit: int | None = None
    ) -> list[list[int]]:
        return self.encode_rendered([self.render(messages) for messages in conversations], limit)

    def encode_rendered(self, texts: Sequence[str], limit: int | None = None) -> list[list[int]]:
        """Rendered texts. A template writes its own BOS, so the tokenizer must not add another."""
        bos = [] if self.has_template else self._bos_ids
        return [
            ids if ids[: len(bos)] == bos else bos + ids
            for ids in self.encode_continuations(texts, limit)
        ]

    @cached_property
    def _bos_ids(self) -> list[int]:
        """What the tokenizer puts before a text. An EOS that it puts after one ends no prompt."""
        (plain,), whole = self.encode_continuations(["a"]), self.tokenizer("a").input_ids
        return whole[: whole.index(plain[0])] if plain else whole[:1]

    def encode_continuations(
        self, texts: Sequence[str], limit: int | None = None
    ) -> list[list[int]]:
        """Texts as they are, with no BOS."""
        if not texts:
            return []
        chars = None if limit is None else CHARS_PER_TOKEN * (limit + TAIL)
        encoded = self._tokenize([text[:chars] for text in texts])
        for index, text in enumerate(texts):
            taken = chars
            while taken and limit is not None and taken < len(text):
                if len(encoded[index]) >= limit + TAIL:
                    del encoded[index][limit:]
                    break
                taken *= 2
                (encoded[index],) = self._tokenize([text[:taken]])
        return encoded

    def _tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        # JSON can hold half of a surrogate pair, which the tokenizer cannot take.
        valid = [text.encode(errors="replace").decode() for text in texts]
        parts = (valid[at : at + BATCH_TEXTS] for at in range(0, len(valid), BATCH_TEXTS))
        return [ids for part in parts for ids in self.tokenizer(part, **PLAIN).input_ids]

    def encode_after(self, before: str, text: str, limit: int | None = None) -> list[int]:
        """`text` as it continues `before`. Alone, SentencePiece would give it a leading space."""
        for anchor in (before[-TAIL:], "\n", "0"):  # the first that does not merge with the text
            (known,) = self.encode_continuations([anchor])
            (ids,) = self.encode_continuations([anchor + text], limit and limit + len(known))
            if ids[: len(known)] == known:
                return ids[len(known) :]
        return self.encode_continuations([text], limit)[0]

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(
            list(token_ids), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def fingerprint(self) -> str:
        """A hash of the vocabulary, its rules, the template's source and the stop tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        described = json.dumps([rules, self.tokenizer.chat_template, self.stop_ids])
        return hashlib.sha256(described.encode()).hexdigest()[:16]
