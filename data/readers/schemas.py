"""Turn one record, in any of the usual shapes, into messages.

An `InputError` from here gives only the cause. The caller knows the place and adds it.
"""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from drafthead.data.readers.cells import parse_list
from drafthead.errors import InputError
from drafthead.models.chat.messages import (
    CALL_KEYS,
    MESSAGE_KEYS,
    REASONING_KEYS,
    Message,
    normalize_messages,
)

Record = tuple[str, Any]  # a place, and its value or the InputError that says why it has none

DIALOGUES = ("messages", "conversations", "conversation", "dialogue", "dialog", "chat", "turns")
PROMPTS = ("prompt", "instruction", "question", "query", "problem")
FALLBACK_PROMPTS = ("input", "inputs", "text", "user", "human")
CONTEXTS = ("input", "context")
ANSWERS = (
    *("response", "completion", "output", "assistant", "solution", "answer", "reply"),
    *("target", "targets", "gpt"),
)
SYSTEMS = ("system", "system_prompt")
STARTS = (*PROMPTS, *FALLBACK_PROMPTS, *DIALOGUES)
KNOWN_KEYS = frozenset((*STARTS, *CONTEXTS, *ANSWERS, *SYSTEMS, "category", "history"))

ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
}
USE_COLUMNS = "name the prompt column, and the answer column if any, with columns=[prompt,answer]"
SURROGATE = re.compile("[\ud800-\udfff]")


@lru_cache(maxsize=1024)
def key_of(name: str) -> str:
    """A name without its letter case and spacing: "System Prompt " is "system_prompt"."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold())
    return "_".join(words) or name.strip()


def messages_of(record: Any, columns: Sequence[str]) -> list[Message]:
    messages = normalize_messages(_messages(record, columns), skip_media=True)
    if SURROGATE.search(json.dumps(messages, ensure_ascii=False, default=str)):
        raise InputError("the text is not valid Unicode; save the file as UTF-8")
    return messages


def _messages(record: Any, columns: Sequence[str]) -> list[Message]:
    if isinstance(record, InputError):
        raise record
    if record is None or record == {}:
        return []
    if isinstance(record, str):
        return [_message("user", record)]
    if isinstance(record, list):
        return [_turn(item) for item in record]
    if not isinstance(record, dict):
        raise InputError(f"a record must be an object, a list or a string, not {_show(record)}")

    check_names(record, columns)
    fields = _fields(record)
    if columns:
        return _exchange(*(_parse_cell(key, fields[key]) for key in map(key_of, columns)))
    messages = _dialogue(fields) or _history(fields) + _pair(fields)
    system = _first(fields, SYSTEMS)
    if system is not None and all(message["role"] != "system" for message in messages):
        messages.insert(0, _message("system", system))
    return messages


def category_of(record: Any) -> str | None:
    category = _first(_fields(record), ["category"]) if isinstance(record, dict) else None
    return str(category).strip() if isinstance(category, str | int) else None


def unwrap(value: Any, columns: Sequence[str]) -> list[Any]:
    """The records inside a wrapper such as {"version": 1, "data": [...]}, if this is one."""
    starts = {key_of(column) for column in columns} or set(STARTS)

    def is_record(item: Any) -> bool:
        return isinstance(item, dict) and not starts.isdisjoint(_fields(item))

    if not isinstance(value, dict) or is_record(value):
        return []
    lists = [v for v in value.values() if isinstance(v, list) and v and is_record(v[0])]
    return lists[0] if len(lists) == 1 else []


def check_names(names: Iterable[str], columns: Sequence[str]) -> None:
    """Refuse a header, or a record's keys, in which the prompt cannot be found."""
    keys = [key_of(name) for name in names]
    for key in [key_of(column) for column in columns] or KNOWN_KEYS.intersection(keys):
        if keys.count(key) > 1:
            raise InputError(f"there are two columns named {key!r}; rename one")
    for column in columns:
        if key_of(column) not in keys:
            raise InputError(f"columns= names {column!r}, which is not among {_list(names)}")
    if columns or set(STARTS).intersection(keys) - {"text"}:
        return
    if "role" in keys and not set(CONTENT_KEYS).isdisjoint(keys):
        raise InputError('a record is one message here; group them in a list named "messages"')
    if "text" not in keys:
        raise InputError(f"none of {_list(names)} is known as a prompt column; {USE_COLUMNS}")


