"""Reading block drafters, in speculators' layout and in their authors', whose config is flat."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from drafthead.drafters.base import Drafter
from drafthead.drafters.dflash import DFlash, spread_outputs
from drafthead.drafters.dflash2 import DFlash2
from drafthead.drafters.dspark import DSpark
from drafthead.drafters.dspine import DSpine
from drafthead.drafters.storage.loading import assemble, check_tensors, outline, reading_config
from drafthead.errors import InputError, require_count, require_flag, require_number
from drafthead.export import dspine_bridge
from drafthead.export.block_tensors import ALIASES, OUTPUT, our_tensors, their_tensors
from drafthead.export.eagle3 import (
    EMBEDDING,
    UNUSED,
    drop_idle_offsets,
    layer_options,
    parse_layer,
    require,
    spec_of,
)
from drafthead.export.speculators import TYPE_KEY
from drafthead.models.loading.config import SLIDING
from drafthead.models.loading.weights import read_weights

LAYERS_KEY = "aux_hidden_state_layer_ids"
CLASSES = {"dflash": DFlash, "dspark": DSpark, "dflash2": DFlash2, "dspine": DSpine}
ARCHITECTURES = {
    "DFlashDraftModel": "dflash",
    "Qwen3DSparkModel": "dspark",
    "DSparkDraftModel": "dspark",
    "DFlash2DraftModel": "dflash2",
    "DSpineDraftModel": "dspine",
}
# The options of each kind, which have the names of speculators' keys
OWN_KEYS: dict[str, tuple[str, ...]] = {
    "dflash": (),
    "dspark": ("markov_rank", "enable_confidence_head", "confidence_head_with_markov"),
    "dflash2": ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
    "dspine": ("transfer_dim", "message_dim", "transition_top_k"),
}
SPECFORGE_DSPINE = ("transfer_rank", "message_size", "top_k")  # the same three
# Settings that would change the drafts, with the value that changes nothing
NEUTRAL = {
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "attention_bias": False,
    "attention_mode": "gqa",
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "use_swa": False,
    "use_aux_hidden_state": True,
    "is_neox_style": True,
    "markov_head_type": "vanilla",
}
# What else a `dflash_config` may hold
KNOWN = (
    *("block_size", "mask_token_id", "target_layer_ids", "sample_from_anchor", "causal"),
    *("num_target_layers", "projector_type", "confidence_head_alpha", "transfer_space_eps"),
)


def _kind(config: Mapping[str, Any]) -> str | None:
    if TYPE_KEY in config:
        return config[TYPE_KEY] if config[TYPE_KEY] in list(CLASSES) else None
    names = config.get("architectures")
    return ARCHITECTURES.get(str(names[0])) if names and isinstance(names, list) else None


def is_head(config: Mapping[str, Any]) -> bool:
    return _kind(config) is not None


def _from_speculators(config: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """The layer's keys and the head's together. Without a key, speculators' default holds."""
    for index in (layers := config[LAYERS_KEY]):
        require_count(f"Each of {LAYERS_KEY}", index, least=0)
    both_ways = config.get("sliding_window_non_causal", kind == "dflash2")
    require_flag("sliding_window_non_causal", both_ways)
    if kind == "dspark" and "sample_from_anchor" not in config:
        raise KeyError("sample_from_anchor")  # speculators and vLLM have opposite defaults
    return {
        **config["transformer_layer_config"],
        **config,
        "model_type": config["transformer_layer_config"].get("model_type", "qwen3"),
        "name": config["speculators_config"]["verifier"]["name_or_path"],
        "layers": sorted(layers),  # the order in which vLLM gives them
        "causal": True if kind == "dspine" else False if both_ways else None,
    }


