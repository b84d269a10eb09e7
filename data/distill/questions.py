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
from drafthead.models.chat.messages import Messages, message
from drafthead.models.chat.template import PLACEHOLDER
from drafthead.models.chat.tokenizer import Chat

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


def end_of_question(chat: Chat) -> int | None:
    """The special token that ends a user's turn. It is no stop token for gpt-oss or Mistral."""
    ids = chat.encode_after(PLACEHOLDER, chat.template.around_question()[1].lstrip())
    return ids[0] if ids and ids[0] in chat.tokenizer.added_tokens_decoder else None


class QuestionWriter:
    def __init__(self, generator: TextGenerator, prompt_tokens: int, document_tokens: int) -> None:
        self.generator, self.chat, self.random = generator, generator.chat, generator.random
        self.prompt_tokens, self.document_tokens = prompt_tokens, document_tokens

    def first_turns(self, count: int, mix: Mapping[str, float]) -> list[Messages]:
        """Up to `count` distinct conversations of one user message."""
        shares = [mix.get(kind, 0) / sum(mix.values()) for kind in KINDS]
        counts = dict(zip(KINDS, self.random.multinomial(count, shares).tolist(), strict=True))
        documents = self._documents(counts["summary"] + counts["reading"] + counts["translation"])

        def with_documents(kind: str) -> list[str]:
            patterns = self._sample(OPENERS[kind], counts[kind])
            return [pattern.format(text=self._passage(documents)) for pattern in patterns]

        openings = [""] * counts["free"] + with_documents("reading")
        openings += [text for kind in STEERED for text in self._sample(OPENERS[kind], counts[kind])]
        before = [self._before_question([])] * len(openings) if openings else []
        texts = self._complete_questions(before, openings) + with_documents("summary")
        texts += self._translations(counts["translation"], documents)
        return [[message("user", text)] for text in dict.fromkeys(texts) if text]

    def follow_ups(self, conversations: Sequence[Messages]) -> list[str]:
        """The user's next message in each, which may be empty."""
        before = [*map(self._before_question, conversations)]
        return self._complete_questions(before, [""] * len(before))

    def _before_question(self, history: Messages) -> str:
        return self.chat.render([*history, message("user", PLACEHOLDER)]).split(PLACEHOLDER)[0]

    def _complete_questions(self, before: Sequence[str], openings: Sequence[str]) -> list[str]:
        """The user's message that starts with each opening."""
        return self._complete(before, openings, self.prompt_tokens, 1.0, "Writing prompts")

    def _complete(
        self,
        before: Sequence[str],
        openings: Sequence[str],
        tokens: int,
        temperature: float,
        task: str,
    ) -> list[str]:
        texts = [b + o for b, o in zip(before, openings, strict=True)]
        distinct = list(dict.fromkeys(texts))  # few, since most are a bare opening
        encoded = dict(zip(distinct, self.chat.encode_rendered(distinct), strict=True))
        vocab = min(len(self.chat.tokenizer), self.generator.base.model.spec.vocab_size)
        prompts = [encoded[text] or [int(self.random.integers(vocab))] for text in texts]
        rests = self.generator.complete(prompts, [tokens] * len(prompts), temperature, task)
        end = end_of_question(self.chat)
        rests = [rest[: rest.index(end)] if end in rest else rest for rest in rests]
        # Decoded with the prompt's last token, or a tokenizer may drop the space between the two.
        pieces = {last: self.chat.decode([last]) for last in {ids[-1] for ids in prompts}}
        return [
            (opening + self.chat.decode(ids[-1:] + rest).removeprefix(pieces[ids[-1]])).strip()
            for opening, ids, rest in zip(openings, prompts, rests, strict=True)
        ]

    def _free_text(self, openings: Sequence[str], tokens: int, task: str) -> list[str]:
        start = (self.chat.tokenizer.bos_token or "") if self.chat.has_template else ""
        return self._complete([start] * len(openings), openings, tokens, 0.8, task)

    def _documents(self, uses: int) -> list[str]:
        openings = self._sample(OPENERS["documents"], -(-uses // USES_PER_DOCUMENT))
        tokens = min(self.document_tokens, DOCUMENT_TOKENS)
        return [_whole_sentences(t) for t in self._free_text(openings, tokens, "Writing documents")]

    def _passage(self, documents: Sequence[str]) -> str:
        """Usually one document, and sometimes several, up to `document_tokens` in all."""
        most = max(self.document_tokens // DOCUMENT_TOKENS, 1)
        return "\n\n".join(self._sample(documents, min(self.random.geometric(0.5), most)))

    def _translations(self, count: int, documents: Sequence[str]) -> list[str]:
        """Half are into English, from the model's own attempt at another language."""
        foreign = [(name, text) for name, texts in OPENERS["languages"].items() for text in texts]
        sampled = self._sample(foreign, count)
        into, out_of = sampled[: count // 2], sampled[count // 2 :]
        written = self._free_text([text for _, text in into], SENTENCE_TOKENS, "Writing sentences")
        tasks = [
            (name, "English", _whole_sentences(text.split("\n")[0]))
            for (name, _), text in zip(into, written, strict=True)
        ]
        for (name, _), document in zip(out_of, self._sample(documents, len(out_of)), strict=True):
            tasks.append(
                ("English", name, self._sample(re.split(r"(?<=[.!?])\s+", document), 1)[0])
            )
        patterns = self._sample(OPENERS["translation"], count)
        return [
            pattern.format(source=source, target=target, text=text)
            for pattern, (source, target, text) in zip(patterns, tasks, strict=True)
        ]

    def _sample(self, choices: Sequence[Any], count: int) -> list[Any]:
        return [choices[i] for i in self.random.integers(len(choices), size=count)] if count else []


def _whole_sentences(text: str) -> str:
    return text[: max(text.rfind(mark) for mark in ".!?") + 1] or text
