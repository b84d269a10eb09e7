"""Checking an answer against a benchmark's reference, as GSM8K and MATH state theirs."""

import re
from decimal import Decimal

NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
BOX = "\\boxed{"
LAYOUT = re.compile(r"\s|\\?[$%]|\\(?:left|right|[!,;])|(?<=\\)[dt](?=frac)")  # changes no value


def final_answer(reference: str | None) -> str | None:
    """The number after a last `####`, a lone number, or what is boxed. None cannot be checked."""
    if reference is None:
        return None
    ending = reference.rpartition("####")[2].strip()
    return ending if NUMBER.fullmatch(ending) else _boxed(reference)


def is_correct(text: str, right: str) -> bool:
    """By the text's last box, or else by its last number."""
    given = _boxed(text) or ["", *NUMBER.findall(text)][-1]
    return _value(given) == _value(right)


def _boxed(text: str) -> str | None:
    _, box, rest = text.rpartition(BOX)
    depth = 1
    for index, character in enumerate(rest if box else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:index] or None
    return None


def _value(answer: str) -> Decimal | str:
    answer = LAYOUT.sub("", answer)
    return Decimal(answer.replace(",", "")) if NUMBER.fullmatch(answer) else answer
