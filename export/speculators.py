"""EAGLE-3 heads in the format of vllm-project/speculators, which vLLM serves."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.drafters.base import Drafter
from drafthead.drafters.eagle3 import Eagle3
from drafthead.drafters.storage.loading import (
    assemble,
    base_spec,
    check_tensors,
    outline,
    reading_config,
)
from drafthead.drafters.storage.saving import CONFIG
from drafthead.errors import InputError, first_line, require_count, require_flag, require_number
from drafthead.export.writing import cast, check_holds, dtype_name
from drafthead.files import read_json_object, write_json
from drafthead.models.loading.resolve import find_folder
from drafthead.models.loading.weights import WEIGHTS, read_weights, write_file

log = logging.getLogger(__name__)

TYPE_KEY, LAYERS_KEY = "speculators_model_type", "eagle_aux_hidden_state_layer_ids"
# Each of our weights is these of speculators', concatenated along dimension 0.
PARTS = {
    "fc": ["fc"],
    "embedding_norm": ["layers.0.input_layernorm"],
    "hidden_norm": ["layers.0.hidden_norm"],
    "qkv": [f"layers.0.self_attn.{name}_proj" for name in "qkv"],
    "attention_out": ["layers.0.self_attn.o_proj"],
    "mlp_norm": ["layers.0.post_attention_layernorm"],
    "mlp.gate_up": ["layers.0.mlp.gate_proj", "layers.0.mlp.up_proj"],
    "mlp.down": ["layers.0.mlp.down_proj"],
    "norm": ["norm"],
    "lm_head": ["lm_head"],
}
BORROWED = ("embed_tokens.", "verifier_", "t2d")  # the base model's, or implied by d2t
SIZES = ("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
ROPE = ("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings")
# transformers gets only these keys of the layer's config: from others it builds lists of any size.
LAYER_KEYS = ("hidden_size", "vocab_size", "rms_norm_eps", "hidden_act", *SIZES, *ROPE)


def _feature_norms(head: Drafter) -> list[str]:
    parts = head.options["feature_norms"]
    return ["input_norm.weight"] if parts == 1 else [f"fc_norm.{i}.weight" for i in range(parts)]


def _their_tensors(head: Drafter) -> dict[str, Tensor]:
    ours = head.state_dict()
    queries = ours["attention_out.weight"].shape[1]
    qkv_rows = [queries, *[(len(ours["qkv.weight"]) - queries) // 2] * 2]
    theirs: dict[str, Tensor] = {}
    for name, parts in PARTS.items():
        weight = ours[f"{name}.weight"]
        pieces = weight.split(qkv_rows) if name == "qkv" else weight.chunk(len(parts))
        theirs |= {f"{part}.weight": piece for part, piece in zip(parts, pieces, strict=True)}
    scale = ours["scale_features.scale"]
    if norms := _feature_norms(head):
        theirs |= dict(zip(norms, scale.chunk(len(norms)), strict=True))
    else:
        theirs["fc.weight"] = theirs["fc.weight"].float() * scale
    if (ids := head.token_ids) is not None:
        theirs["d2t"] = ids - torch.arange(len(ids), device=ids.device)
    return theirs


def write_head(
    head: Drafter, folder: Path, dtype: torch.dtype | None, model: str, depth: int
) -> None:
    """`model` is the name under which vLLM will load the base model, whose dtype is the default."""
    check_holds("speculators", head)
    require_count("depth", depth)
    base, options = head.base, head.options
    source = find_folder(model, "model")
    verifier = read_json_object(source / CONFIG)
    sizes = {"hidden_size": base.hidden_size, "vocab_size": base.vocab_size}
    for key, size in (sizes | {"num_hidden_layers": base.num_layers}).items():
        if size is not None and verifier.get(key, size) != size:
            raise InputError(f"The head needs {key} {size}, but {model} has {verifier[key]}.")

    # vLLM would borrow the embedding, but speculators can leave a missing one uninitialized.
    weights = read_weights(source)
    tied = weights.get("lm_head.weight") if verifier.get("tie_word_embeddings") else None
    embedding = weights.get("model.embed_tokens.weight", tied)
    if embedding is None:
        raise InputError(f"{model} lacks the tensor model.embed_tokens.weight, which vLLM needs.")
    dtype = dtype or embedding.dtype

    tensors = _their_tensors(head) | {"embed_tokens.weight": embedding}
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
            "model_type": "llama",
            **sizes,
            "num_hidden_layers": 1,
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
        },
    }
    write_json(folder / CONFIG, config)
    write_file(folder / WEIGHTS, {name: cast(name, t, dtype) for name, t in tensors.items()})


def _layer_config(folder: Path, config: Mapping[str, Any]) -> Any:
    """The config of the head's decoder layer, if it is one that `Eagle3` computes."""
    from transformers import LlamaConfig

    def require(key: str, found: object, wanted: object) -> None:
        if found != wanted:
            raise InputError(f"{folder} has {key} {found!r}; only {wanted!r} can be imported.")

    require(TYPE_KEY, config[TYPE_KEY], "eagle3")
    if not isinstance(raw := config.get("transformer_layer_config"), dict):
        raise InputError(f"{folder / CONFIG} lacks the key 'transformer_layer_config'.")
    require("a layer of model_type", raw.get("model_type", "llama"), "llama")
    require("num_hidden_layers", raw.get("num_hidden_layers"), 1)
    try:
        layer = LlamaConfig.from_dict({key: raw[key] for key in LAYER_KEYS if key in raw})
    except Exception as error:  # transformers' validation has no common base class
        cause = first_line(error.__cause__ or error)  # the outer one names only the field
        raise InputError(f"{folder / CONFIG} is not valid: {cause}.") from error
    require("hidden_act", layer.hidden_act, "silu")
    require("rope_type", dict(layer.rope_parameters or {}).get("rope_type", "default"), "default")
    hidden = layer.hidden_size
    require("target_hidden_size", config.get("target_hidden_size") or hidden, hidden)
    require("embed_requires_grad", config.get("embed_requires_grad", False), False)
    if raw.get("sliding_window") and "sliding_attention" in str(raw.get("layer_types")):
        log.warning(
            "%s was trained to see the last %s tokens; here it sees all, and may draft worse on "
            "longer texts.",
            folder,
            raw["sliding_window"],
        )
    return layer


