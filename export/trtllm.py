"""TensorRT-LLM checkpoints: Llama or Qwen2, with or without a ReDrafter head, and CogVLM."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.drafters.base import Drafter
from drafthead.errors import InputError, require_count, require_flag
from drafthead.export.apple import over_whole_vocabulary
from drafthead.export.base_weights import BaseCheckpoint
from drafthead.export.trtllm_ranks import Layout, rank_tensors, shard, stored_kv_heads
from drafthead.export.writing import cast, check_holds, dtype_name, stream_safetensors
from drafthead.files import write_json
from drafthead.models.base import ModelSpec, check_fits

log = logging.getLogger(__name__)

# By family: the architecture alone, and with a head.
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", "ReDrafterForLLaMALM"),
    "qwen2": ("Qwen2ForCausalLM", "ReDrafterForQWenLM"),
    "cogvlm": ("CogVLMForCausalLM", None),
}
FAMILIES = tuple(ARCHITECTURES)
ALGORITHMS = {None: None, "int8": "W8A16", "int4": "W4A16"}


@dataclass(frozen=True)
class Search:
    """The head's beam search, which is compiled into the engine."""

    beams: int
    depth: int
    greedy: bool

    def __post_init__(self) -> None:
        require_count("trtllm.beams", self.beams)
        require_count("depth", self.depth)
        require_flag("trtllm.greedy", self.greedy)


def check_head(head: Drafter, model: BaseCheckpoint, allow_other_base: bool) -> None:
    check_holds("trtllm", head)
    if ARCHITECTURES[model.family][1] is None:
        raise InputError("TensorRT-LLM has no head for CogVLM; export the model without head=.")
    config = model.config
    sizes = config.hidden_size, config.vocab_size, config.num_hidden_layers
    check_fits(head.base, ModelSpec(model.name, model.fingerprint, *sizes), allow_other_base)


def write_checkpoint(
    model: BaseCheckpoint,
    head: Drafter | None,
    folder: Path,
    dtype: torch.dtype,
    layout: Layout,
    search: Search,
) -> None:
    layout.check(model)
    if layout.quant and dtype == torch.float32:
        raise InputError("trtllm.quant needs dtype=float16 or dtype=bfloat16.")
    config, drafter = _config(model, dtype, layout), {}
    if head is not None:
        if layout.pp > 1:
            raise InputError("TensorRT-LLM runs a head on one pipeline stage; set trtllm.pp=1.")
        if model.config.vocab_size % layout.tp:
            log.warning(
                "The vocabulary of %d is padded for trtllm.tp=%d, which TensorRT-LLM's beam search "
                "does not allow for; prefer a number of ranks that divides it.",
                model.config.vocab_size,
                layout.tp,
            )
        drafter = over_whole_vocabulary(head, layout.tp)
        config |= {
            "architecture": ARCHITECTURES[model.family][1],
            "base_model_architecture": config["architecture"],
            "redrafter_hidden_size": head.base.hidden_size,
            "redrafter_exit_dim": drafter["lm_head.weight"].shape[1],
            "redrafter_num_layers": head.options["num_layers"],
            "redrafter_is_rnn": head.options["rnn"],
            "redrafter_num_beams": search.beams,
            "redrafter_draft_len_per_beam": search.depth,
            "redrafter_greedy_search": search.greedy,
        }
        if head.options["rnn"]:
            layout.check_divides("the hidden size", head.base.hidden_size)

    def stored(
        model: BaseCheckpoint, drafter: Mapping[str, Tensor], rank: int
    ) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in rank_tensors(model, layout, rank, dtype):
            yield name, cast(name, tensor, dtype)
        for name, tensor in drafter.items():  # all column-parallel
            name = "drafter." + re.sub(r"^blocks\.(\d+)\.", r"layers.\1.linear.", name)
            yield name, cast(name, shard(tensor, 0, rank, layout.tp), dtype)

    write_json(folder / "config.json", config)
    on_meta = model.on_meta(), {name: tensor.to("meta") for name, tensor in drafter.items()}
    for rank in range(layout.tp * layout.pp):
        path = folder / f"rank{rank}.safetensors"
        stream_safetensors(path, stored(*on_meta, rank), stored(model, drafter, rank))


def _config(model: BaseCheckpoint, dtype: torch.dtype, layout: Layout) -> dict[str, Any]:
    source, rope = model.config, dict(model.config.rope_parameters)
    theta, kind = rope.pop("rope_theta"), rope.get("rope_type", "default")
    if kind not in ("default", "linear", "dynamic", "llama3"):
        raise InputError(f"{model.name} has the rope type {kind!r}, which trtllm does not export.")
    if "sliding_attention" in (getattr(source, "layer_types", None) or ()):
        raise InputError(f"{model.name} has a sliding window, which the checkpoint cannot state.")
    same = ["vocab_size", "hidden_size", "intermediate_size", "hidden_act", "num_hidden_layers"]
    same += ["num_attention_heads", "max_position_embeddings"]
    config = {
        "architecture": ARCHITECTURES[model.family][0],
        "dtype": dtype_name(dtype),
        "logits_dtype": "float32",
        **{key: getattr(source, key) for key in same},
        "num_key_value_heads": stored_kv_heads(model),
        "head_size": source.head_dim,
        "norm_epsilon": source.rms_norm_eps,
        "attn_bias": model.has_bias("self_attn"),
        "mlp_bias": model.has_bias("mlp"),
        "position_embedding_type": "rope_gpt_neox",
        "rotary_base": theta,
        "rotary_scaling": None if kind == "default" else rope | {"type": kind},
        "mapping": {
            "world_size": layout.tp * layout.pp,
            "tp_size": layout.tp,
            "pp_size": layout.pp,
        },
        "use_parallel_embedding": layout.embedding_dim is not None,
        "embedding_sharding_dim": layout.embedding_dim or 0,
        "quantization": {
            "quant_algo": ALGORITHMS[layout.quant],
            "kv_cache_quant_algo": None,
            "exclude_modules": ["*lm_head", "*vocab_embedding", "drafter*"],
        },
        # The plugin wants weights interleaved for one GPU architecture.
        "disable_weight_only_quant_plugin": layout.quant == "int8",
    }
    if model.family == "qwen2":
        config |= {"qwen_type": "qwen2", "seq_length": source.max_position_embeddings}
    if model.family == "cogvlm":  # its layer applies RoPE itself, and an image is a prompt table
        config |= {"position_embedding_type": "learned_absolute", "use_prompt_tuning": True}
        if (theta, kind) != (10000, "default"):
            log.warning(
                "TensorRT-LLM's CogVLM layer always uses plain rope with theta 10000, which %s "
                "does not have: its engine is wrong unless that layer is changed.",
                model.name,
            )
    return config
