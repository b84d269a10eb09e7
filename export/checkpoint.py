"""A base model's files as an export reads them: a checked config, and tensors mapped from disk."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.errors import InputError, first_line
from drafthead.files import read_json_object
from drafthead.models.pretrained import find_folder
from drafthead.models.weights import check_shapes, read_weights

Shapes = dict[str, tuple[int, ...]]

OUTPUT = "lm_head.weight"
SLOPES = "transformer.relative_pe.slopes"
UNUSED_ENDS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
COGVLM_VISION = "model.vision."
ACTIVATIONS = {"jais": "swiglu", "jais2": "relu2"}  # the other families have silu


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    family: str
    config: Any  # a transformers config, which has the sizes under Llama's names
    tensors: Mapping[str, Tensor]  # with no OUTPUT if it is tied

    @property
    def embedding(self) -> Tensor:
        return self.tensors[_embedding_name(self.family)]

    @property
    def output(self) -> Tensor:
        return self.tensors.get(OUTPUT, self.embedding)

    @property
    def dtype(self) -> torch.dtype:
        stored = self.embedding.dtype
        return stored if stored in (torch.float16, torch.bfloat16) else torch.float32

    def has_bias(self, block: str) -> bool:
        return any(f".{block}." in name and name.endswith(".bias") for name in self.tensors)

    def outline(self) -> "Checkpoint":
        """The same with no data, to learn the shapes of an export before computing it."""
        return replace(self, tensors={name: t.to("meta") for name, t in self.tensors.items()})


def read_checkpoint(source: str | os.PathLike[str], families: tuple[str, ...]) -> Checkpoint:
    folder, name = find_folder(source, "model"), str(source)
    raw = read_json_object(folder / "config.json")
    is_cogvlm = raw.get("architectures") == ["CogVLMForCausalLM"]  # it has no model_type
    family = "cogvlm" if is_cogvlm else raw.get("model_type")
    if family not in families:
        raise InputError(
            f"{name} has the model_type {family!r}; this format takes {', '.join(families)}."
        )
    if raw.get("quantization_config"):
        raise InputError(f"{name} is a quantized checkpoint; use the unquantized one.")
    try:
        config = _config(family, raw)
    except KeyError as error:
        raise InputError(f"The config of {name} lacks the key {error}.") from error
    except Exception as error:  # transformers' validation has no common base class
        raise InputError(f"The config of {name} is not valid: {first_line(error)}.") from error
    if config.hidden_act != (usual := ACTIVATIONS.get(family, "silu")):
        raise InputError(f"{name} uses the activation {config.hidden_act!r}, not {usual}.")

    tensors = {
        key: tensor
        for key, tensor in read_weights(folder).items()
        if not (key.endswith(UNUSED_ENDS) or key.startswith(COGVLM_VISION))
    }
    if config.tie_word_embeddings and OUTPUT in tensors:  # a tied matrix may have either name
        embedding = tensors.setdefault(_embedding_name(family), tensors[OUTPUT])
        if torch.equal(embedding, tensors[OUTPUT]):
            del tensors[OUTPUT]
    check_shapes(tensors, _shapes(family, config, tensors), name)
    return Checkpoint(name, folder, family, config, tensors)


def _embedding_name(family: str) -> str:
    return "transformer.wte.weight" if family == "jais" else "model.embed_tokens.weight"


def _config(family: str, raw: Mapping[str, Any]) -> Any:
    """Jais and CogVLM are not in transformers, so theirs are Llama's with other keys added."""
    from transformers import CONFIG_MAPPING

    settings = {key: value for key, value in raw.items() if key != "model_type"}
    if family == "jais":
        settings = {"tie_word_embeddings": True, **settings} | {
            "hidden_size": raw["n_embd"],
            "intermediate_size": raw.get("n_inner") or 4 * raw["n_embd"],
            "num_hidden_layers": raw["n_layer"],
            "num_attention_heads": raw["n_head"],
            "max_position_embeddings": raw["n_positions"],
            "hidden_act": raw["activation_function"],
        }
    if family == "cogvlm" and "num_multi_query_heads" in raw:  # CogVLM2, whose code has the theta
        settings = {
            "rope_theta": 5e5,
            "num_key_value_heads": raw["num_multi_query_heads"],
        } | settings
    config = CONFIG_MAPPING[family if family in ("qwen2", "jais2") else "llama"].from_dict(settings)
    if getattr(config, "head_dim", None) is None:
        config.head_dim = config.hidden_size // config.num_attention_heads
    return config


def _layer_shapes(family: str, config: Any) -> tuple[Shapes, tuple[str, ...]]:
    """The weights of a layer, and the starts of the names of those that have a bias."""
    hidden, inner = config.hidden_size, config.intermediate_size
    q, kv = (config.head_dim * n for n in (config.num_attention_heads, config.num_key_value_heads))
    if family == "jais":  # Conv1D weights are [in, out]
        return {
            "ln_1": (hidden,),
            "attn.c_attn": (hidden, 3 * q),
            "attn.c_proj": (q, hidden),
            "ln_2": (hidden,),
            "mlp.c_fc": (hidden, inner),
            "mlp.c_fc2": (hidden, inner),
            "mlp.c_proj": (inner, hidden),
        }, ("",)
    shapes: Shapes = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    mlp = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    if family == "cogvlm":
        for expert in ("language", "vision"):
            shapes[f"self_attn.{expert}_expert_query_key_value"] = (q + 2 * kv, hidden)
            shapes[f"self_attn.{expert}_expert_dense"] = (hidden, q)
            shapes |= {f"mlp.{expert}_mlp.{name}": shape for name, shape in mlp.items()}
        return shapes, ()
    attention = {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
    shapes |= {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
    shapes |= {f"mlp.{name}": shape for name, shape in mlp.items()}
    if family == "qwen2":
        return shapes, ("self_attn.q", "self_attn.k", "self_attn.v")
    biased = ("self_attn",) * config.attention_bias + ("mlp",) * config.mlp_bias
    if family == "jais2":
        del shapes["mlp.gate_proj"]
        biased += ("input_layernorm", "post_attention_layernorm")
    return shapes, biased


def _shapes(family: str, config: Any, tensors: Mapping[str, Tensor]) -> Shapes:
    is_jais, table = family == "jais", (config.vocab_size, config.hidden_size)
    layers, norm = (
        ("transformer.h", "transformer.ln_f") if is_jais else ("model.layers", "model.norm")
    )
    shapes: Shapes = {_embedding_name(family): table, f"{norm}.weight": table[1:]}
    if family in ("jais", "jais2"):
        shapes[f"{norm}.bias"] = table[1:]
    if OUTPUT in tensors or not config.tie_word_embeddings:
        shapes[OUTPUT] = table
    if is_jais and SLOPES in tensors:
        shapes[SLOPES] = (config.num_attention_heads, 1)[: max(tensors[SLOPES].ndim, 1)]
    layer, biased = _layer_shapes(family, config)
    for index in range(config.num_hidden_layers):
        for part, shape in layer.items():
            at = f"{layers}.{index}.{part}"
            shapes[f"{at}.weight"] = shape
            # CogVLM2 has a bias that its config does not mention.
            if part.startswith(biased) or (part.endswith("key_value") and f"{at}.bias" in tensors):
                shapes[f"{at}.bias"] = shape[-1:] if is_jais else shape[:1]
    return shapes
