"""Having transformers dequantize a checkpoint as it loads, and refusing one that it cannot."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from drafthead.errors import InputError

METHODS = ("fp8", "mxfp4", "compressed-tensors", "bitsandbytes")


def dequantizing(name: str, settings: Any, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The `quantization_config` to load with. bitsandbytes is dequantized after loading."""
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method not in METHODS:
        raise InputError(
            f"{name} is quantized with the quant_method {method!r}, and only {', '.join(METHODS)} "
            "can be dequantized; use the unquantized checkpoint."
        )
    if settings.get("transform_config"):
        raise InputError(f"{name} has a transform_config, which dequantizing would leave out.")
    if len(settings.get("config_groups") or ()) > 1:
        raise InputError(f"{name} has several config_groups, and transformers would mix them up.")
    scaled = {key.rpartition(".")[0] for key in tensors if "scale" in key.rpartition(".")[2]}
    block = settings.get("weight_block_size") or ()
    for key, tensor in tensors.items():
        if not (tensor.is_floating_point() and tensor.itemsize == 1) or "scale" in key:
            continue
        if key.rpartition(".")[0] not in scaled:  # transformers would take it for 1
            raise InputError(f"{name} lacks the scale of the FP8 tensor {key}.")
        # transformers divides a matrix evenly among its scales.
        if any(n > b and n % b for n, b in zip(tensor.shape[-2:], block, strict=False)):
            raise InputError(f"transformers cannot dequantize {name}: {key} has a partial block.")
    return settings if method == "bitsandbytes" else settings | {"dequantize": True}


def check_all_applied(name: str, unused: Iterable[str]) -> None:
    """transformers skips a scale or an index under a name that it does not know."""
    if left := [key for key in unused if key.rpartition(".")[2].startswith("weight_")]:
        raise InputError(f"transformers cannot dequantize {name}: it ignores {min(left)}.")
