"""Reading the MTP layer inside a checkpoint of Qwen3.5 or Qwen3-Next as a head.

Its decoder layer has the names and the options of the model's own full-attention layers, so the
family's blocks load it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from drafthead.drafters.mtp import MTP
from drafthead.drafters.storage.loading import assemble
from drafthead.errors import InputError
from drafthead.models.loading.config import FULL
from drafthead.models.loading.files import ModelFiles
from drafthead.models.loading.weights import check_shapes, read_weights
from drafthead.models.native.experts import SparseMoE, as_stored
from drafthead.models.native.families import FAMILIES
from drafthead.models.native.loader import Loader
from drafthead.models.native.model import spec_of
from drafthead.models.native.reading import text_settings

MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
NORMS = {
    "embedding_norm": "mtp.pre_fc_norm_embedding",
    "hidden_norm": "mtp.pre_fc_norm_hidden",
    "norm": "mtp.norm",
}
FC = "mtp.fc.weight"


def is_checkpoint(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in MODEL_TYPES


def read_head(files: ModelFiles) -> MTP:
    """It has no fingerprint, so it also serves the model's quantized and fine-tuned versions."""
    settings = text_settings(files)
    family = replace(FAMILIES[settings["model_type"]], layers="mtp.layers")
    config = family.read_config(files.name, settings)
    base, hidden = spec_of(files.name, None, config), config.hidden_size
    stored = _mtp_tensors(files)
    if config.attention_bias:
        raise InputError(f"{files.name} has attention_bias, which an MTP head cannot hold.")
    config.layer_types = [FULL]
    shapes = family.layer_shapes(config, 0) | {FC: (hidden, 2 * hidden)}
    shapes |= {f"{name}.weight": (hidden,) for name in NORMS.values()}
    check_shapes(stored, as_stored(shapes, stored), files.name)

    loader = Loader(files.name, family, config, stored, torch.float32, torch.device("cpu"), None)
    attention, mlp = (block.load(loader, 0) for block in family.blocks(config, 0))
    weights = {own: loader.gain(name) for own, name in NORMS.items()} | {
        "fc": loader.tensor(FC),
        "qkvz": torch.cat([attention.qkv.weight, attention.gate.weight]),
        "q_norm": attention.qk_norms[0].weight,
        "k_norm": attention.qk_norms[1].weight,
        "attention_out": attention.out.weight,
    }
    tensors = {f"{name}.weight": weight for name, weight in weights.items()}
    options = {"eps": config.rms_norm_eps, "frequencies": attention.rope.frequencies.tolist()}
    if isinstance(mlp, SparseMoE):
        gate_up, down, top_k, shared, renormalize = mlp.experts
        options["experts"] = {"count": len(down), "inner": down.shape[2], "top_k": top_k}
        options["experts"] |= {"shared": shared, "renormalize": renormalize}
        router: Any = mlp.router.weight
        tensors |= {"mlp.gate_up": gate_up, "mlp.down": down}
        tensors["mlp.router.weight"] = router[: len(down)]
    else:
        tensors |= {"mlp.gate_up.weight": mlp.gate_up.weight, "mlp.down.weight": mlp.down.weight}
    return assemble(lambda: MTP(base, **options), tensors, files.folder)  # type: ignore[return-value]


def _mtp_tensors(files: ModelFiles) -> dict[str, Tensor]:
    stored = {key: t for key, t in read_weights(files.folder).items() if key.startswith("mtp.")}
    if not stored:
        raise InputError(
            f"{files.name} has no MTP layer, which transformers drops when it saves a model, so "
            "name the original model as the head."
        )
    if any(t.itemsize == 1 or not t.is_floating_point() for t in stored.values()):
        raise InputError(
            f"The MTP layer of {files.name} is quantized, so name the original model as the head."
        )
    return stored
