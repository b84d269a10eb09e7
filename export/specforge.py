"""Reading EAGLE-3 heads of SafeAILab/EAGLE and SpecForge, whose config is a flat Llama's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from drafthead.drafters.base import Drafter
from drafthead.drafters.storage.loading import reading_config
from drafthead.errors import InputError, require_count
from drafthead.export.eagle3 import FIRST_LAYER, LAYERS_KEY, read_eagle3, require
from drafthead.models.loading.weights import read_weights

MIDLAYER = "midlayer."
EAGLE_KEYS = (LAYERS_KEY, "use_aux_hidden_state", "norm_before_fc")  # of `eagle_config`


def is_head(config: Mapping[str, Any]) -> bool:
    """EAGLE calls its heads LlamaForCausalLM, but no language model has a draft vocabulary."""
    names = config.get("architectures") or ["LlamaForCausalLM"]
    return "Eagle3" in str(names) or (
        names == ["LlamaForCausalLM"] and "draft_vocab_size" in config
    )


def read_head(folder: Path, config: Mapping[str, Any]) -> Drafter:
    with reading_config(folder):
        eagle = dict(config.get("eagle_config") or {})
        settings = {"norm_before_residual": False, **config, **eagle}
        settings.setdefault("draft_vocab_size", config["vocab_size"])
        settings[LAYERS_KEY] = config.get(LAYERS_KEY) or _as_inputs(eagle.get(LAYERS_KEY))
    for key in eagle:
        require(folder, "in its eagle_config the key", key, *EAGLE_KEYS)
    require(folder, "use_aux_hidden_state", eagle.get("use_aux_hidden_state", True), True)
    slides = config.get("use_sliding_window") and config.get("sliding_window")
    if slides and not config.get("layer_types"):
        raise InputError(f"{folder} has use_sliding_window, but no layer_types to say where.")

    tensors = read_weights(folder)
    first = MIDLAYER if any(name.startswith(MIDLAYER) for name in tensors) else FIRST_LAYER
    # `model_type` is often the base model's, over a layer that is Llama's all the same.
    kind = "qwen3" if f"{first}self_attn.q_norm.weight" in tensors else "llama"
    layer = {"use_sliding_window": bool(config.get("layer_types")), **config, "model_type": kind}
    return read_eagle3(folder, settings, layer, tensors, first_layer=first)


def _as_inputs(ids: list[int] | None) -> list[int] | None:
    """Inside `eagle_config` the key names layers by their outputs; elsewhere, by their inputs."""
    if not ids:
        return None
    for index in ids:
        require_count(f"Each of {LAYERS_KEY}", index, least=0)
    return [index + 1 for index in ids]
