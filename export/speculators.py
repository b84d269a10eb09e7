"""The format of vllm-project/speculators, which vLLM serves, and EAGLE-3 heads in it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.drafters.base import Drafter
from drafthead.drafters.storage.loading import reading_config
from drafthead.drafters.storage.saving import CONFIG, kind_of
from drafthead.errors import InputError, require_count
from drafthead.export.base_weights import read_verifier
from drafthead.export.eagle3 import EMBEDDING, LAYERS_KEY, read_eagle3, require, their_tensors
from drafthead.export.writing import HOLDS, cast, check_holds, dtype_name
from drafthead.files import write_json
from drafthead.models.loading.config import FULL, SLIDING
from drafthead.models.loading.weights import WEIGHTS, read_weights, write_file

TYPE_KEY = "speculators_model_type"


def verifier_of(head: Drafter, model: str) -> tuple[dict[str, Any], Tensor]:
    """The config and the embedding of a base model that has the head's sizes."""
    base, (verifier, embedding) = head.base, read_verifier(model)
    sizes = {"hidden_size": base.hidden_size, "vocab_size": base.vocab_size}
    for key, size in (sizes | {"num_hidden_layers": base.num_layers}).items():
        if size is not None and verifier.get(key, size) != size:
            raise InputError(f"The head needs {key} {size}, but {model} has {verifier[key]}.")
    return verifier, embedding


def sort_for_vllm(head: Drafter, tensors: dict[str, Tensor]) -> list[int] | None:
    """Put `fc`'s columns and the draft vocabulary's rows in order. Returns the layers read."""
    base, options = head.base, head.options
    layers = options["layers"] and sorted(set(options["layers"]))
    if layers != options["layers"]:  # vLLM gives each layer once, from the lowest up
        if options.get("feature_norms"):
            raise InputError("A head that norms its features must read its layers in order.")
        blocks = tensors["fc.weight"].unflatten(1, (-1, base.hidden_size))
        read = torch.tensor(options["layers"])
        tensors["fc.weight"] = torch.cat([blocks[:, read == i].sum(1) for i in layers], dim=1)
    if head.token_ids is not None:  # t2d is a mask, so the rows go in the order of their tokens
        ids, order = head.token_ids.cpu().sort()
        for name in tensors.keys() & {"lm_head.weight", "markov_head.markov_w2.weight"}:
            tensors[name] = tensors[name][order]
        tensors["d2t"] = ids - torch.arange(len(ids))
        tensors["t2d"] = torch.isin(torch.arange(base.vocab_size), ids)
    return layers


def shared_config(
    head: Drafter, model: str, verifier: Mapping[str, Any], depth: int, **layer: Any
) -> dict[str, Any]:
    """The keys that every kind of head has. `layer` goes into its layers' config."""
    base, kind = head.base, kind_of(head)
    return {
        TYPE_KEY: kind,
        "draft_vocab_size": head.vocab_size,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": depth}],
            "verifier": {
                "name_or_path": model,
                "architectures": verifier.get("architectures") or [],
            },
        },
        "transformer_layer_config": {
            "hidden_size": base.hidden_size,
            "vocab_size": base.vocab_size,
            "num_attention_heads": base.heads,
            "num_key_value_heads": base.kv_heads,
            "head_dim": base.head_size,
            "intermediate_size": base.mlp_size,
            "hidden_act": "silu",
            "rms_norm_eps": head.options["eps"],
            "rope_theta": base.rope_theta,  # the spelling that transformers 4 and 5 both read
            "max_position_embeddings": verifier.get("max_position_embeddings", 131072),
            "tie_word_embeddings": False,
            **layer,
        },
    }


def write_files(
    folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor], dtype: torch.dtype
) -> None:
    write_json(folder / CONFIG, {**config, "dtype": dtype_name(dtype)})
    write_file(folder / WEIGHTS, {name: cast(name, t, dtype) for name, t in tensors.items()})


def write_head(
    head: Drafter, folder: Path, dtype: torch.dtype | None, model: str, depth: int
) -> None:
    """An EAGLE-3 head. vLLM will load the base model as `model`, whose dtype is the default."""
    check_holds("speculators", head)
    require_count("depth", depth)
    options, (verifier, embedding) = head.options, verifier_of(head, model)
    # vLLM would borrow the embedding, but speculators can leave a missing one uninitialized.
    tensors = {EMBEDDING: embedding} | their_tensors(head)
    layers = sort_for_vllm(head, tensors)
    layer = {
        "model_type": "qwen3" if options.get("qk_norm") else "llama",
        "num_hidden_layers": len(options.get("windows", [None])),
        "num_aux_hidden_states": len(head.layers if layers is None else layers),  # for vLLM
        **layer_settings(options.get("rope_scaling"), options.get("windows")),
    }
    config = {
        "architectures": ["Eagle3DraftModel"],
        LAYERS_KEY: layers,
        "norm_before_fc": options["feature_norms"] == 1,
        "fc_norm": options["feature_norms"] > 1,
        "norm_before_residual": options["norm_before_residual"],
        "norm_output": options["norm_output"],
        **shared_config(head, model, verifier, depth, **layer),
    }
    write_files(folder, config, tensors, dtype or embedding.dtype)


def layer_settings(rope_scaling: object, windows: list[int | None] | None) -> dict[str, Any]:
    settings: dict[str, Any] = {"rope_scaling": rope_scaling} if rope_scaling else {}
    if windows:
        settings["layer_types"] = [SLIDING if window else FULL for window in windows]
        if len(sizes := {window for window in windows if window}) > 1:
            raise InputError(f"The speculators format has one sliding window, not {windows}.")
        settings |= {"use_sliding_window": bool(sizes), "sliding_window": max(sizes, default=None)}
    return settings


def is_head(config: Mapping[str, Any]) -> bool:
    return TYPE_KEY in config


def read_head(folder: Path, config: Mapping[str, Any]) -> Drafter:
    require(folder, TYPE_KEY, config[TYPE_KEY], *HOLDS["speculators"])  # the rest: block_reader
    if not isinstance(layer := config.get("transformer_layer_config"), dict):
        raise InputError(f"{folder / CONFIG} lacks the key 'transformer_layer_config'.")
    with reading_config(folder):
        name = config["speculators_config"]["verifier"]["name_or_path"]
    # Our exports of heads trained here name no window, and get the one that they were trained with.
    is_ours = "speculators_version" not in config and "num_aux_hidden_states" in layer
    return read_eagle3(folder, config, layer, read_weights(folder), name, usual_window=is_ours)
