"""Loading a transformers model from a checkpoint, and taking one that the user holds."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.errors import InputError
from drafthead.models.hf import lora
from drafthead.models.hf.adapter import Adapter
from drafthead.models.hf.capture import check_and_configure
from drafthead.models.hf.quantized import check_all_applied, dequantizing
from drafthead.models.loading.config import bad_checkpoint, parsing_config
from drafthead.models.loading.files import ModelFiles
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
    files: ModelFiles, dtype: torch.dtype, device: torch.device, device_map: str | None
) -> Adapter:
    name, (module, identity) = files.name, load_module(files, dtype, device_map or device)
    with bad_checkpoint(f"{name} cannot verify a tree, since its code fails on one", *MODEL_ERRORS):
        model = Adapter(name, module, identity, device)
        check_and_configure(model)
    return model


def adapt(name: str, module: Any, folder: Path | None, device: torch.device) -> Adapter:
    """Catches nothing, since a model that the user holds may run the user's own code."""
    if lora.is_peft_model(module):
        identity = _fingerprint(module.get_base_model(), lora.base_weights(module), folder)
        module, identity = lora.merge_copy(name, module, identity)
    else:
        has_lora = getattr(module, "peft_config", None)  # from transformers' `load_adapter`
        identity = _fingerprint(module, module.state_dict(), None if has_lora else folder)
    model = Adapter(name, module, identity, device)
    check_and_configure(model)
    return model


def load_module(
    files: ModelFiles, dtype: torch.dtype | str, placement: torch.device | str
) -> tuple[Any, str]:
    """The model, dequantized and with its LoRA merged, and its fingerprint.

    `placement` is a device, or the name of a way to shard the model, such as "auto".
    """
    added = lora.read_lora(files.name, files.lora) if files.lora else {}
    config = files.config()
    stored = read_weights(files.folder)  # which names a missing, damaged or pickled file
    if files.quantization:
        with parsing_config(files.name):
            config.quantization_config = dequantizing(files.name, files.quantization, stored)
    is_whole = any(".language_model." in key for key in added)  # a LoRA of the whole vision model
    module = _from_pretrained(files, config, dtype, placement, is_whole)
    if files.quantization:  # the dequantized weights depend on the dtype
        identity = fingerprint(stored)
    else:
        has_lora = getattr(module, "peft_config", None)
        identity = _fingerprint(module, module.state_dict(), None if has_lora else files.folder)
    if files.lora:
        return lora.merge_folder(files.name, module, files.lora, added, identity)
    return module, identity


def _from_pretrained(
    files: ModelFiles,
    config: Any,
    dtype: torch.dtype | str,
    placement: torch.device | str,
    is_whole: bool,
) -> Any:
    import transformers

    name, kind = files.name, type(config)
    is_vision = kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto: Any = transformers.AutoModelForCausalLM
    if is_vision and (is_whole or kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        auto = transformers.AutoModelForImageTextToText
    # transformers' sdpa leaves out the soft cap on attention scores.
    is_capped = (files.raw.get("text_config") or files.raw).get("attn_logit_softcapping")
    with bad_checkpoint(f"transformers cannot load {name} as a causal model", *MODEL_ERRORS):
        module, report = auto.from_pretrained(
            files.folder,
            config=config,
            dtype=dtype,
            device_map=placement,
            attn_implementation="eager" if is_capped else None,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        if getattr(module, "is_quantized", False):
            module = module.dequantize(module.dtype)
    check_shapes({}, dict.fromkeys(report["missing_keys"], ()), name)  # they would be random
    if misshapen := sorted(key for key, *_ in report["mismatched_keys"]):
        raise InputError(f"The tensor {misshapen[0]} in {name} does not have its config's shape.")
    if files.quantization:
        check_all_applied(name, report["unexpected_keys"])
        for weight in module.parameters():  # transformers 5.17 unpacks MXFP4 to bf16 in any model
            if weight.dtype == torch.bfloat16:
                weight.data = weight.data.to(module.dtype)
    return module


def _fingerprint(module: Any, weights: Mapping[str, Tensor], folder: Path | None) -> str:
    """The checkpoint's, unless the weights have changed: transformers renames and merges some."""
    own = {key: t for key, t in weights.items() if not t.is_meta}
    tensors: Mapping[str, Tensor] = own
    if folder:
        with suppress(InputError):
            stored = read_weights(folder)
            tensors = stored if _same_weights(own, stored, module.base_model_prefix) else own
    table = module.get_input_embeddings()
    embedding = next(f"{key}.weight" for key, part in module.named_modules() if part is table)
    is_tied = getattr(module.config, "tie_word_embeddings", False) and OUTPUT in tensors
    return fingerprint(without_redundant(tensors, embedding, is_tied))


def _same_weights(own: Mapping[str, Tensor], stored: Mapping[str, Tensor], prefix: str) -> bool:
    def bare(key: str) -> str:  # a vision model nests its parts otherwise than its files do
        wrappers = (prefix, "model", "language_model")
        return ".".join(part for part in key.split(".") if part not in wrappers)

    by_bare_name = {bare(key): tensor for key, tensor in stored.items()}
    for key, tensor in own.items():
        original = stored.get(key, by_bare_name.get(bare(key)))
        if original is not None and tensor.dtype.is_floating_point:
            ours, theirs = sample_of(tensor).cpu(), sample_of(original).to(tensor.dtype)
            if not torch.equal(ours.float(), theirs.float()):
                return False
    return True
