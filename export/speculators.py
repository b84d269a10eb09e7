"""EAGLE-3 heads in the format of vllm-project/speculators, which vLLM serves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from drafthead.drafters.base import Drafter
from drafthead.drafters.storage.loading import reading_config
from drafthead.drafters.storage.saving import CONFIG
from drafthead.errors import InputError, require_count
from drafthead.export.base_weights import read_verifier
from drafthead.export.eagle3 import EMBEDDING, LAYERS_KEY, read_eagle3, require, their_tensors
from drafthead.export.writing import cast, check_holds, dtype_name
from drafthead.files import write_json
from drafthead.models.loading.config import FULL, SLIDING
from drafthead.models.loading.weights import WEIGHTS, read_weights, write_file

TYPE_KEY = "speculators_model_type"


def write_head(
    head: Drafter, folder: Path, dtype: torch.dtype | None, model: str, depth: int
) -> None:
    """`model` is the name under which vLLM will load the base model, whose dtype is the default."""
    check_holds("speculators", head)
    require_count("depth", depth)
    base, options = head.base, head.options
    # vLLM would borrow the embedding, but speculators can leave a missing one uninitialized.
    verifier, embedding = read_verifier(model)
    sizes = {"hidden_size": base.hidden_size, "vocab_size": base.vocab_size}
    for key, size in (sizes | {"num_hidden_layers": base.num_layers}).items():
        if size is not None and verifier.get(key, size) != size:
            raise InputError(f"The head needs {key} {size}, but {model} has {verifier[key]}.")
    dtype = dtype or embedding.dtype

    tensors = {EMBEDDING: embedding} | their_tensors(head)
    layers = options["layers"] and sorted(set(options["layers"]))
    if layers != options["layers"]:  # vLLM gives each layer once, from the lowest up
        if options["feature_norms"]:
            raise InputError("A head that norms its features must read its layers in order.")
        blocks = tensors["fc.weight"].unflatten(1, (-1, base.hidden_size))
        read = torch.tensor(options["layers"])
        tensors["fc.weight"] = torch.cat([blocks[:, read == i].sum(1) for i in layers], dim=1)
    if head.token_ids is not None:  # t2d is a mask, so the rows go in the order of their tokens
        ids, order = head.token_ids.cpu().sort()
        tensors["lm_head.weight"] = tensors["lm_head.weight"][order]
        tensors["d2t"] = ids - torch.arange(len(ids))
        tensors["t2d"] = torch.isin(torch.arange(base.vocab_size), ids)

    config = {
        "architectures": ["Eagle3DraftModel"],
        "dtype": dtype_name(dtype),
        TYPE_KEY: "eagle3",
        LAYERS_KEY: layers,
        "draft_vocab_size": head.vocab_size,
        "norm_before_fc": options["feature_norms"] == 1,
        "fc_norm": options["feature_norms"] > 1,
        "norm_before_residual": options["norm_before_residual"],
        "norm_output": options["norm_output"],
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": depth}],
            "verifier": {
                "name_or_path": model,
                "architectures": verifier.get("architectures") or [],
            },
        },
        "transformer_layer_config": {
            "model_type": "qwen3" if options.get("qk_norm") else "llama",
            **sizes,
            "num_hidden_layers": len(options.get("windows", [None])),
            "num_attention_heads": base.heads,
            "num_key_value_heads": base.kv_heads,
            "head_dim": base.head_size,
            "intermediate_size": base.mlp_size,
            "hidden_act": "silu",
            "rms_norm_eps": options["eps"],
            "rope_theta": base.rope_theta,  # the spelling that transformers 4 and 5 both read
            "max_position_embeddings": verifier.get("max_position_embeddings", 131072),
            "tie_word_embeddings": False,
            "num_aux_hidden_states": len(head.layers if layers is None else layers),  # for vLLM
            **_imported_settings(options),
        },
    }
    write_json(folder / CONFIG, config)
    write_file(folder / WEIGHTS, {name: cast(name, t, dtype) for name, t in tensors.items()})


def _imported_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of the layer's config that a head trained here does not need."""
    settings = {"rope_scaling": options["rope_scaling"]} if "rope_scaling" in options else {}
    if windows := options.get("windows"):
        settings["layer_types"] = [SLIDING if window else FULL for window in windows]
        if len(sizes := set(windows) - {None}) > 1:
            raise InputError(f"The speculators format has one sliding window, not {windows}.")
        settings |= {"use_sliding_window": bool(sizes), "sliding_window": max(sizes, default=None)}
    return settings


def is_head(config: Mapping[str, Any]) -> bool:
    return TYPE_KEY in config


def read_head(folder: Path, config: Mapping[str, Any]) -> Drafter:
    require(folder, TYPE_KEY, config[TYPE_KEY], "eagle3")
    if not isinstance(layer := config.get("transformer_layer_config"), dict):
        raise InputError(f"{folder / CONFIG} lacks the key 'transformer_layer_config'.")
    with reading_config(folder):
        name = config["speculators_config"]["verifier"]["name_or_path"]
    # Our exports of heads trained here name no window, and get the one that they were trained with.
    is_ours = "speculators_version" not in config and "num_aux_hidden_states" in layer
    return read_eagle3(folder, config, layer, read_weights(folder), name, usual_window=is_ours)
