"""Rendering a conversation with the model's chat template.

Templates differ in the roles and fields that they support. Some raise, and some drop a message
silently, so short probe conversations find out what each one keeps.
"""

import datetime
import hashlib
import inspect
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from jinja2 import TemplateError

from drafthead.errors import InputError, first_line

log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
Probed = TypeVar("Probed")

SEPARATOR = "\n\n"  # between joined messages, and between all for a model with no template
PLACEHOLDER = "DRAFTHEAD0TEXT"  # stands for a message's text, to find where a template puts it
DATE_KEY = "today"  # in chat_template_kwargs: the ISO date that `strftime_now` gives
DATE_CALL = re.compile(r"""strftime_now\(\s*((["']).*?\2)\s*\)""")
MARKER = re.compile(r"<[^<>\s]+>|\[[^][\s]+\]")  # such as <|im_end|> or [/INST]
CALL_ID_LENGTH = 9  # the only one that Mistral's templates accept
# What a Jinja program raises on input that it was not written for
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError, ArithmeticError)


class ChatTemplateError(InputError):
    """The chat template cannot take a conversation."""


def message(role: str, content: str, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


QUESTION = [message("user", "Why?")]
_CALL = {"type": "function", "id": "123456789", "function": {"name": "look", "arguments": {}}}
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
        message("tool", PLACEHOLDER, tool_call_id=_CALL["id"], name="look"),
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
        unsupported = {kind for kind in _kinds(messages) if not self._supports(kind)}
        if unsupported:
            kinds = " or ".join(sorted(unsupported))
            self._warn(f"has no place for {kinds} messages, so they become the user's text")
            messages = _alternating(messages, unsupported)
        try:
            return self._apply(messages, add_generation_prompt)
        except ChatTemplateError:
            for repair, warning in REPAIRS:
                with suppress(ChatTemplateError):
                    if (repaired := repair(messages)) != messages:
                        text = self._apply(repaired, add_generation_prompt)
                        self._warn(warning)
                        return text
            raise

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
        kept = self.probe(kind, lambda: self._keeps(ROLE_PROBES[kind], self._needs_parts()))
        # A template that refuses the probe's tool call may take the real one. If not, see REPAIRS.
        return kind == "tool result" if kept is None else kept

    def _needs_parts(self) -> bool:
        """A multimodal model's template may read content only as a list of parts."""
        text = [message("user", PLACEHOLDER)]
        return bool(
            self.probe("parts", lambda: not self._keeps(text, False) and self._keeps(text, True))
        )

    def _keeps(self, probe: Messages, as_parts: bool) -> bool | None:
        """Whether the placeholders reach the text. None if the template refuses the probe."""
        with suppress(ChatTemplateError):
            text = self._apply(probe, True, as_parts).upper()  # some templates change the case
            return all(each["content"] in text for each in probe if PLACEHOLDER in each["content"])
        return None

    def _apply(
        self, messages: Messages, add_generation_prompt: bool, as_parts: bool | None = None
    ) -> str:
        as_parts = self._needs_parts() if as_parts is None else as_parts
        options = {**self.kwargs, **({"tools": list(self.tools)} if self.tools else {})}
        if options.get(DATE_KEY):  # transformers passes no function to a template
            day = datetime.date.fromisoformat(options[DATE_KEY])
            options["chat_template"] = DATE_CALL.sub(lambda m: day.strftime(m[1]), self.source)
        given = [_template_input(each, as_parts) for each in messages]
        try:
            return self.tokenizer.apply_chat_template(
                given, add_generation_prompt=add_generation_prompt, tokenize=False, **options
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


def _template_input(each: Mapping[str, Any], as_parts: bool) -> dict[str, Any]:
    given = dict(each)
    if reasoning := each.get("reasoning_content"):
        given["thinking"] = reasoning  # gpt-oss's name for it
    if as_parts:
        given["content"] = [{"type": "text", "text": each["content"]}]
    return given


def _kinds(messages: Messages) -> list[str]:
    """Each message's role, with system and tool messages named as in ROLE_PROBES."""
    has_calls = any(each.get("tool_calls") for each in messages)
    names = {"system": "later system", "tool": "tool result" if has_calls else "tool"}
    kinds = [names.get(each["role"], each["role"]) for each in messages]
    return ["opening system", *kinds[1:]] if kinds[:1] == ["later system"] else kinds


def _alternating(messages: Messages, as_user: set[str]) -> Messages:
    """The same text with the user first and neighbours of one role joined, tool results apart."""
    joined: list[dict[str, Any]] = []
    for kind, each in zip(_kinds(messages), messages, strict=True):
        each = message("user", each["content"]) if kind in as_user else dict(each)
        if "tool result" in as_user:
            each.pop("tool_calls", None)
        role = each["role"]
        if role == "assistant" and not (each["content"].strip() or each.get("tool_calls")):
            continue
        if role == "assistant" and all(earlier["role"] == "system" for earlier in joined):
            joined.append(message("user", ""))
        if joined and joined[-1]["role"] == role != "tool" and not joined[-1].get("tool_calls"):
            texts = filter(None, (joined[-1]["content"], each["content"]))
            joined[-1] |= each | {"content": SEPARATOR.join(texts)}
        else:
            joined.append(each)
    return joined


def _with_short_call_ids(messages: Messages) -> Messages:
    def short(call_id: object) -> str:
        if isinstance(call_id, str) and len(call_id) == CALL_ID_LENGTH:
            return call_id
        return hashlib.sha256(repr(call_id).encode()).hexdigest()[:CALL_ID_LENGTH]

    return [
        {**each, "tool_call_id": short(each.get("tool_call_id"))}
        if each["role"] == "tool"
        else each
        for each in _map_calls(messages, lambda call: call | {"id": short(call.get("id"))})
    ]


def _with_json_arguments(messages: Messages) -> Messages:
    def as_text(function: Mapping[str, Any]) -> dict[str, Any]:
        arguments = function.get("arguments")
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        return {**function, "arguments": text}

    return _map_calls(messages, lambda call: call | {"function": as_text(call.get("function", {}))})


def _map_calls(messages: Messages, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Messages:
    return [
        {**each, "tool_calls": [*map(change, each["tool_calls"])]}
        if each.get("tool_calls")
        else each
        for each in messages
    ]


def _without_call_preambles(messages: Messages) -> Messages:
    """gpt-oss takes reasoning or text before a tool call, but not both."""
    return [
        {**each, "content": ""} if each.get("tool_calls") and "reasoning_content" in each else each
        for each in messages
    ]


# Tried in this order on a conversation that the template refuses, each with its warning
REPAIRS: list[tuple[Callable[[Messages], Messages], str]] = [
    (_with_short_call_ids, f"needs call ids of {CALL_ID_LENGTH} characters, so they are replaced"),
    (_with_json_arguments, "needs a tool call's arguments as text, so they are given as JSON"),
    (_without_call_preambles, "refuses text between reasoning and a tool call, so it is left out"),
    (
        lambda messages: _alternating(_with_short_call_ids(messages), {"later system", "tool"}),
        "needs the user and the assistant to alternate, so some messages are joined",
    ),
    (
        lambda messages: _alternating(messages, {"later system", "tool", "tool result"}),
        "refuses some tool calls, so they are left out and their results become the user's text",
    ),
]
