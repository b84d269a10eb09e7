"""The tokens to learn for a recorded answer, under any chat template or none.

A prompt is rendered and encoded as in decoding, and its answer is what the model would have to
write from there. No mask is searched for in a whole conversation, so a template needs no generation
marks, and may rewrite a turn once it is an earlier one.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from drafthead.models.chat.messages import Messages, message
from drafthead.models.chat.reasoning import END_TAG, reasoning_format
from drafthead.models.chat.template import PLACEHOLDER, QUESTION, ChatTemplateError
from drafthead.models.chat.tokenizer import TAIL, Chat

Answer = Mapping[str, Any]
COMPARED = 1000  # characters that show whether the template kept a text


class EncodedAnswer(NamedTuple):
    text: list[int]
    ending: list[int]  # the end of the turn, up to its stop token
    lost_reasoning: bool  # the template or its thinking mode has no place for it
    lost_calls: bool  # likewise; the turn then has no ending


class AnswerEncoder:
    """Encodes answers as one model writes them, with one set of template options."""

    def __init__(self, chat: Chat) -> None:
        self.chat, self._markers = chat, reasoning_format(chat)
        self._probe_prompt = self._render(QUESTION, add_generation_prompt=True)
        plain, padded = message("assistant", PLACEHOLDER), f" {PLACEHOLDER} "
        # What the template writes after and before an answer's content
        self._suffix = self._render([*QUESTION, plain]).partition(PLACEHOLDER)[2]
        completion = self._completion(QUESTION, self._probe_prompt, plain)
        self._prefix = (completion or "").partition(PLACEHOLDER)[0]
        self._trims = padded not in self._render([*QUESTION, message("assistant", padded)])
        self._ending = self._ending_before("user")

    def encode(self, history: Messages, prompt: str, answer: Answer, limit: int) -> EncodedAnswer:
        """The ids that follow `prompt`, the rendered `history`. `limit` is as for `Chat`."""
        calls, lost_calls = answer.get("tool_calls"), False
        if calls and not self._writes_calls(history, prompt, answer):
            answer = _without(answer, "tool_calls")
            if "<tool_call>" in self.chat.template.source:  # SmolLM3's only describes the format
                parts = filter(None, [answer["content"], *map(_hermes_call, calls)])
                answer["content"] = "\n".join(parts)
            else:
                lost_calls = True

        text, ending = self._with_reasoning(history, prompt, answer), self._ending
        if answer.get("tool_calls"):  # which may end in a token of their own, such as <|call|>
            ending = self._call_ending if text.endswith(self._suffix) else []
            text = text.removesuffix(self._suffix)
        block, _ = _split_reasoning(answer["content"], begun=False)
        lost_reasoning = not _contains(text, answer.get("reasoning_content") or _inside(block))
        ids = self.chat.encode_after(prompt, text, limit)
        return EncodedAnswer(ids, [] if lost_calls else ending, lost_reasoning, lost_calls)

    def _writes_calls(self, history: Messages, prompt: str, answer: Answer) -> bool:
        *calls, last = answer["tool_calls"]
        marked = last | {"function": last["function"] | {"name": PLACEHOLDER}}
        text = self._templated(history, prompt, {**answer, "tool_calls": [*calls, marked]})
        return PLACEHOLDER in (text or "")

    def _with_reasoning(self, history: Messages, prompt: str, answer: Answer) -> str:
        """The answer's text, with its reasoning wherever the prompt allows any."""
        if (markers := self._markers) is None:
            return self._text(history, prompt, answer)
        state = markers.state(prompt)
        block, content = _split_reasoning(answer["content"], begun=state == "open")
        plain = _without(answer, "reasoning_content") | {"content": content}
        if state == "closed":
            return self._text(history, prompt, plain)

        if markers.end not in block:  # the reasoning is in its own field, or in other markers
            reasoning, block = answer.get("reasoning_content") or _inside(block), ""
            if reasoning:
                text = self._templated(history, prompt, plain | {"reasoning_content": reasoning})
                if text and _contains(text, reasoning):
                    return text
                if markers.in_template:  # which expects it in the content
                    gap = "\n" * markers.begin.startswith("<")
                    block = gap.join([markers.begin, reasoning.strip(), markers.end]) + gap * 2
        if state is None:
            return self._text(history, prompt, plain | {"content": block + content})

        text, gap = self._text(history, prompt, plain), prompt[len(prompt.rstrip()) :]
        is_closed = text.lstrip().startswith(markers.end)
        if not block:
            return text if is_closed else f"{gap}{markers.end}{gap * 2}{text}"
        text = text.partition(markers.end)[2].lstrip() if is_closed else text
        return block.lstrip().removeprefix(markers.begin).removeprefix(gap) + text

    def _text(self, history: Messages, prompt: str, answer: Answer) -> str:
        """As the template writes the answer, but with no content taken out."""
        text, content = self._templated(history, prompt, answer), answer["content"]
        if text and (answer.get("tool_calls") or _contains(text, content)):
            return text
        return self._prefix + (content.strip() if self._trims else content)

    def _templated(self, history: Messages, prompt: str, answer: Answer) -> str | None:
        """A template that rewrites the history once it is answered is given a plain one."""
        if text := self._completion(history, prompt, answer):
            return text
        text, markers = self._completion(QUESTION, self._probe_prompt, answer), self._markers
        if text and markers and markers.end in text and markers.state(prompt) is None:
            # Only the plain prompt may have opened the reasoning.
            _, begin, gap = self._probe_prompt.rpartition(markers.begin)
            return begin + gap + text if markers.state(self._probe_prompt) == "open" else text
        return text

    def _completion(self, history: Messages, prompt: str, answer: Answer) -> str | None:
        """What the template adds to the prompt. Only a tool call keeps the end of its turn."""
        whole, markers = self._render([*history, answer]), self._markers
        if whole.startswith(prompt):
            text = whole[len(prompt) :]
        elif markers and (state := markers.state(prompt)):
            # The markers at the prompt's end may be missing or spaced otherwise in a whole turn.
            begin, end = re.escape(markers.begin), re.escape(markers.end)
            written = rf"{begin}\s*" if state == "open" else rf"({begin}\s*)?{end}\s*"
            start = prompt[:-TAIL] + re.sub(rf"{written}$", "", prompt[-TAIL:])
            if not whole.startswith(start):
                return None
            text = re.sub(rf"^{written}", "", whole[len(start) :])
        else:
            return None
        if answer.get("tool_calls"):
            return text
        return text.removesuffix(self._suffix) if text.endswith(self._suffix) else None

    def _render(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        """Empty where the template refuses."""
        with suppress(ChatTemplateError):
            return self.chat.render(messages, add_generation_prompt)
        return ""

    @cached_property
    def _call_ending(self) -> list[int]:
        return self._ending_before("tool")

    def _ending_before(self, role: str) -> list[int]:
        """What follows an answer's text, up to the stop token, if `role` speaks next."""
        chat = self.chat
        suffix = chat.encode_after(PLACEHOLDER, self._suffix)
        if (stop := first_stop(suffix, chat.stop_ids)) is not None:
            return suffix[: stop + 1]
        # Some models stop by opening the next turn.
        turns = [*QUESTION, message("assistant", PLACEHOLDER), message(role, PLACEHOLDER)]
        between = self._render(turns).partition(PLACEHOLDER)[2].partition(PLACEHOLDER)[0]
        ids = chat.encode_after(PLACEHOLDER, between)
        if (stop := first_stop(ids, chat.stop_ids)) is not None:
            return ids[: stop + 1]
        # The end of the turn is no stop token here. After it, the template may open another.
        end = first_stop(suffix, list(chat.tokenizer.added_tokens_decoder))
        return [*(suffix if end is None else suffix[: end + 1]), *chat.stop_ids[:1]]


def first_stop(token_ids: Sequence[int], stop_ids: Sequence[int]) -> int | None:
    return next((index for index, token in enumerate(token_ids) if token in stop_ids), None)


def has_reasoning(answer: Answer) -> bool:
    return bool(answer.get("reasoning_content") or END_TAG.search(answer["content"]))


def _split_reasoning(content: str, begun: bool) -> tuple[str, str]:
    """The reasoning block that opens the content, with its tags, and the rest."""
    end = END_TAG.search(content)
    if end is None or not (begun or content.lstrip().startswith(end[0].replace("/", ""))):
        return "", content
    rest = content[end.end() :].lstrip()
    return content[: len(content) - len(rest)], rest


def _inside(block: str) -> str:
    if end := END_TAG.search(block):
        return block[: end.start()].strip().removeprefix(end[0].replace("/", "")).strip()
    return ""


def _contains(text: str, part: str) -> bool:
    """Whether `text` has the start of `part` near its own start, whitespace aside."""
    return "".join(part[:COMPARED].split()) in "".join(text[: 2 * COMPARED].split())


def _without(answer: Answer, key: str) -> dict[str, Any]:
    return {name: value for name, value in answer.items() if name != key}


def _hermes_call(call: Mapping[str, Any]) -> str:
    return f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