def _dialogue(fields: dict[str, Any]) -> list[Message]:
    for key in DIALOGUES:
        turns = _parse_cell(key, fields.get(key))
        if isinstance(turns, list) and turns:
            # Bare strings are the user's turns only in MT-Bench. Elsewhere they may alternate.
            return _exchange(turns) if key == "turns" else [_turn(turn) for turn in turns]
    return []


def _history(fields: dict[str, Any]) -> list[Message]:
    """The earlier exchanges of an Alpaca record, as [prompt, answer] pairs or as messages."""
    history = _parse_cell("history", fields.get("history"))
    messages = []
    for item in history if isinstance(history, list) else []:
        messages += _exchange(*item) if isinstance(item, list) and len(item) == 2 else [_turn(item)]
    return messages


def _pair(fields: dict[str, Any]) -> list[Message]:
    filled = [key for key in STARTS if not _is_blank(_parse_cell(key, fields.get(key)))]
    rivals = [key for key in filled if key in PROMPTS]
    if any(fields[key] != fields[rivals[0]] for key in rivals):
        raise InputError(f"any of {_list(rivals)} could be the prompt; {USE_COLUMNS}")
    prompt = fields[filled[0]] if filled else None
    if filled and filled[0] in DIALOGUES:
        raise InputError(f"{filled[0]!r} must hold a list, not {_show(prompt)}")
    context = _first(fields, CONTEXTS)
    if rivals and isinstance(prompt, str) and isinstance(context, str | int | float):
        prompt = f"{prompt}\n\n{context}"
    return _exchange(prompt, _first(fields, ANSWERS))


def _exchange(prompt: Any, answer: Any = None) -> list[Message]:
    prompts, answers = _side(prompt, "user"), _side(answer, "assistant")
    if answers and not prompts:
        raise InputError("there is an answer but no prompt")
    if len(answers) < 2 or isinstance(answer[0], dict):
        return prompts + answers
    if len(answers) != len(prompts):
        raise InputError(f"{len(answers)} answers follow {len(prompts)} prompt(s); {USE_COLUMNS}")
    return [message for pair in zip(prompts, answers, strict=True) for message in pair]


def _side(value: Any, role: str) -> list[Message]:
    """A prompt or an answer: one text, several in a list, or messages with their own roles."""
    if _is_blank(value):
        return []
    items = value if isinstance(value, list) else [value]
    return [_turn(item) if isinstance(item, dict) else _message(role, item) for item in items]


def _turn(turn: Any) -> Message:
    fields = _fields(turn) if isinstance(turn, dict) else {}
    name = _first(fields, ROLE_KEYS)
    if name is None:
        raise InputError(f'the message {_show(turn)} has no "role" or "from"')
    role = ROLES.get(key_of(str(name)))
    if role is None:
        raise InputError(f"the role {_show(name)} is not system, user, assistant or tool")
    if not any(key in fields for key in (*CONTENT_KEYS, *REASONING_KEYS, *CALL_KEYS)):
        raise InputError(f'the message {_show(turn)} has no "content" or "value"')
    content = next((fields[key] for key in CONTENT_KEYS if fields.get(key) is not None), "")
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {key: fields[key] for key in MESSAGE_KEYS if key in fields} | _message(role, content)


def _message(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _parse_cell(key: str, value: Any) -> Any:
    if key not in (*DIALOGUES, "history") or not isinstance(value, str):
        return value
    if not re.match(r"\s*\[\s*[]\[{\"']", value):
        return value
    return parse_list(key, value.strip())


def _fields(record: dict[Any, Any]) -> dict[str, Any]:
    return {key_of(str(name)): value for name, value in record.items()}


def _first(fields: dict[str, Any], keys: Iterable[str]) -> Any:
    return next((fields[key] for key in keys if not _is_blank(fields.get(key))), None)


def _is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)  # how pandas writes a missing value
    return not value.strip() if isinstance(value, str) else value is None or value == []


def _show(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 50 else text[:49] + "…"


def _list(names: Iterable[str]) -> str:
    shown = [_show(name) for name in names if name]
    return ", ".join(shown[:12]) + ", …" * (len(shown) > 12)