def _options(config: Mapping[str, Any], eps: float) -> dict[str, Any]:
    layers = config.get(LAYERS_KEY) or None
    for index in layers or ():
        require_count(f"Each of {LAYERS_KEY}", index, least=0)
    optional = ("fc_norm", "norm_before_fc", "norm_output")
    flags = {key: False if config.get(key) is None else config[key] for key in optional}
    # Required, because speculators and vLLM have opposite defaults.
    flags["norm_before_residual"] = config["norm_before_residual"]
    for key, flag in flags.items():
        require_flag(key, flag)
    require_number("rms_norm_eps", eps)
    each = (len(layers) if layers else 3) * flags.pop("fc_norm")
    return {
        "layers": layers and sorted(layers),  # the order in which vLLM gives them
        "draft_vocab_size": config["draft_vocab_size"],
        "eps": eps,
        "feature_norms": 1 if flags.pop("norm_before_fc") else each,
        **flags,
    }


def is_head(config: Mapping[str, Any]) -> bool:
    return TYPE_KEY in config


def read_head(folder: Path, config: Mapping[str, Any]) -> Drafter:
    """The format has no hash of the base model, so only the sizes can be checked against one."""
    layer = _layer_config(folder, config)
    with reading_config(folder):
        for key in SIZES:
            require_count(key, getattr(layer, key))
        base = base_spec(
            name=config["speculators_config"]["verifier"]["name_or_path"],
            fingerprint=None,
            hidden_size=layer.hidden_size,
            vocab_size=layer.vocab_size,
            heads=layer.num_attention_heads,
            kv_heads=layer.num_key_value_heads,
            head_size=layer.head_dim,
            mlp_size=layer.intermediate_size,
            rope_theta=layer.rope_parameters["rope_theta"],
        )
        build = partial(Eagle3, base, **_options(config, layer.rms_norm_eps))
    shaped = outline(build, folder)
    theirs = {n: t for n, t in read_weights(folder).items() if not n.startswith(BORROWED)}
    if shaped.token_ids is None:
        theirs.pop("d2t", None)
    check_tensors(theirs, _their_tensors(shaped), folder)

    ours = {
        f"{name}.weight": torch.cat([theirs[f"{part}.weight"] for part in parts])
        for name, parts in PARTS.items()
    }
    width = ours["fc.weight"].shape[1]
    scales = [theirs[name] for name in _feature_norms(shaped)] or [torch.ones(width)]
    ours |= {"scale_features.scale": torch.cat(scales), "scale_features.shift": torch.zeros(width)}
    if "d2t" in theirs:
        ours["token_ids"] = theirs["d2t"] + torch.arange(shaped.vocab_size)
    return assemble(build, ours, folder)
