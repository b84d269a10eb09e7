"""Read a pre-tokenized record: its token ids, and a mask of those that are learned."""

from itertools import compress
from typing import Any

from drafthead.data.readers.fields import Fields, is_blank, nested_field
from drafthead.errors import InputError

MASK_KEYS = ("loss_mask", "assistant_masks", "completion_mask", "labels")
IGNORE_INDEX = -100  # in `labels`, a token that is not learned
MAX_TOKEN_ID = 2**31 - 1  # a token cache holds int32


def mask_key(fields: Fields) -> str | None:
    return next((key for key in MASK_KEYS if not is_blank(fields.get(key))), None)


def tokens_of(fields: Fields, key: str) -> tuple[list[int], list[int]]:
    """The ids and the loss mask in `key`, without the padding that `attention_mask` marks."""
    ids = _integers(fields, "input_ids")
    if min(ids, default=0) < 0 or max(ids, default=0) > MAX_TOKEN_ID:
        wrong = min(ids) if min(ids) < 0 else max(ids)
        raise InputError(f"'input_ids' holds {wrong}, which is not a token id")
    mask = _mask(fields, key, ids)
    if is_blank(fields.get("attention_mask")):
        return ids, mask
    unpadded = _mask(fields, "attention_mask", ids)
    return list(compress(ids, unpadded)), list(compress(mask, unpadded))


def _mask(fields: Fields, key: str, ids: list[int]) -> list[int]:
    values = _integers(fields, key)
    if len(values) != len(ids):
        raise InputError(f"{key!r} has {len(values)} values for {len(ids)} input_ids")
    if key == "labels":
        if any(
            label not in (token, IGNORE_INDEX) for label, token in zip(values, ids, strict=True)
        ):
            raise InputError(f"'labels' must be the input_ids, unshifted, or {IGNORE_INDEX}")
        return [int(label != IGNORE_INDEX) for label in values]
    if not {0, 1}.issuperset(values):
        raise InputError(f"{key!r} must hold only 0 and 1")
    return values


def _integers(fields: Fields, key: str) -> list[int]:
    values = nested_field(fields, key)
    if isinstance(values, list) and len(values) == 1 and isinstance(values[0], list):
        values = values[0]  # [1, T]
    if not isinstance(values, list) or not all(map(_is_integer, values)):
        raise InputError(f"{key!r} must be a list of whole numbers")
    return [int(value) for value in values]


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and value.is_integer())
