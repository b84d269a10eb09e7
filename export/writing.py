"""What the formats share: which heads each holds, dtypes, and streaming safetensors."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from drafthead.drafters.base import Drafter
from drafthead.drafters.storage.saving import kind_of
from drafthead.errors import InputError

Named = Iterable[tuple[str, Tensor]]

HOLDS = {
    "apple": ["redrafter"],
    "speculators": ["eagle3", "dflash", "dflash2", "dspark", "dspine"],
    "trtllm": ["redrafter"],
    "gguf": [],
    "vllm": ["redrafter", "redrafter_attn", "eagle3", "dflash", "dflash2", "dspark", "dspine"],
}
_HELD = sorted({kind for kinds in HOLDS.values() for kind in kinds})
ONLY = f"only {', '.join(_HELD[:-1])} and {_HELD[-1]} heads have outside formats"
_CODES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int8: "I8"}


def check_holds(format_name: str, head: Drafter) -> None:
    if not head.is_stored:
        raise InputError(f"head= names a language model, and {ONLY}.")
    kind = kind_of(head)
    if kind not in HOLDS[format_name]:
        able = " or ".join(name for name, held in HOLDS.items() if kind in held)
        advice = f"export it as {able}" if able else ONLY
        raise InputError(f"The {format_name} format cannot hold a head of kind {kind}; {advice}.")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Floats in `dtype`, refusing those that do not fit."""
    if not tensor.is_floating_point():
        return tensor
    result = tensor.to(dtype)
    if not (result.is_meta or result.isfinite().all()):
        if not tensor.isfinite().all():
            raise InputError(f"The tensor {name} has NaN or infinite values.")
        raise InputError(f"The tensor {name} overflows {dtype_name(dtype)}; set dtype=bfloat16.")
    return result


def raw_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.uint8)


def stream_safetensors(path: Path, on_meta: Named, tensors: Named) -> None:
    """Write with one tensor in memory, which the safetensors package cannot.

    The header comes first, so `on_meta` gives the same tensors on the meta device.
    """
    header, end = {}, 0
    for name, tensor in on_meta:
        span = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # aligns the data
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in tensors:
            file.write(raw_bytes(tensor).numpy().data)
