"""Text to token ids. Data, training and evaluation all come through here, so they cannot drift."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from drafthead.errors import InputError, first_line

Messages = Sequence[Mapping[str, str]]
SEPARATOR = "\n\n"  # between the messages for a model that has no chat template


class Chat:
    """A transformers tokenizer with the model's stop tokens."""

    def __init__(self, tokenizer: Any, stop_ids: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = tuple(stop_ids)
        self.has_template = bool(tokenizer.chat_template)

    def render(self, messages: Messages, open_answer: bool = True) -> str:
        """The conversation as the model reads it; with `open_answer`, ready for its reply."""
        if not self.has_template:
            return SEPARATOR.join(message["content"] for message in messages)
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=open_answer, tokenize=False
            )
        except TemplateError as error:
            raise InputError(
                f"The model's chat template refuses a conversation: {first_line(error)}."
            ) from error

    def encode_starts(self, texts: Sequence[str]) -> list[list[int]]:
        """Rendered texts. A template writes its own BOS, so the tokenizer must not add another."""
        return self._encode(texts, special=not self.has_template)

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode(texts, special=False)

    def encode_prompts(self, conversations: Sequence[Messages]) -> list[list[int]]:
        return self.encode_starts([self.render(messages) for messages in conversations])

    def _encode(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        if not texts:
            return []
        # JSON can hold half of a surrogate pair, which the tokenizer cannot take.
        whole = [text.encode(errors="replace").decode() for text in texts]
        return self.tokenizer(
            whole, add_special_tokens=special, return_attention_mask=False, verbose=False
        ).input_ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(token_ids), skip_special_tokens=True)

    def fingerprint(self) -> str:
        """Changes whenever the same text could give other ids."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        described = json.dumps([rules, self.tokenizer.chat_template, self.stop_ids])
        return hashlib.sha256(described.encode()).hexdigest()[:16]
