"""Turn one record, in any of the usual shapes, into a `Conversation`.

An `InputError` from here gives only the cause. The caller adds the place.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from drafthead.data.readers.fields import (
    Fields,
    fields_of,
    first_filled,
    is_blank,
    key_of,
    nested_field,
)
from drafthead.data.readers.pretokenized import MASK_KEYS, mask_key, tokens_of
from drafthead.data.readers.text import USE_ENCODING
from drafthead.data.readers.turns import CONTENT_KEYS, EFFORT, messages_of
from drafthead.errors import InputError
from drafthead.models.chat.messages import (
    REASONING_KEYS,
    Message,
    Tool,
    normalize_messages,
    normalize_tools,
    parse_json,
    short_repr,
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
TOOLS = ("tools", "functions")
ANY_PROMPT = (*PROMPTS, *FALLBACK_PROMPTS, *DIALOGUES)
REQUIRED_KEYS = frozenset((*ANY_PROMPT, "input_ids"))  # a record has at least one
KNOWN_KEYS = REQUIRED_KEYS | {*CONTEXTS, *ANSWERS, *SYSTEMS, "category", "history", "loss_mask"}

# Nemotron's data, for one, has a `reasoning` column that only names the mode.
REASONING_MODES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")
USE_COLUMNS = "name the prompt column, and the answer column if any, with columns=[prompt,answer]"


@dataclass(frozen=True)
class Conversation:
    """One record of a data set, whatever shape it had there."""

    messages: list[Message]  # as `normalize_messages` gives them
    category: str | None
    place: str  # such as "chats.jsonl, line 3"
    tools: list[Tool] | None = None  # as `normalize_tools` gives them
    chat_template_kwargs: dict[str, Any] | None = None
    input_ids: list[int] | None = None  # only in a pre-tokenized record, which may lack messages
    loss_mask: list[int] | None = None  # for each of input_ids, 1 if it is learned and 0 if not
    reference: str | None = None  # a benchmark's right answer to the first turn


def conversation_of(record: Any, place: str, columns: Sequence[str]) -> Conversation:
    if isinstance(record, InputError):
        raise record
    fields = fields_of(record)
    if fields:
        check_names(record, columns)
    input_ids, loss_mask = (None, None) if columns else _tokens(fields)
    if input_ids is not None:
        fields.pop("text", None)  # the decoded ids, for people to read

    messages, switches = messages_of(_turns(record, fields, columns))
    system = None if columns else first_filled(fields, SYSTEMS)
    if system is not None and all(message["role"] != "system" for message in messages):
        messages[:0] = normalize_messages([{"role": "system", "content": system}], skip_media=True)
    tools, kwargs = _tools(fields), switches | _template_kwargs(fields) or None
    category = first_filled(fields, ["category"])
    category = str(category).strip() if isinstance(category, str | int) else None
    _check_unicode([messages, category, tools, kwargs])
    reference = first_filled(fields, ["reference"])  # MT-Bench lists one for each turn
    reference = reference[0] if isinstance(reference, list) else reference
    reference = str(reference) if type(reference) in (str, int, float) else None
    return Conversation(messages, category, place, tools, kwargs, input_ids, loss_mask, reference)


def unwrap(value: Any, columns: Sequence[str]) -> list[Any]:
    """The records inside a wrapper such as {"version": 1, "data": [...]}, if this is one."""
    required = {key_of(column) for column in columns} or REQUIRED_KEYS

    def is_record(item: Any) -> bool:
        return not required.isdisjoint(fields_of(item))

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
            raise InputError(f"columns= names {column!r}, which is not among {_listed(names)}")
    if columns or REQUIRED_KEYS.intersection(keys) - {"text"}:
        return
    if "role" in keys and not set(CONTENT_KEYS).isdisjoint(keys):
        raise InputError('a record is one message here; group them in a list named "messages"')
    if "text" not in keys:
        raise InputError(f"none of {_listed(names)} is known as a prompt column; {USE_COLUMNS}")


def _check_unicode(value: Any) -> None:
    """Refuse a lone surrogate, which is what a bad byte was decoded to."""
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise InputError(f"the text is not valid Unicode; {USE_ENCODING}") from None


def _tokens(fields: Fields) -> tuple[list[int], list[int]] | tuple[None, None]:
    if is_blank(fields.get("input_ids")):
        return None, None
    key = mask_key(fields)
    prompts = {name for name in ANY_PROMPT if not is_blank(fields.get(name))}
    if key is None and not prompts:
        raise InputError(f"'input_ids' needs one of {_listed(MASK_KEYS)} beside it")
    # Beside a prompt, `labels` and the like are left over from fine-tuning some other model.
    if key is None or (key != "loss_mask" and prompts - {"text"}):
        return None, None
    return tokens_of(fields, key)


def _tools(fields: Fields) -> list[Tool] | None:
    for key in filter(fields.get, TOOLS):
        tools = nested_field(fields, key)
        listed = tools if isinstance(tools, list) else [tools]
        # A column of this name may hold no schemas at all, such as "hammer, saw".
        if any(tool and isinstance(tool, dict) for tool in map(parse_json, listed)):
            return normalize_tools(listed)
    return None


def _template_kwargs(fields: Fields) -> dict[str, Any]:
    kwargs = nested_field(fields, "chat_template_kwargs")
    if is_blank(kwargs):
        kwargs = {}
    if not isinstance(kwargs, dict) or not all(isinstance(key, str) for key in kwargs):
        raise InputError(f"'chat_template_kwargs' must be an object, not {short_repr(kwargs)}")
    kwargs = {EFFORT: first_filled(fields, [EFFORT])} | kwargs
    return {key: value for key, value in kwargs.items() if value is not None}


def _turns(record: Any, fields: Fields, columns: Sequence[str]) -> list[Any]:
    if record is None or record == {}:
        return []
    if isinstance(record, str):
        return [{"role": "user", "content": record}]
    if isinstance(record, list):
        return record
    if not isinstance(record, dict):
        raise InputError(
            f"a record must be an object, a list or a string, not {short_repr(record)}"
        )
    if columns:
        return _exchange(*(_value(fields, key_of(column)) for column in columns))
    return _dialogue(fields) or _history(fields) + _pair(fields)


def _dialogue(fields: Fields) -> list[Any]:
    for key in DIALOGUES:
        turns = _value(fields, key)
        if isinstance(turns, list) and turns:
            # Bare strings are the user's turns only in MT-Bench. Elsewhere they may alternate.
            return _exchange(list(map(_unwrapped, turns))) if key == "turns" else turns
    return []


def _unwrapped(turn: Any) -> Any:
    """Arena-Hard has each of the user's turns as {"content": text}."""
    return turn["content"] if isinstance(turn, dict) and turn.keys() == {"content"} else turn


