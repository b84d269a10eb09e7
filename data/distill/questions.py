"""The user's side of self-distillation: the base model writes what it will be asked.

A chat model that is given the opening of a user's turn writes the rest. The first words, drawn
from openers.json, steer it to a kind of task; documents that it wrote earlier make long prompts.
"""

import json
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from drafthead.data.distill.generator import TextGenerator
from drafthead.errors import InputError, require_number
from drafthead.models.chat.template import PLACEHOLDER, Messages, message

OPENERS: dict[str, Any] = json.loads(files(__package__).joinpath("openers.json").read_bytes())
STEERED = ("writing", "knowledge", "code", "math")
KINDS = ("free", *STEERED, "summary", "reading", "translation")
USES_PER_DOCUMENT = 6
DOCUMENT_TOKENS, SENTENCE_TOKENS = 320, 48


def check_mix(mix: Mapping[str, float]) -> None:
    if not isinstance(mix, Mapping):
        raise InputError(f"data.mix gives each kind a share, as in data.mix.code=0.5, not {mix!r}.")
    for kind, share in mix.items():
        if kind not in KINDS:
            raise InputError(f"data.mix has no kind {kind!r}, only {', '.join(KINDS)}.")
        require_number(f"data.mix.{kind}", share, zero=True)
    if not any(mix.values()):
        raise InputError("data.mix needs a share above 0 for at least one kind.")


class Asker:
    def __init__(self, writer: TextGenerator, prompt_tokens: int, document_tokens: int) -> None:
        self.writer, self.chat, self.random = writer, writer.chat, writer.random
        self.prompt_tokens, self.document_tokens = prompt_tokens, document_tokens

    def first_turns(self, count: int, mix: Mapping[str, float]) -> list[Messages]:
        """Up to `count` distinct conversations of one user message."""
        shares = [mix.get(kind, 0) / sum(mix.values()) for kind in KINDS]
        counts = dict(zip(KINDS, self.random.multinomial(count, shares).tolist(), strict=True))
        documents = self._documents(counts["summary"] + counts["reading"] + counts["translation"])

        def with_documents(kind: str) -> list[str]:
            frames = self._draw(OPENERS[kind], counts[kind])
            return [frame.format(text=self._passage(documents)) for frame in frames]

        openings = [""] * counts["free"] + with_documents("reading")
        openings += [text for kind in STEERED for text in self._draw(OPENERS[kind], counts[kind])]
        texts = self._finish([[]] * len(openings), openings) + with_documents("summary")
        texts += self._translations(counts["translation"], documents)
        return [[message("user", text)] for text in dict.fromkeys(texts) if text]

    def next_turns(self, conversations: Sequence[Messages]) -> list[Messages]:
        texts = self._finish(conversations, [""] * len(conversations))
        return [
            [*c, message("user", text)]
            for c, text in zip(conversations, texts, strict=True)
            if text
        ]

    def _finish(self, histories: Sequence[Messages], openings: Sequence[str]) -> list[str]:
        """The user's message that starts with each opening."""
        before = [
            self.chat.render([*h, message("user", PLACEHOLDER)]).split(PLACEHOLDER)[0]
            for h in histories
        ]
        return self._continue(before, openings, self.prompt_tokens, 1.0, "Writing prompts")

    def _continue(
        self, before: Sequence[str], openings: Sequence[str], tokens: int, heat: float, task: str
    ) -> list[str]:
        prompts = self.chat.encode_rendered([b + o for b, o in zip(before, openings, strict=True)])
        vocab = min(len(self.chat.tokenizer), self.writer.base.model.spec.vocab_size)
        prompts = [ids or [int(self.random.integers(vocab))] for ids in prompts]
        rests = self.writer.complete(prompts, [tokens] * len(prompts), heat, task)
        # Decoded with the prompt's last token, or a tokenizer may drop the space between the two.
        ends = [self.chat.decode(ids[-1:]) for ids in prompts]
        joined = [
            self.chat.decode(ids[-1:] + rest) for ids, rest in zip(prompts, rests, strict=True)
        ]
        return [
            (opening + text.removeprefix(end)).strip()
            for opening, end, text in zip(openings, ends, joined, strict=True)
        ]

    def _free_text(self, openings: Sequence[str], tokens: int, task: str) -> list[str]:
        start = (self.chat.tokenizer.bos_token or "") if self.chat.has_template else ""
        return self._continue([start] * len(openings), openings, tokens, 0.8, task)

    def _documents(self, uses: int) -> list[str]:
        openings = self._draw(OPENERS["documents"], -(-uses // USES_PER_DOCUMENT))
        tokens = min(self.document_tokens, DOCUMENT_TOKENS)
        return [_whole_sentences(t) for t in self._free_text(openings, tokens, "Writing documents")]

    def _passage(self, documents: Sequence[str]) -> str:
        """One document as a rule, and at times several, up to `document_tokens` in all."""
        most = max(self.document_tokens // DOCUMENT_TOKENS, 1)
        return "\n\n".join(self._draw(documents, min(self.random.geometric(0.5), most)))

    def _translations(self, count: int, documents: Sequence[str]) -> list[str]:
        """Half are into English, from the model's own attempt at another language."""
        foreign = [(name, text) for name, texts in OPENERS["languages"].items() for text in texts]
        drawn = self._draw(foreign, count)
        into, out_of = drawn[: count // 2], drawn[count // 2 :]
        written = self._free_text([text for _, text in into], SENTENCE_TOKENS, "Writing sentences")
        tasks = [
            (name, "English", _whole_sentences(text.split("\n")[0]))
            for (name, _), text in zip(into, written, strict=True)
        ]
        for (name, _), document in zip(out_of, self._draw(documents, len(out_of)), strict=True):
            tasks.append(("English", name, self._draw(re.split(r"(?<=[.!?])\s+", document), 1)[0]))
        frames = self._draw(OPENERS["translation"], count)
        return [
            frame.format(source=source, target=target, text=text)
            for frame, (source, target, text) in zip(frames, tasks, strict=True)
        ]

    def _draw(self, choices: Sequence[Any], count: int) -> list[Any]:
        return [choices[i] for i in self.random.integers(len(choices), size=count)] if count else []


def _whole_sentences(text: str) -> str:
    return text[: max(text.rfind(mark) for mark in ".!?") + 1] or text
