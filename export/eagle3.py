"""The tensors and settings of an EAGLE-3 head, as speculators, SpecForge and EAGLE name them."""

import copy
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.drafters.base import Drafter
from drafthead.drafters.eagle3 import Eagle3
from drafthead.drafters.layers import MAX_LAYERS
from drafthead.drafters.storage.loading import (
    assemble,
    base_spec,
    check_tensors,
    outline,
    reading_config,
)
from drafthead.drafters.storage.saving import CONFIG
from drafthead.errors import InputError, first_line, require_count, require_flag, require_number
from drafthead.models.base import ModelSpec
from drafthead.models.loading.config import FULL, SLIDING
from drafthead.models.native.rope import SCALED

LAYERS_KEY, EMBEDDING = "eagle_aux_hidden_state_layer_ids", "embed_tokens.weight"
FIRST_LAYER = "layers.0."
# Each of our weights of a decoder layer is these of theirs, concatenated along dimension 0.
LAYER_PARTS = {
    "qkv": [f"self_attn.{name}_proj" for name in "qkv"],
    "attention_out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
}
QK_NORMS = {name: [f"self_attn.{name}"] for name in ("q_norm", "k_norm")}
UNUSED = ("verifier_", "t2d")  # the base model's, or implied by d2t
SIZES = ("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
# transformers gets only these keys of the layer's config: from others it builds lists of any size.
LAYER_KEYS = (
    *("hidden_size", "vocab_size", "num_hidden_layers", "rms_norm_eps", "hidden_act", *SIZES),
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
    *("max_position_embeddings", "original_max_position_embeddings"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
)


def _parts(head: Drafter, first_layer: str) -> dict[str, list[str]]:
    """For each of our weights, the names of those of theirs that it is made of."""
    parts = {name: [name] for name in ("fc", "norm", "lm_head")}
    parts["embedding_norm"] = [f"{first_layer}input_layernorm"]
    for i in range(len(head.options.get("windows", [None]))):
        ours, theirs = (f"later_layers.{i - 1}.", f"layers.{i}.") if i else ("", first_layer)
        layer = LAYER_PARTS | {"hidden_norm": ["input_layernorm" if i else "hidden_norm"]}
        layer |= QK_NORMS if head.options.get("qk_norm") else {}
        parts |= {ours + name: [theirs + part for part in layer[name]] for name in layer}
    return {f"{name}.weight": [f"{part}.weight" for part in parts[name]] for name in parts}


def _feature_norms(head: Drafter) -> list[str]:
    parts = head.options["feature_norms"]
    return ["input_norm.weight"] if parts == 1 else [f"fc_norm.{i}.weight" for i in range(parts)]


def their_tensors(head: Drafter, first_layer: str = FIRST_LAYER) -> dict[str, Tensor]:
    ours = head.state_dict()
    theirs = {EMBEDDING: ours["embedding"]} if "embedding" in ours else {}
    for name, parts in _parts(head, first_layer).items():
        theirs |= unfused(ours[name], parts, head.base)
    scale = ours["scale_features.scale"]
    if norms := _feature_norms(head):
        theirs |= dict(zip(norms, scale.chunk(len(norms)), strict=True))
    else:
        theirs["fc.weight"] = theirs["fc.weight"].float() * scale
    return theirs | draft_offsets(head)


def unfused(weight: Tensor, parts: list[str], base: Any) -> dict[str, Tensor]:
    """One of our weights as their `parts`: q, k and v if there are three, or else equal ones."""
    qkv_rows = [heads * base.head_size for heads in (base.heads, base.kv_heads, base.kv_heads)]
    pieces = weight.split(qkv_rows) if len(parts) == 3 else weight.chunk(len(parts))
    return dict(zip(parts, pieces, strict=True))


def draft_offsets(head: Drafter) -> dict[str, Tensor]:
    """`d2t`, if there is a draft vocabulary: the draft id i is the token i + d2t[i]."""
    ids = head.token_ids
    return {} if ids is None else {"d2t": ids - torch.arange(len(ids), device=ids.device)}


def drop_idle_offsets(theirs: dict[str, Tensor], head: Drafter) -> None:
    """A head with the whole vocabulary may still store a `d2t` of zeros."""
    if head.token_ids is None and "d2t" in theirs and not theirs["d2t"].any():
        del theirs["d2t"]


def require(folder: Path, key: str, found: object, *allowed: object) -> None:
    if found not in allowed:
        only = " or ".join(map(repr, allowed))
        raise InputError(f"{folder} has {key} {found!r}; only {only} can be imported.")


def parse_layer(folder: Path, raw: Mapping[str, Any]) -> Any:
    """The config of the head's decoder layers, if they are ones that a drafter here computes."""
    from transformers import LlamaConfig, Qwen3Config

    kind = raw.get("model_type", "llama")
    require(folder, "a layer of model_type", kind, "llama", "qwen3")
    require(folder, "logit_scale", raw.get("logit_scale", 1), 1)
    require_count(f"num_hidden_layers in {folder}", raw.get("num_hidden_layers"), most=MAX_LAYERS)
    known = copy.deepcopy({key: raw[key] for key in LAYER_KEYS if key in raw})
    try:
        layer = (Qwen3Config if kind == "qwen3" else LlamaConfig).from_dict(known)
    except Exception as error:  # transformers' validation has no common base class
        cause = first_line(error.__cause__ or error)  # the outer one names only the field
        raise InputError(f"{folder / CONFIG} is not valid: {cause}.") from error
    rope = dict(layer.rope_parameters or {})
    require(folder, "hidden_act", layer.hidden_act, "silu")
    require(folder, "rope_type", rope.get("rope_type"), "default", *SCALED)
    require(folder, "partial_rotary_factor", rope.get("partial_rotary_factor") or 1, 1)
    for layer_type in getattr(layer, "layer_types", None) or ():
        require(folder, "a layer of the type", layer_type, FULL, SLIDING)
    return layer


def spec_of(layer: Any, name: str | None, num_layers: int | None = None) -> ModelSpec:
    """What a head knows of its base model, with the sizes of its own layer."""
    for key in SIZES:
        require_count(key, getattr(layer, key))
    return base_spec(
        name=name,
        fingerprint=None,
        hidden_size=layer.hidden_size,
        vocab_size=layer.vocab_size,
        num_layers=num_layers,
        heads=layer.num_attention_heads,
        kv_heads=layer.num_key_value_heads,
        head_size=layer.head_dim,
        mlp_size=layer.intermediate_size,
        rope_theta=layer.rope_parameters["rope_theta"],
    )


def layer_options(layer: Any, usual_window: bool = False) -> dict[str, Any]:
    require_number("rms_norm_eps", layer.rms_norm_eps)
    options = {"eps": layer.rms_norm_eps, "qk_norm": layer.model_type == "qwen3"}
    if (rope := layer.rope_parameters)["rope_type"] != "default":
        options["rope_scaling"] = {key: rope[key] for key in rope if key != "rope_theta"}
    kinds, window = getattr(layer, "layer_types", None), getattr(layer, "sliding_window", None)
    if kinds or layer.num_hidden_layers > 1 or not usual_window:
        kinds = kinds or [FULL] * layer.num_hidden_layers
        if SLIDING in kinds and window is not None:
            require_count("sliding_window", window)
        options["windows"] = [window if kind == SLIDING else None for kind in kinds]
    return options


def _options(config: Mapping[str, Any]) -> dict[str, Any]:
    layers = config.get(LAYERS_KEY) or None
    for index in layers or ():
        require_count(f"Each of {LAYERS_KEY}", index, least=0)
    optional = ("fc_norm", "norm_before_fc", "norm_output")
    flags = {key: False if config.get(key) is None else config[key] for key in optional}
    # Required, because speculators and vLLM have opposite defaults.
    flags["norm_before_residual"] = config["norm_before_residual"]
    for key, flag in flags.items():
        require_flag(key, flag)
    if flags["fc_norm"] and flags["norm_before_fc"]:
        raise InputError("fc_norm and norm_before_fc cannot both be true.")
    each = (len(layers) if layers else 3) * flags.pop("fc_norm")
    return {
        "layers": layers and sorted(layers),  # the order in which the engines give them
        "draft_vocab_size": config["draft_vocab_size"],
        "feature_norms": 1 if flags.pop("norm_before_fc") else each,
        **flags,
    }


def read_eagle3(
    folder: Path,
    config: Mapping[str, Any],  # with speculators' keys
    layer_config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    base_name: str | None = None,
    *,
    first_layer: str = FIRST_LAYER,  # the prefix of its tensors
    usual_window: bool = False,  # a config with no `layer_types` means our window, not none
) -> Drafter:
    """No layout has a hash of the base model, so only the sizes can be checked against one."""
    layer = parse_layer(folder, layer_config)
    hidden = layer.hidden_size
    require(folder, "target_hidden_size", config.get("target_hidden_size") or hidden, hidden)
    theirs = {name: tensor for name, tensor in tensors.items() if not name.startswith(UNUSED)}
    if EMBEDDING in theirs and theirs[EMBEDDING].isnan().all():  # speculators' mark of "not loaded"
        del theirs[EMBEDDING]
    own_embedding = EMBEDDING in theirs or bool(config.get("embed_requires_grad"))
    with reading_config(folder):
        base = spec_of(layer, base_name)
        options = _options(config) | layer_options(layer, usual_window)
    build = partial(Eagle3, base, own_embedding=own_embedding, **options)
    shaped = outline(build, folder)
    drop_idle_offsets(theirs, shaped)
    check_tensors(theirs, their_tensors(shaped, first_layer), folder)

    parts = _parts(shaped, first_layer)
    ours = {name: torch.cat([theirs[part] for part in parts[name]]) for name in parts}
    width = ours["fc.weight"].shape[1]
    scales = [theirs[name] for name in _feature_norms(shaped)] or [torch.ones(width)]
    ours |= {"scale_features.scale": torch.cat(scales), "scale_features.shift": torch.zeros(width)}
    if own_embedding:
        ours["embedding"] = theirs[EMBEDDING]
    if "d2t" in theirs:
        ours["token_ids"] = theirs["d2t"] + torch.arange(shaped.vocab_size)
    return assemble(build, ours, folder)