def _from_authors(folder: Path, config: Mapping[str, Any], kind: str) -> tuple[str, dict[str, Any]]:
    """The same for z-lab, DeepSpec, SpecForge and Tencent, and the kind that the keys show."""
    own = {**(config.get("dflash_config") or {}), **(config.get("dspark_config") or {})}
    if dspine_bridge.BRIDGE in own:
        kind, own = "dspine", dspine_bridge.plain_settings(folder, config)
    require(folder, "projector_type", own.get("projector_type"), None, "dspark")
    kind = own.get("projector_type") or kind
    if unknown := own.keys() - {*KNOWN, *NEUTRAL, *OWN_KEYS[kind]}:
        raise InputError(f"{folder} has the setting {min(unknown)}, which cannot be imported.")
    if spine := config.get("dspine_config"):
        own |= {
            key: spine[old] for key, old in zip(OWN_KEYS["dspine"], SPECFORGE_DSPINE, strict=True)
        }
    settings = {"block_size": 16, "sample_from_anchor": kind == "dspark", **config, **own}
    if (outputs := settings.get("target_layer_ids")) is None:
        outputs = spread_outputs(settings["num_target_layers"], settings["num_hidden_layers"])
    for index in outputs:
        require_count("Each of target_layer_ids", index, least=-1)
    causal = config.get("is_causal")
    causal = own.get("causal", True if kind == "dspine" else None) if causal is None else causal
    return kind, settings | {"name": None, "layers": [i + 1 for i in outputs], "causal": causal}


def _backbone(folder: Path, settings: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The layers' config, and the options that all kinds share. A layer is always Qwen3's."""
    raw = {**settings, "model_type": "qwen3"}
    if settings.get("model_type", "qwen3") != "qwen3":  # which lacks two of Qwen3's defaults
        head_size = settings["hidden_size"] // settings["num_attention_heads"]
        raw = {"use_sliding_window": bool(raw.get("layer_types")), "head_dim": head_size, **raw}
    layer = parse_layer(folder, raw)
    found = layer_options(layer)
    windows = found["windows"]
    if SLIDING in layer.layer_types and not any(windows):
        raise InputError(
            f"{folder} has sliding layers, but no use_sliding_window or sliding_window."
        )
    window = max(filter(None, windows), default=None)
    return layer, {
        "block_size": settings["block_size"],
        "num_layers": layer.num_hidden_layers,
        "layers": settings["layers"],
        "mask_token_id": settings["mask_token_id"],
        "window": window,
        "full_layers": [i for i, own in enumerate(windows) if own != window] or None,
        "draft_vocab_size": settings.get("draft_vocab_size"),
        "sample_from_anchor": settings.get("sample_from_anchor", False),
        "causal": False if settings["causal"] is None and not window else settings["causal"],
        "eps": found["eps"],
        "rope_scaling": found.get("rope_scaling"),
    }


def _refuse_variants(folder: Path, settings: Mapping[str, Any]) -> None:
    for key, value in (NEUTRAL | {"target_hidden_size": settings["hidden_size"]}).items():
        if settings.get(key) is not None:
            require(folder, key, settings[key], value)
    require_count("mask_token_id", settings["mask_token_id"], least=0)
    require_number("transfer_space_eps", settings.get("transfer_space_eps") or 0, 1e-5, zero=True)
    if (folder / "mask_embedding.pt").exists():
        raise InputError(f"{folder} has a mask_embedding.pt, a pickle that cannot be imported.")


def read_head(folder: Path, config: Mapping[str, Any]) -> Drafter:
    """No layout has a hash of the base model, so only the sizes can be checked against one."""
    kind, stored = str(_kind(config)), dspine_bridge.plain_tensors(folder, read_weights(folder))
    unused: tuple[str, ...] = (*UNUSED, "transfer_ready")
    with reading_config(folder):
        if TYPE_KEY in config:
            settings = _from_speculators(config, kind)
        else:
            kind, settings = _from_authors(folder, config, kind)
        _refuse_variants(folder, settings)
        if kind == "dspark" and settings["markov_rank"] == 0:  # how DeepSpec writes DFlash
            kind, unused = "dflash", (*unused, "confidence_head.")
        if settings.get("enable_confidence_head") is False:
            settings.setdefault("confidence_head_with_markov", False)
        layer, options = _backbone(folder, settings)
        options |= {key: settings[key] for key in OWN_KEYS[kind]}
        base = spec_of(layer, settings["name"], settings.get("num_target_layers"))
    theirs = {ALIASES.get(n, n): t for n, t in stored.items() if not n.startswith(unused)}
    options |= {"own_embedding": EMBEDDING in theirs, "own_output": OUTPUT in theirs}
    build = partial(CLASSES[kind], base, **options)
    shaped: Any = outline(build, folder)
    drop_idle_offsets(theirs, shaped)
    check_tensors(theirs, their_tensors(shaped), folder)
    return assemble(build, our_tensors(shaped, theirs), folder)
