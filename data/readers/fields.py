"""Look up a record's fields, whatever the spelling of their names and values."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from drafthead.data.readers.limits import TOO_DEEP, within_limits
from drafthead.errors import InputError

Fields = dict[str, Any]  # by `key_of` their names

OPENS_JSON = re.compile(r"""\s*(\[\s*[]\[{"'\d-]|\{\s*[}"'])""")
ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[]}\d])(\s+(?=['"{[\d-]))?""")


@lru_cache(maxsize=1024)
def key_of(name: str) -> str:
    """A name without its letter case and spacing: "System Prompt " is "system_prompt"."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold())
    return "_".join(words) or name.strip()


def fields_of(value: Any) -> Fields:
    return {key_of(str(k)): v for k, v in value.items()} if isinstance(value, dict) else {}


def first_filled(fields: Fields, keys: Iterable[str]) -> Any:
    for key in keys:
        if key in fields and not is_blank(fields[key]):
            return fields[key]
    return None


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)  # how pandas writes a missing value
    return not value.strip() if isinstance(value, str) else value is None or value == []


def nested_field(fields: Fields, key: str) -> Any:
    """A list or an object, which a table's cell holds as JSON or as pandas prints it."""
    text = fields.get(key)
    if not isinstance(text, str) or not OPENS_JSON.match(text):
        return text
    try:
        value = within_limits(_parse(text.strip()))
    except (RecursionError, MemoryError):
        raise InputError(TOO_DEEP) from None
    except (ValueError, TypeError, SyntaxError):
        raise InputError(f"the text in {key!r} is not valid JSON") from None
    if isinstance(value, InputError):
        raise value
    return value


def _parse(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text, strict=False)
    # NumPy puts no commas between items, and Python would join ['a' 'b'] into one string.
    return ast.literal_eval(ITEM_END.sub(lambda end: end[1] + "," * bool(end[2]), text))
