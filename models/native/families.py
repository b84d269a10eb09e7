"""The table of native families. A family is the tensor names and options of its blocks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from drafthead.errors import InputError, require_count, require_number
from drafthead.models.loading.config import (
    FULL,
    LINEAR,
    SLIDING,
    checked_layer_types,
    parsing_config,
)
from drafthead.models.loading.weights import OUTPUT, check_shapes, without_redundant
from drafthead.models.native import jais
from drafthead.models.native.attention import AttentionSpec
from drafthead.models.native.delta_net import DeltaNetSpec
from drafthead.models.native.experts import ExpertsSpec, as_stored
from drafthead.models.native.feed_forward import SwiGLUSpec
from drafthead.models.native.gated_attention import GatedAttentionSpec
from drafthead.models.native.layer import BlockSpec, Shapes


@dataclass(frozen=True)
class Family:
    mixers: Mapping[str, BlockSpec]  # by the layer's type in the config's `layer_types`
    feed_forward: BlockSpec
    embedding: str = "model.embed_tokens.weight"
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    activation: str = "silu"  # the `hidden_act` that its config must have
    layer_norm: bool = False  # in place of RMSNorm
    zero_centred: bool = False  # an RMSNorm's gain is 1 plus its stored weight
    conv1d: bool = False  # the layers' matrices are stored as [in, out]
    max_context: int | None = None
    scales: Callable[[Any], tuple[float, float]] | None = None  # of the embedding and the logits
    vision_blocks: tuple[BlockSpec, ...] = ()  # CogVLM's second expert
    optional: tuple[str, ...] = ()  # endings of the tensor names that a checkpoint may lack
    unused: tuple[str, ...] = ()  # beginnings of the tensor names that are not the model's
    nested: str | None = None  # what a checkpoint may have in place of a name's leading "model."
    # Of the tensors outside the layers that a checkpoint may also store, given those it does
    buffer_shapes: Callable[[Any, Mapping[str, Tensor]], Shapes] | None = None
    # For a family that is not in transformers: from its config.json to a Llama's settings
    llama_settings: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None

    @property
    def in_transformers(self) -> bool:
        return self.llama_settings is None

    def blocks(self, config: Any, index: int) -> tuple[BlockSpec, BlockSpec]:
        """The mixer and the feed-forward block of a layer."""
        if layer_types := getattr(config, "layer_types", None):
            layer_type = layer_types[index]
        else:
            layer_type = SLIDING if getattr(config, "sliding_window", None) else FULL
        if isinstance(self.feed_forward, ExpertsSpec):
            return self.mixers[layer_type], self.feed_forward.of_layer(config, index)
        return self.mixers[layer_type], self.feed_forward

    def read_config(self, name: str, raw: Mapping[str, Any]) -> Any:
        """A transformers config, which has the sizes under Llama's names."""
        from transformers import CONFIG_MAPPING

        settings = {key: value for key, value in raw.items() if key != "model_type"}
        with parsing_config(name):
            if self.llama_settings is None:
                config = CONFIG_MAPPING[raw["model_type"]].from_dict(settings)
            else:
                config = CONFIG_MAPPING["llama"].from_dict(self.llama_settings(settings))
            if getattr(config, "head_dim", None) is None:
                config.head_dim = config.hidden_size // config.num_attention_heads
        if config.hidden_act != self.activation:
            raise InputError(
                f"{name} uses the activation {config.hidden_act!r}, not {self.activation}."
            )
        if raw.get("is_causal") is False:
            raise InputError(f"{name} has is_causal false, so it is not a causal language model.")
        if raw.get("per_layer_config"):
            raise InputError(f"{name} has a per_layer_config, and its layers must all be alike.")
        require_number(f"The rope_theta of {name}", config.rope_parameters.get("rope_theta"))
        if SLIDING in checked_layer_types(name, config, self.mixers):
            require_count(f"The sliding_window of {name}", getattr(config, "sliding_window", None))
        for block in (*self.mixers.values(), self.feed_forward):
            if isinstance(block, DeltaNetSpec | GatedAttentionSpec | ExpertsSpec):
                block.check_config(name, config)
        if not hasattr(config, "intermediate_size"):  # for a head: that of a token's experts
            routed = config.num_experts_per_tok * config.moe_intermediate_size
            config.intermediate_size = routed + config.shared_expert_intermediate_size
        return config

    def shapes(self, config: Any, tied: bool) -> Shapes:
        """Of every tensor in a checkpoint."""
        table = (config.vocab_size, config.hidden_size)
        shapes = self._norm_shapes(config, self.final_norm) | {self.embedding: table}
        if not tied:
            shapes[OUTPUT] = table
        for index in range(config.num_hidden_layers):
            shapes |= self.layer_shapes(config, index)
        return shapes

    def layer_shapes(self, config: Any, index: int) -> Shapes:
        shapes: Shapes = {}
        for block in (*self.blocks(config, index), *self.vision_blocks):
            own = self._norm_shapes(config, block.norm) | block.shapes(config)
            for key, shape in own.items():
                shapes[f"{self.layers}.{index}.{key}"] = shape[::-1] if self.conv1d else shape
        return shapes

    def checked(self, name: str, config: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Exactly the tensors that the config calls for, with no OUTPUT if it is tied."""
        tensors = {key: t for key, t in tensors.items() if not key.startswith(self.unused)}
        if self.nested:
            tensors = {key.replace(self.nested, "model."): t for key, t in tensors.items()}
        found = without_redundant(tensors, self.embedding, config.tie_word_embeddings)
        expected = self.shapes(config, tied=config.tie_word_embeddings and OUTPUT not in found)
        expected = as_stored(expected, found)
        if self.buffer_shapes:
            expected |= self.buffer_shapes(config, found)
        absent = {key for key in expected.keys() - found.keys() if key.endswith(self.optional)}
        check_shapes(found, {key: s for key, s in expected.items() if key not in absent}, name)
        return found

    def _norm_shapes(self, config: Any, name: str) -> Shapes:
        ends = ("weight", "bias") if self.layer_norm else ("weight",)
        return {f"{name}.{end}": (config.hidden_size,) for end in ends}


def _full(attention: BlockSpec) -> dict[str, BlockSpec]:
    """For a family whose reference code ignores a window in the config."""
    return {FULL: attention, SLIDING: attention}


def _full_or_sliding(attention: AttentionSpec) -> dict[str, BlockSpec]:
    return {FULL: attention, SLIDING: replace(attention, sliding=True)}


def _cogvlm_expert(expert: str) -> tuple[AttentionSpec, SwiGLUSpec]:
    attention, mlp = f"self_attn.{expert}_expert", f"mlp.{expert}_mlp"
    qkv, out = f"{attention}_query_key_value", f"{attention}_dense"
    return (
        AttentionSpec(qkv=(qkv,), out=out, qkv_bias=True, out_bias=False),
        SwiGLUSpec(gate_up=(f"{mlp}.gate_proj", f"{mlp}.up_proj"), down=f"{mlp}.down_proj"),
    )


def _cogvlm_settings(raw: Mapping[str, Any]) -> dict[str, Any]:
    if "num_multi_query_heads" not in raw:
        return dict(raw)
    # CogVLM2, whose theta is a constant in its code
    return {"rope_theta": 5e5, "num_key_value_heads": raw["num_multi_query_heads"], **raw}


def _hybrid(delta_net: DeltaNetSpec, feed_forward: BlockSpec) -> Family:
    """Qwen3.5 or Qwen3-Next. A checkpoint may also hold an MTP head and a vision tower."""
    return Family(
        {FULL: GatedAttentionSpec(), LINEAR: delta_net},
        feed_forward,
        zero_centred=True,
        unused=("mtp.", "model.visual."),
        nested="model.language_model.",
    )


_COGVLM_ATTENTION, _COGVLM_MLP = _cogvlm_expert("language")
_QWEN3_ATTENTION = AttentionSpec(qk_norms=("self_attn.q_norm", "self_attn.k_norm"))

FAMILIES = {  # by `model_type`
    "llama": Family(_full(AttentionSpec()), SwiGLUSpec(bias="mlp_bias")),
    "mistral": Family(
        _full_or_sliding(AttentionSpec(qkv_bias=False, out_bias=False)), SwiGLUSpec()
    ),
    "qwen2": Family(_full_or_sliding(AttentionSpec(qkv_bias=True, out_bias=False)), SwiGLUSpec()),
    "qwen3": Family(_full_or_sliding(_QWEN3_ATTENTION), SwiGLUSpec()),
    "qwen3_moe": Family(_full_or_sliding(_QWEN3_ATTENTION), ExpertsSpec()),
    "qwen3_5_text": _hybrid(DeltaNetSpec(), SwiGLUSpec()),
    "qwen3_5_moe_text": _hybrid(DeltaNetSpec(), ExpertsSpec(renormalize=True, shared_expert=True)),
    "qwen3_next": _hybrid(DeltaNetSpec(grouped=True), ExpertsSpec(shared_expert=True)),
    "smollm3": Family(  # despite its name, `no_rope_layers` has 1 for a layer with RoPE
        _full_or_sliding(AttentionSpec(uses_rope="no_rope_layers")), SwiGLUSpec(bias="mlp_bias")
    ),
    "jais": Family(
        _full(jais.AlibiSpec(norm="ln_1", qkv="attn.c_attn", out="attn.c_proj")),
        SwiGLUSpec(norm="ln_2", gate_up=("mlp.c_fc2", "mlp.c_fc"), down="mlp.c_proj", bias=True),
        embedding="transformer.wte.weight",
        layers="transformer.h",
        final_norm="transformer.ln_f",
        activation="swiglu",
        layer_norm=True,
        conv1d=True,
        max_context=jais.RADIX**2,
        scales=lambda config: jais.mup_settings(config)[:2],
        buffer_shapes=jais.slopes_shape,
        llama_settings=jais.llama_settings,
    ),
    "cogvlm": Family(
        _full(_COGVLM_ATTENTION),
        _COGVLM_MLP,
        vision_blocks=_cogvlm_expert("vision"),
        optional=("query_key_value.bias",),  # CogVLM2 has one that its config does not mention
        llama_settings=_cogvlm_settings,
    ),
}

# The vision models that add nothing to their language model on text, so that it can run natively
VISION_MODELS = (
    *("idefics3", "internvl", "llava", "llava_next", "llava_onevision", "mistral3", "smolvlm"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"),
)
# On text, the three axes of M-RoPE have the same position, which makes it RoPE.
TEXT_FAMILIES = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}

# The checkpoints that an export can read. Jais 2 has no gate, and decodes through the adapter.
EXPORTABLE = FAMILIES | {
    "jais2": Family(
        _full(AttentionSpec()),
        SwiGLUSpec(gate_up=("mlp.up_proj",), bias="mlp_bias"),
        activation="relu2",
        layer_norm=True,
    )
}
