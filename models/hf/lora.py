"""Merging a LoRA into a transformers model through peft: from its folder, or as a `PeftModel`."""

import copy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from drafthead.errors import InputError
from drafthead.files import read_json_object
from drafthead.models.loading.config import bad_checkpoint
from drafthead.models.loading.resolve import LORA_CONFIG, LORA_WEIGHTS
from drafthead.models.loading.weights import fingerprint, read_file

UNMERGEABLE = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config")


def is_peft_model(module: Any) -> bool:
    return "peft" in sys.modules and isinstance(module, sys.modules["peft"].PeftModel)


def read_lora(name: str, folder: Path) -> dict[str, Tensor]:
    """Its tensors. This refuses what it can before the base model is loaded."""
    _check_config(name, read_json_object(folder / LORA_CONFIG))
    if not (folder / LORA_WEIGHTS).exists():
        raise InputError(f"{name} has no {LORA_WEIGHTS}, and pickled weights are never loaded.")
    try:
        import peft  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"{name} is a LoRA, which needs peft; install it with: pip install 'drafthead[peft]'."
        ) from error
    return read_file(folder / LORA_WEIGHTS)


def merge_folder(
    name: str, module: Any, folder: Path, tensors: Mapping[str, Tensor], base_fingerprint: str
) -> tuple[Any, str]:
    """`module` with the LoRA merged into it, and its fingerprint."""
    from peft import LoraConfig, PeftModel

    failure = f"peft cannot load {name} onto its base model"
    # peft first draws random weights, which must not shift a seeded run.
    with bad_checkpoint(failure, RuntimeError), torch.random.fork_rng([]):
        _resize_vocabulary(module, tensors)
        config: Any = LoraConfig.from_pretrained(str(folder))
        model = PeftModel(module, config)
        report = model.load_adapter(str(folder), "default", torch_device="cpu")
    if report.missing_keys:  # peft would only warn
        raise InputError(f"{name} lacks the tensor {min(report.missing_keys)}.")
    if report.unexpected_keys:
        raise InputError(
            f"{name} has the tensor {min(report.unexpected_keys)}, unknown to its base model."
        )
    return _merge(name, model, tensors, base_fingerprint)


def merge_copy(name: str, model: Any, base_fingerprint: str) -> tuple[Any, str]:
    """A merged copy of a `PeftModel`, which shares the frozen weights that have no LoRA."""
    from peft import get_peft_model_state_dict
    from peft.tuners.tuners_utils import BaseTunerLayer

    for adapter in model.active_adapters:
        _check_config(name, model.peft_config[adapter].to_dict())
    if getattr(model, "is_quantized", False):
        raise InputError(
            f"Merging would round the LoRA of {name} to its quantized weights, so save the LoRA "
            "and pass its folder."
        )
    if model.get_model_status().enabled is not True:
        raise InputError(f"The LoRA of {name} is disabled, so enable it or pass the base model.")
    # What `save_pretrained` would store, so that the folder gets the same fingerprint
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    with_tables = any(isinstance(table, BaseTunerLayer) for table in tables)
    tensors = {
        "+" * index + key: tensor
        for index, adapter in enumerate(model.active_adapters)
        for key, tensor in get_peft_model_state_dict(
            model, adapter_name=adapter, save_embedding_layers=with_tables
        ).items()
    }
    shared = {id(p): Parameter(p.data, False) for p in model.parameters() if not p.requires_grad}
    return _merge(name, copy.deepcopy(model, shared), tensors, base_fingerprint)


def base_weights(model: Any) -> dict[str, Tensor]:
    """The base model's tensors within a `PeftModel`, under the names that they had before."""
    added = (".lora_", ".modules_to_save.", ".token_adapter.")
    return {
        key.replace(".base_layer", "").replace(".original_module", ""): tensor
        for key, tensor in model.get_base_model().state_dict().items()
        if not any(part in key for part in added)
    }


def _check_config(name: str, settings: Mapping[str, Any]) -> None:
    for key, allowed in (("peft_type", ("LORA",)), ("task_type", ("CAUSAL_LM", None))):
        if (value := settings.get(key)) not in allowed:
            found = getattr(value, "value", value)  # of an enum
            raise InputError(f"{name} has the {key} {found}; only {allowed[0]} can be merged.")
    for key in UNMERGEABLE:
        if settings.get(key):
            raise InputError(f"{name} sets {key}, so it cannot be merged into its base model.")


def _resize_vocabulary(module: Any, tensors: Mapping[str, Tensor]) -> None:
    """A fine-tune that adds tokens stores the whole embedding."""
    table = module.get_input_embeddings()
    path = next(key for key, part in module.named_modules() if part is table)
    for key, tensor in tensors.items():
        if key.replace(".base_layer", "") == f"base_model.model.{path}.weight":
            module.resize_token_embeddings(len(tensor), mean_resizing=False)


def _merge(
    name: str, model: Any, tensors: Mapping[str, Tensor], base_fingerprint: str
) -> tuple[Any, str]:
    """The fingerprint is of the LoRA itself, since rounding can hide it in the merged weights."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    if any(weight.is_meta for weight in model.parameters()):
        raise InputError(f"The LoRA of {name} cannot be merged into offloaded weights.")
    scales = []
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            scaling = getattr(layer, "scaling", {})
            scales += [float(scaling[each]) for each in layer.active_adapters if each in scaling]
            # peft merges in place, which would also change a tied matrix, or the caller's.
            base: Any = layer.get_base_layer()
            for key, weight in list(base.named_parameters(recurse=False)):
                setattr(base, key, Parameter(weight.detach().clone(), False))
    identity = fingerprint(tensors, salt=f"{base_fingerprint}{scales}")
    with bad_checkpoint(f"peft cannot merge {name}", RuntimeError):
        return model.merge_and_unload(safe_merge=True), identity
