"""Llama, Jais and Jais2 base models as GGUF files, which llama.cpp runs."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drafthead.errors import InputError
from drafthead.export.base_weights import BaseCheckpoint
from drafthead.export.gguf_tokenizer import add_tokenizer
from drafthead.export.writing import cast, raw_bytes
from drafthead.models.native.jais import REQUIRED, SLOPES, mup_settings

FAMILIES = ("llama", "jais", "jais2")
FILE = "model.gguf"
LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    # Jais
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc2": "ffn_gate",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
# Settings that llama.cpp has only one value of: that value, and what the key's absence means.
FIXED: dict[str, Mapping[str, tuple[object, object]]] = {
    "jais": REQUIRED,
    "jais2": {"attention_bias": (True, True), "mlp_bias": (True, True)},
}


def write_model(model: BaseCheckpoint, folder: Path, dtype: torch.dtype) -> None:
    try:
        import gguf
    except ImportError as error:
        raise InputError(
            "This format needs the gguf package; install it with: pip install 'drafthead[gguf]'."
        ) from error

    def stored(source: BaseCheckpoint) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in _tensors(source):  # llama.cpp takes vectors only in float32
            yield name, cast(name, tensor, dtype if tensor.ndim == 2 else torch.float32)

    kinds = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
    writer = gguf.GGUFWriter(folder / FILE, model.family)
    writer.add_file_type(
        gguf.LlamaFileType[("ALL_" if dtype == torch.float32 else "MOSTLY_") + kinds[dtype]]
    )
    _add_settings(writer, model)
    add_tokenizer(writer, model)
    for name, tensor in stored(model.on_meta()):
        kind = gguf.GGMLQuantizationType[kinds[tensor.dtype]]
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, tensor in stored(model):
            writer.write_tensor_data(raw_bytes(tensor).numpy())
    finally:
        writer.close()


def _add_settings(writer: Any, model: BaseCheckpoint) -> None:
    config = model.config
    for key, (only, default) in FIXED.get(model.family, {}).items():
        if (found := getattr(config, key, default)) != only:
            raise InputError(f"{model.name} has {key} {found!r}; llama.cpp runs only {only!r}.")
    writer.add_name(Path(model.name).name or model.folder.resolve().name)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads * _kv_copies(model))
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    if model.family == "jais":
        writer.add_layer_norm_eps(getattr(config, "layer_norm_epsilon", 1e-5))
        writer.add_max_alibi_bias(_max_alibi_bias(model))
        return
    if model.family == "jais2":
        writer.add_layer_norm_eps(config.layer_norm_eps)
    else:
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _kv_copies(model: BaseCheckpoint) -> int:
    """llama.cpp's Jais2 has no grouped queries, so shared heads are repeated."""
    config = model.config
    return (
        config.num_attention_heads // config.num_key_value_heads if model.family == "jais2" else 1
    )


def _max_alibi_bias(model: BaseCheckpoint) -> float:
    """The one number from which llama.cpp computes the slopes."""
    if SLOPES not in model.tensors:
        return 8.0
    slopes = model.tensors[SLOPES].flatten().float()
    power = 2 ** (len(slopes).bit_length() - 1)
    steps = torch.cat([torch.arange(1, power + 1), torch.arange(len(slopes) - power) + 0.5])
    bias = (-slopes[power - 1].log2()).round()
    if not torch.allclose(slopes, 2 ** (-bias * steps / power), rtol=0.01, atol=0):  # bf16's error
        raise InputError(f"{model.name} has ALiBi slopes of its own, which GGUF cannot hold.")
    return float(bias)


def _rope_scaling(model: BaseCheckpoint) -> tuple[Tensor | None, float]:
    """The divisor of each RoPE frequency, and the scale on queries and keys."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = model.config
    kind = config.rope_parameters.get("rope_type", "default")
    if kind in ("default", "dynamic"):  # which are equal within the context length
        return None, 1.0
    if model.family != "llama" or kind not in ("linear", "llama3", "yarn"):
        raise InputError(f"{model.name} has the rope type {kind!r}, which gguf does not export.")
    scaled, gain = ROPE_INIT_FUNCTIONS[kind](config)
    exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
    return config.rope_parameters["rope_theta"] ** -exponents / scaled, float(gain)


def _tensors(model: BaseCheckpoint) -> Iterator[tuple[str, Tensor]]:
    config, family = model.config, model.family
    divisors, gain = _rope_scaling(model)
    if divisors is not None:
        yield "rope_freqs.weight", divisors
    if family == "jais":
        embedding_scale, logit_scale, divides_by_d = mup_settings(config)
        yield "token_embd.weight", model.embedding.float() * embedding_scale
        yield "output.weight", model.output.float() * logit_scale
    else:
        yield "token_embd.weight", model.embedding
        if model.output is not model.embedding:
            yield "output.weight", model.output

    for name, tensor in model.tensors.items():
        if final := re.fullmatch(r"(?:model\.norm|transformer\.ln_f)\.(\w+)", name):
            yield f"output_norm.{final[1]}", tensor
        if not (found := re.fullmatch(r"\w+\.\w+\.(\d+)\.(.+)\.(weight|bias)", name)):
            continue
        part = LAYER_NAMES[found[2]]
        if family == "jais":
            tensor = tensor.t()  # a Conv1D's weight
            if part == "attn_qkv" and not divides_by_d:
                q, k, v = tensor.float().chunk(3)  # llama.cpp always divides scores by D
                tensor = torch.cat([q * config.head_dim**0.5, k, v])
        elif family == "llama" and part in ("attn_q", "attn_k"):
            # llama.cpp's RoPE is interleaved; transformers' pairs i with i + D/2.
            halves = tensor.unflatten(0, (-1, 2, config.head_dim // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2).float() * gain
        elif part in ("attn_k", "attn_v"):
            heads = tensor.unflatten(0, (config.num_key_value_heads, -1))
            tensor = heads.repeat_interleave(_kv_copies(model), 0).flatten(0, 1)
        yield f"blk.{found[1]}.{part}.{found[3]}", tensor
