"""Rendering a conversation with the model's chat template.

Templates differ in the roles and fields that they support. Some raise, and some drop a message
silently, so short probe conversations find out what each one keeps.
"""

import datetime
import inspect
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from jinja2 import TemplateError

from drafthead.errors import InputError, first_line
from drafthead.models.chat.messages import Messages, message
from drafthead.models.chat.rewrites import (
    REWRITES,
    SEPARATOR,
    alternating,
    message_kinds,
    one_call_a_turn,
    with_json_arguments,
)

log = logging.getLogger(__name__)

Probed = TypeVar("Probed")

PLACEHOLDER = "DRAFTHEAD0TEXT"  # stands for a message's text, to find where a template puts it
DATE_KEY = "today"  # in chat_template_kwargs: the ISO date that `strftime_now` gives
DATE_CALL = re.compile(r"""strftime_now\(\s*((["']).*?\2)\s*\)""")
MARKER = re.compile(r"<[^<>\s]+>|\[[^][\s]+\]")  # such as <|im_end|> or [/INST]
# What a Jinja program raises on input that it was not written for
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError, ArithmeticError)


class ChatTemplateError(InputError):
    """The chat template cannot take a conversation."""


QUESTION = [message("user", "Why?")]
_CALL = {"type": "function", "id": "123456789", "function": {"name": "look", "arguments": {}}}
_RESULT = message("tool", "So.", tool_call_id=_CALL["id"], name="look")
ROLE_PROBES = {
    "opening system": [message("system", PLACEHOLDER), *QUESTION],
    "later system": [
        message("system", f"{PLACEHOLDER}?"),
        *QUESTION,
        message("assistant", "So."),
        message("system", f"{PLACEHOLDER}!"),
        *QUESTION,
    ],
    "tool": [*QUESTION, message("assistant", ""), message("tool", PLACEHOLDER)],
    "tool result": [
        *QUESTION,
        message("assistant", "", tool_calls=[_CALL]),
        _RESULT | {"content": PLACEHOLDER},
    ],
}


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's chat template, with the tools and variables that every rendering gets."""

    tokenizer: Any
    tools: Sequence[Any] | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    # Shared with the copies that `with_options` makes
    _probed: dict[object, Any] = field(default_factory=dict, repr=False)
    _warned: set[str] = field(default_factory=set, repr=False)

    def with_options(self, tools: Any, kwargs: Any) -> "ChatTemplate":
        """A copy with these tools, if there are any, and with `kwargs` on top of its own."""
        kwargs = {} if kwargs is None else kwargs
        if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
            raise InputError(
                "chat_template_kwargs must map the template's variables to values, as in "
                f"{{enable_thinking: false}}, not {kwargs!r}."
            )
        arguments = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys()
        for name in kwargs.keys() & ({*arguments, "messages", "conversations"} - {"documents"}):
            raise InputError(f"chat_template_kwargs cannot set {name}.")
        if kwargs.get(DATE_KEY) is not None:
            kwargs = {**kwargs, DATE_KEY: _iso_date(kwargs[DATE_KEY])}
        if tools is not None and not (
            isinstance(tools, list | tuple) and all(map(_is_tool, tools))
        ):
            raise InputError("tools must be a list of JSON schemas or of Python functions.")
        return replace(self, tools=tools or self.tools, kwargs={**self.kwargs, **kwargs})

    @property
    def source(self) -> str:
        """The Jinja text. A tokenizer may have a separate template for tool use."""
        if not self.tokenizer.chat_template:
            return ""
        return self.tokenizer.get_chat_template(tools=self.tools)

    @property
    def date(self) -> str | None:
        """The ISO date that the template writes into a prompt, or None if it writes none."""
        if not DATE_CALL.search(self.source):
            return None
        return self.kwargs.get(DATE_KEY) or datetime.date.today().isoformat()

    def render(self, messages: Messages, add_generation_prompt: bool = True) -> str:
        """The text of `apply_chat_template`, unless that would drop or refuse a message."""
        if not self.tokenizer.chat_template:
            return SEPARATOR.join(each["content"] for each in messages)
        if self.tools and "tools" not in self.source:
            self._warn("ignores tools, so their schemas are in no prompt")
        messages = self.with_supported_calls(messages)
        unsupported = {kind for kind in message_kinds(messages) if not self._supports(kind)}
        if unsupported:
            kinds = " or ".join(sorted(unsupported))
            self._warn(f"has no place for {kinds} messages, so they become the user's text")
            messages = alternating(messages, unsupported)
        try:
            return self._apply(messages, add_generation_prompt)
        except ChatTemplateError:
            for rewrite, warning in REWRITES:
                with suppress(ChatTemplateError):
                    if (rewritten := rewrite(messages)) != messages:
                        text = self._apply(rewritten, add_generation_prompt)
                        self._warn(warning)
                        return text
            raise

    def with_supported_calls(self, messages: Messages) -> Messages:
        """With parallel tool calls one after another, if the template writes only one a turn."""
        most = max((len(each.get("tool_calls") or []) for each in messages), default=0)
        if most and not self._writes_calls(1):
            self._warn("has no place for tool_calls, so earlier turns lack them")
        elif most > 1 and not self._writes_calls(2):
            self._warn("takes one tool call a turn, so parallel calls come one after another")
            return one_call_a_turn(messages)
        return messages

    def around_question(self) -> tuple[str, str]:
        """A prompt's text before and after its one user message."""
        probe = [message("user", PLACEHOLDER)]
        with suppress(ChatTemplateError):
            before, _, after = self.render(probe).partition(PLACEHOLDER)
            return before, after
        return "", ""

    def is_rendered(self, text: str) -> bool:
        """Whether `text` opens as this template's prompts do, and closes a user's turn."""
        bos = self.tokenizer.bos_token or ""
        before, after = self.probe("question", self.around_question)
        opening, closing = _first_marker(before.removeprefix(bos)), _first_marker(after)
        start = text[:200].lstrip().removeprefix(bos).lstrip()
        return bool(opening and closing) and start.startswith(opening) and closing in text

    def probe(self, name: str, run: Callable[[], Probed]) -> Probed:
        """What `run` finds out about the template, computed once for each name."""
        key = name, bool(self.tools)
        if key not in self._probed:
            self._probed[key] = run()
        return self._probed[key]

    def _supports(self, kind: str) -> bool:
        if kind not in ROLE_PROBES:
            return True
        kept = self.probe(kind, lambda: self._keeps([*map(self._input, ROLE_PROBES[kind])]))
        # A template that refuses the probe's tool call may take the real one. If not, see REWRITES.
        return kind == "tool result" if kept is None else kept

    def _needs_parts(self) -> bool:
        """A multimodal model's template may read content only as a list of parts."""
        text = message("user", PLACEHOLDER)
        return self.probe(
            "parts", lambda: not self._keeps([text]) and bool(self._keeps([_in_parts(text)]))
        )

    def _writes_calls(self, count: int) -> bool:
        """Whether a turn with that many tool calls keeps them all."""

        def run() -> bool:
            functions = [{"name": f"{PLACEHOLDER}{n}", "arguments": {}} for n in range(count)]
            calls = [_CALL | {"function": function} for function in functions]
            turns = [*QUESTION, message("assistant", "", tool_calls=calls), _RESULT]
            probe = [*map(self._input, turns)]
            return any(map(self._keeps, (probe, with_json_arguments(probe))))

        return self.probe(f"{count} calls", run)

    def _keeps(self, probe: Messages) -> bool | None:
        """Whether the placeholders reach the text. None if the template refuses the probe."""
        with suppress(ChatTemplateError):
            text = self._run(probe, True).upper()  # some templates change the case
            return all(each in text for each in re.findall(rf"{PLACEHOLDER}[?!\d]?", str(probe)))
        return None

    def _input(self, each: Mapping[str, Any]) -> dict[str, Any]:
        """A message in the form that this template reads."""
        given = _in_parts(each) if self._needs_parts() else dict(each)
        if reasoning := each.get("reasoning_content"):
            given["thinking"] = reasoning  # gpt-oss's name for it
        return given

    def _apply(self, messages: Messages, add_generation_prompt: bool) -> str:
        return self._run([*map(self._input, messages)], add_generation_prompt)

    def _run(self, messages: Messages, add_generation_prompt: bool) -> str:
        options = {**self.kwargs, **({"tools": list(self.tools)} if self.tools else {})}
        if options.get(DATE_KEY):  # transformers passes no function to a template
            day = datetime.date.fromisoformat(options[DATE_KEY])
            options["chat_template"] = DATE_CALL.sub(lambda m: day.strftime(m[1]), self.source)
        try:
            return self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=add_generation_prompt, tokenize=False, **options
            )
        except TEMPLATE_ERRORS as error:
            raise ChatTemplateError(
                f"The model's chat template refuses a conversation: {first_line(error)}."
            ) from error

    def _warn(self, what: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            log.warning("The chat template %s.", what)


def _iso_date(value: object) -> str:
    try:
        return datetime.date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise InputError(
            f"chat_template_kwargs.{DATE_KEY} must be a date such as 2026-01-31, not {value!r}."
        ) from None


def _first_marker(text: str) -> str:
    """Or the first word, for a template in plain text."""
    word = "".join(text.split()[:1])
    return found[0] if (found := MARKER.match(word)) else word


def _is_tool(tool: object) -> bool:
    return isinstance(tool, dict) or inspect.isroutine(tool)


def _in_parts(each: Mapping[str, Any]) -> dict[str, Any]:
    return {**each, "content": [{"type": "text", "text": each["content"]}]}
