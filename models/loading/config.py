"""Reading a config.json: the checks that native models and the adapter share."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from drafthead.errors import InputError, first_line

FULL, SLIDING = "full_attention", "sliding_attention"  # transformers' names for types of layer
DEFAULT_CONTEXT = 1 << 17  # of a model whose config names none


def family_of(raw: Mapping[str, Any]) -> Any:
    is_cogvlm = raw.get("architectures") == ["CogVLMForCausalLM"]  # it has no model_type
    return "cogvlm" if is_cogvlm else raw.get("model_type")


def require_unquantized(name: str, raw: Mapping[str, Any]) -> None:
    if raw.get("quantization_config"):
        raise InputError(f"{name} is a quantized checkpoint; use the unquantized one.")


@contextmanager
def parsing_config(name: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InputError(f"The config of {name} lacks the key {error}.") from error
    except Exception as error:  # transformers' validation has no common base class
        raise InputError(f"The config of {name} is not valid: {first_line(error)}.") from error


def checked_layer_types(name: str, config: Any, supported: Collection[str]) -> set[str]:
    """Those that the config lists, if it lists any."""
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds.difference(supported):
        raise InputError(f"{name} cannot verify a tree: it has layers of the type {min(others)}.")
    return kinds


def context_length(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, one far node changes every node's angles
        return rope["original_max_position_embeddings"]
    length = getattr(config, "max_position_embeddings", None) or DEFAULT_CONTEXT
    # Past this, Doge drops keys, and breaks ties among them by the shape of the pass.
    return min(length, getattr(config, "keep_window_size", length))
