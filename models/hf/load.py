"""Wrapping a transformers model in the adapter: from a checkpoint, or as the user holds it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.errors import InputError
from drafthead.models.hf.adapter import Adapter
from drafthead.models.hf.self_check import check_tree
from drafthead.models.loading.config import bad_checkpoint
from drafthead.models.loading.weights import (
    OUTPUT,
    check_shapes,
    fingerprint,
    read_weights,
    sample_of,
    without_redundant,
)

MODEL_ERRORS = (RuntimeError, AssertionError)  # from torch, in a model's code


def load_adapter(
    name: str,
    folder: Path,
    raw: Mapping[str, Any],
    dtype: torch.dtype,
    device: torch.device,
    device_map: str | None,
) -> Adapter:
    module = _load_module(name, folder, raw, dtype, device_map or device)
    with bad_checkpoint(f"{name} cannot verify a tree, since its code fails on one", *MODEL_ERRORS):
        return adapt(name, module, folder, device)


def adapt(name: str, module: Any, folder: Path | None, device: torch.device) -> Adapter:
    """Catches nothing, since a model that the user holds may run the user's own code."""
    model = Adapter(name, module, _fingerprint(module, folder), device)
    check_tree(model)
    return model


def _load_module(
    name: str,
    folder: Path,
    raw: Mapping[str, Any],
    dtype: torch.dtype,
    placement: torch.device | str,
) -> Any:
    """`placement` is a device, or the name of a way to shard the model, such as "auto"."""
    from transformers import CONFIG_MAPPING, AutoModelForCausalLM

    if not isinstance(kind := raw.get("model_type"), str) or kind not in CONFIG_MAPPING:
        raise InputError(
            f"{name} has the model_type {kind!r}, which transformers does not know, and a "
            "checkpoint's own code is never run."
        )
    read_weights(folder)  # which names a missing, damaged or pickled file
    # transformers' sdpa leaves out the soft cap on attention scores.
    is_capped = (raw.get("text_config") or raw).get("attn_logit_softcapping")
    with bad_checkpoint(f"transformers cannot load {name} as a causal model", *MODEL_ERRORS):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            device_map=placement,
            attn_implementation="eager" if is_capped else None,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    module, report = loaded
    check_shapes({}, dict.fromkeys(report["missing_keys"], ()), name)  # they would be random
    if misshapen := sorted(key for key, *_ in report["mismatched_keys"]):
        raise InputError(f"The tensor {misshapen[0]} in {name} does not have its config's shape.")
    return module


def _fingerprint(module: Any, folder: Path | None) -> str:
    """The checkpoint's, unless the weights have changed: transformers renames and merges some."""
    own = {key: t for key, t in module.state_dict().items() if not t.is_meta}
    tensors: Mapping[str, Tensor] = own
    if folder and not getattr(module, "peft_config", None):
        with suppress(InputError):
            stored = read_weights(folder)
            tensors = stored if _same_weights(own, stored, f"{module.base_model_prefix}.") else own
    table = module.get_input_embeddings()
    embedding = next(f"{key}.weight" for key, part in module.named_modules() if part is table)
    is_tied = getattr(module.config, "tie_word_embeddings", False) and OUTPUT in tensors
    return fingerprint(without_redundant(tensors, embedding, is_tied))


def _same_weights(own: Mapping[str, Tensor], stored: Mapping[str, Tensor], prefix: str) -> bool:
    for key, tensor in own.items():
        original = stored.get(key, stored.get(key.removeprefix(prefix)))
        if original is not None and tensor.dtype.is_floating_point:
            ours, theirs = sample_of(tensor).cpu(), sample_of(original).to(tensor.dtype)
            if not torch.equal(ours.float(), theirs.float()):
                return False
    return True
