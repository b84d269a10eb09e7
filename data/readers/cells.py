"""A list in a table's cell: JSON text or, when pandas wrote it, Python's or NumPy's."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from drafthead.data.readers.limits import TOO_DEEP, within_limits
from drafthead.errors import InputError

ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[]}])(\s+(?=['"{[]))?""")


def parse_list(key: str, text: str) -> Any:
    try:
        value = within_limits(_parse(text))
    except (RecursionError, MemoryError):
        raise InputError(TOO_DEEP) from None
    except (ValueError, TypeError, SyntaxError):
        raise InputError(f"the list in {key!r} is not valid JSON") from None
    if isinstance(value, InputError):
        raise value
    return value


def _parse(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text, strict=False)
    # NumPy puts no commas between items, and Python would join ['a' 'b'] into one text.
    return ast.literal_eval(ITEM_END.sub(lambda end: end[1] + "," * bool(end[2]), text))
