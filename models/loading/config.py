"""The families whose checkpoints are read here: their configs, and the tensors that they hold."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from drafthead.errors import InputError, first_line, require_count, require_number
from drafthead.models.loading.weights import check_shapes

Shapes = dict[str, tuple[int, ...]]

OUTPUT = "lm_head.weight"
SLOPES = "transformer.relative_pe.slopes"
UNUSED_ENDS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
COGVLM_VISION = "model.vision."
NOT_IN_TRANSFORMERS = ("jais", "cogvlm")
FULL, SLIDING = "full_attention", "sliding_attention"  # the types of layer that can verify a tree
LONG_CONTEXT = 1 << 17  # of a model whose config names none
ACTIVATIONS = {"jais": "swiglu", "jais2": "relu2"}  # the other families have silu


def family_of(raw: Mapping[str, Any]) -> Any:
    is_cogvlm = raw.get("architectures") == ["CogVLMForCausalLM"]  # it has no model_type
    return "cogvlm" if is_cogvlm else raw.get("model_type")


def require_unquantized(name: str, raw: Mapping[str, Any]) -> None:
    if raw.get("quantization_config"):
        raise InputError(f"{name} is a quantized checkpoint; use the unquantized one.")


def embedding_name(family: str) -> str:
    return "transformer.wte.weight" if family == "jais" else "model.embed_tokens.weight"


@contextmanager
def parsing_config(name: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InputError(f"The config of {name} lacks the key {error}.") from error
    except Exception as error:  # transformers' validation has no common base class
        raise InputError(f"The config of {name} is not valid: {first_line(error)}.") from error


def read_config(name: str, family: str, raw: Mapping[str, Any]) -> Any:
    """A transformers config, which has the sizes under Llama's names."""
    with parsing_config(name):
        config = _config(family, raw)
    if config.hidden_act != (usual := ACTIVATIONS.get(family, "silu")):
        raise InputError(f"{name} uses the activation {config.hidden_act!r}, not {usual}.")
    if raw.get("is_causal") is False:
        raise InputError(f"{name} has is_causal false, so it is not a causal language model.")
    if raw.get("per_layer_config"):
        raise InputError(f"{name} has a per_layer_config, and its layers must all be alike.")
    require_number(f"The rope_theta of {name}", config.rope_parameters.get("rope_theta"))
    if SLIDING in checked_layer_types(name, config):
        require_count(f"The sliding_window of {name}", getattr(config, "sliding_window", None))
    return config


def checked_layer_types(name: str, config: Any) -> set[str]:
    """Those that the config lists, if it lists any."""
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {FULL, SLIDING}:
        raise InputError(f"{name} cannot verify a tree: it has layers of the type {min(others)}.")
    return kinds


def context_length(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, one far node changes every node's angles
        return rope["original_max_position_embeddings"]
    length = getattr(config, "max_position_embeddings", None) or LONG_CONTEXT
    # Past this, Doge drops keys, and breaks ties among them by the shape of the pass.
    return min(length, getattr(config, "keep_window_size", length))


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
    config = CONFIG_MAPPING["llama" if family in NOT_IN_TRANSFORMERS else family].from_dict(
        settings
    )
    if getattr(config, "head_dim", None) is None:
        config.head_dim = config.hidden_size // config.num_attention_heads
    return config


def without_redundant(
    tensors: Mapping[str, Tensor], embedding: str, tied: bool
) -> dict[str, Tensor]:
    """The tensors of the language model, which are those that its fingerprint covers.

    Some checkpoints also store rope frequencies or masks, or a tied matrix under either name.
    """
    kept = {
        name: tensor
        for name, tensor in tensors.items()
        if not (name.endswith(UNUSED_ENDS) or name.startswith(COGVLM_VISION))
    }
    if (
        tied
        and OUTPUT in kept
        and torch.equal(kept.setdefault(embedding, kept[OUTPUT]), kept[OUTPUT])
    ):
        del kept[OUTPUT]
    return kept


def checked(
    name: str, family: str, config: Any, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Exactly the tensors that the config calls for, with no OUTPUT if it is tied."""
    kept = without_redundant(tensors, embedding_name(family), config.tie_word_embeddings)
    tied = config.tie_word_embeddings and OUTPUT not in kept
    expected = shapes(family, config, tied)
    if family == "jais" and SLOPES in kept:
        expected[SLOPES] = (config.num_attention_heads, 1)[: max(kept[SLOPES].ndim, 1)]
    for key in kept:  # CogVLM2 has a bias that its config does not mention
        if key.endswith("key_value.bias") and (of := expected.get(f"{key[:-4]}weight")):
            expected[key] = of[:1]
    check_shapes(kept, expected, name)
    return kept


def shapes(family: str, config: Any, tied: bool) -> Shapes:
    is_jais, table = family == "jais", (config.vocab_size, config.hidden_size)
    layers, norm = (
        ("transformer.h", "transformer.ln_f") if is_jais else ("model.layers", "model.norm")
    )
    found: Shapes = {f"{norm}.weight": table[1:], embedding_name(family): table}
    if family in ("jais", "jais2"):
        found[f"{norm}.bias"] = table[1:]
    if not tied:
        found[OUTPUT] = table
    layer, biased = _layer_shapes(family, config)
    for index in range(config.num_hidden_layers):
        for part, shape in layer.items():
            found[f"{layers}.{index}.{part}.weight"] = shape
            if part.startswith(biased):
                found[f"{layers}.{index}.{part}.bias"] = shape[-1:] if is_jais else shape[:1]
    return found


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
    layer: Shapes = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    mlp = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    if family == "cogvlm":
        for expert in ("language", "vision"):
            layer[f"self_attn.{expert}_expert_query_key_value"] = (q + 2 * kv, hidden)
            layer[f"self_attn.{expert}_expert_dense"] = (hidden, q)
            layer |= {f"mlp.{expert}_mlp.{name}": shape for name, shape in mlp.items()}
        return layer, ()
    attention = {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
    projections = tuple(f"self_attn.{name}_proj" for name in attention)
    layer |= dict(zip(projections, attention.values(), strict=True))
    layer |= {f"mlp.{name}": shape for name, shape in mlp.items()}
    if family == "mistral":
        return layer, ()
    if family == "qwen2":
        return layer, projections[:3]
    biased = projections * config.attention_bias
    if family == "qwen3":
        return layer | {f"self_attn.{name}_norm": (config.head_dim,) for name in "qk"}, biased
    if family == "jais2":
        del layer["mlp.gate_proj"]
        biased += ("input_layernorm", "post_attention_layernorm")
    return layer, biased + ("mlp",) * config.mlp_bias
