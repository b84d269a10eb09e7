"""Reading a config.json: the checks that native models and the adapter share."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from drafthead.errors import InputError, first_line

FULL, SLIDING = "full_attention", "sliding_attention"  # transformers' names for types of layer
CHUNKED, LINEAR = "chunked_attention", "linear_attention"
DEFAULT_CONTEXT = 1 << 17  # of a model whose config names none
# What transformers raises on a malformed file, or on one that needs another package
FILE_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    OSError,
    ImportError,
)


def family_of(raw: Mapping[str, Any]) -> Any:
    is_cogvlm = raw.get("architectures") == ["CogVLMForCausalLM"]  # it has no model_type
    return "cogvlm" if is_cogvlm else raw.get("model_type")


@contextmanager
def bad_checkpoint(failure: str, *others: type[Exception]) -> Iterator[None]:
    """Report what transformers raises on a checkpoint's files as an `InputError`.

    It has no error class of its own, and lets built-in ones escape. Run no user's code within.
    """
    from huggingface_hub.errors import StrictDataclassError

    expected: tuple[type[Exception], ...] = (StrictDataclassError, *FILE_ERRORS, *others)
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except KeyError as error:
        raise InputError(f"{failure}: it lacks the key {error}.") from error
    except expected as error:
        raise InputError(f"{failure}: {first_line(error)}.") from error


def parsing_config(name: str) -> AbstractContextManager[None]:
    return bad_checkpoint(f"The config of {name} is not valid")


def checked_layer_types(name: str, config: Any, supported: Collection[str]) -> set[str]:
    """Those that the config lists, if it lists any."""
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds.difference(supported):
        advice = "; of those, Qwen3.5 and Qwen3-Next run when named, without device_map"
        raise InputError(
            f"{name} cannot verify a tree: it has layers of the type {min(others)}"
            f"{advice * (min(others) == LINEAR)}."
        )
    return kinds


def context_length(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, one far node changes every node's angles
        return rope["original_max_position_embeddings"]
    length = getattr(config, "max_position_embeddings", None) or DEFAULT_CONTEXT
    # Past this, Doge drops keys, and which of tied keys it drops depends on the pass's shape.
    return min(length, getattr(config, "keep_window_size", length))