def _history(fields: Fields) -> list[Any]:
    """The earlier exchanges of an Alpaca record, as [prompt, answer] pairs or as messages."""
    history = _value(fields, "history")
    turns = []
    for item in history if isinstance(history, list) else []:
        turns += _exchange(*item) if isinstance(item, list) and len(item) == 2 else [item]
    return turns


def _pair(fields: Fields) -> list[Any]:
    """A prompt and its answer, with the answer's reasoning and tool calls."""
    filled = [key for key in ANY_PROMPT if not is_blank(_value(fields, key))]
    candidates = [key for key in filled if key in PROMPTS]
    if any(fields[key] != fields[candidates[0]] for key in candidates):
        raise InputError(f"any of {_listed(candidates)} could be the prompt; {USE_COLUMNS}")
    prompt = fields[filled[0]] if filled else None
    if filled and filled[0] in DIALOGUES:
        raise InputError(f"{filled[0]!r} must hold a list, not {short_repr(prompt)}")
    context = first_filled(fields, CONTEXTS)
    if candidates and isinstance(prompt, str) and isinstance(context, str | int | float):
        prompt = f"{prompt}\n\n{context}"

    answer = first_filled(fields, ANSWERS)
    calls = nested_field(fields, "tool_calls")
    if answer is None and is_blank(calls) and _tools(fields):  # xLAM
        calls = parse_json(fields.get("answers"))
    more = {"tool_calls": calls} if _holds_calls(calls) else {}
    reasoning = first_filled(fields, REASONING_KEYS)
    if isinstance(reasoning, str) and key_of(reasoning) not in REASONING_MODES:
        more["reasoning_content"] = reasoning
    if not isinstance(answer, list | dict) and (answer is not None or "tool_calls" in more):
        answer = {"role": "assistant", "content": answer} | more
    return _exchange(prompt, answer)


def _holds_calls(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(call, dict) for call in value)


def _exchange(prompt: Any, answer: Any = None) -> list[Any]:
    prompts, answers = _side(prompt, "user"), _side(answer, "assistant")
    if answers and not prompts:
        raise InputError("there is an answer but no prompt")
    if len(answers) < 2 or isinstance(answer[0], dict):
        return prompts + answers
    if len(answers) != len(prompts):
        raise InputError(f"{len(answers)} answers follow {len(prompts)} prompt(s); {USE_COLUMNS}")
    return [turn for pair in zip(prompts, answers, strict=True) for turn in pair]


def _side(value: Any, role: str) -> list[Any]:
    """A prompt or an answer: one text, several in a list, or turns with their own roles."""
    if is_blank(value):
        return []
    items = value if isinstance(value, list) else [value]
    return [item if isinstance(item, dict) else {"role": role, "content": item} for item in items]


def _value(fields: Fields, key: str) -> Any:
    """Only a list of turns is parsed from text: a prompt that looks like JSON stays a prompt."""
    value = fields.get(key)
    is_list = isinstance(value, str) and re.match(r"""\s*\[\s*[]\[{"']""", value)
    return nested_field(fields, key) if is_list and key in (*DIALOGUES, "history") else value


def _listed(names: Iterable[str]) -> str:
    shown = [short_repr(name) for name in names if name]
    return ", ".join(shown[:12]) + ", …" * (len(shown) > 12)
