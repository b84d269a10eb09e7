"""Which part of a base model each TensorRT-LLM rank holds, and under which names."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.errors import InputError, require_count
from drafthead.export.base_weights import BaseCheckpoint

# TensorRT-LLM's linear layers, each with its source tensors. Their "gate" is up_proj.
LLAMA = {
    "attention.qkv": [f"self_attn.{name}_proj" for name in "qkv"],
    "attention.dense": ["self_attn.o_proj"],
    "mlp.fc": ["mlp.gate_proj"],
    "mlp.gate": ["mlp.up_proj"],
    "mlp.proj": ["mlp.down_proj"],
}
COGVLM = {
    name: [source]
    for expert, vis in (("language", ""), ("vision", "vis_"))
    for name, source in {
        f"attention.{vis}qkv": f"self_attn.{expert}_expert_query_key_value",
        f"attention.{vis}dense": f"self_attn.{expert}_expert_dense",
        f"{vis}mlp.fc": f"mlp.{expert}_mlp.gate_proj",
        f"{vis}mlp.gate": f"mlp.{expert}_mlp.up_proj",
        f"{vis}mlp.proj": f"mlp.{expert}_mlp.down_proj",
    }.items()
}
NORMS = {"input_layernorm": "input_layernorm", "post_layernorm": "post_attention_layernorm"}


@dataclass(frozen=True)
class Layout:
    """Rank r is tensor-parallel shard `r % tp` of pipeline stage `r // tp`."""

    tp: int
    pp: int
    embedding_dim: int | None  # along which the ranks split the embedding, if they do
    quant: str | None

    def __post_init__(self) -> None:
        require_count("trtllm.tp", self.tp)
        require_count("trtllm.pp", self.pp)
        if self.embedding_dim is not None:
            require_count("trtllm.embedding_dim", self.embedding_dim, least=0, most=1)
        if self.quant not in (None, "int8", "int4"):
            raise InputError(f"trtllm.quant must be int8, int4 or null, not {self.quant!r}.")

    def check_divides(self, what: str, size: int) -> None:
        if size % self.tp:
            raise InputError(f"trtllm.tp={self.tp} does not divide {what}, {size}.")

    def check(self, model: BaseCheckpoint) -> None:
        config = model.config
        heads, kv_heads = config.num_attention_heads, stored_kv_heads(model)
        self.check_divides("the number of attention heads", heads)
        self.check_divides("the MLP's width", config.intermediate_size)
        if self.tp % kv_heads:  # if it is a multiple, ranks share a head
            self.check_divides("the number of key-value heads", kv_heads)
        if self.embedding_dim == 1:
            self.check_divides("the hidden size", config.hidden_size)
        if (layers := config.num_hidden_layers) % self.pp:
            raise InputError(f"trtllm.pp={self.pp} does not divide the number of layers, {layers}.")
        q, kv = heads * config.head_dim, max(kv_heads, self.tp) * config.head_dim
        for width in (config.hidden_size, config.intermediate_size, q, q + 2 * kv):
            if self.quant and width % (64 * self.tp):  # its quantized layers would expect padding
                raise InputError(
                    f"trtllm.quant needs layer widths that are multiples of 64 times trtllm.tp, "
                    f"and {model.name} has one of {width}."
                )


def stored_kv_heads(model: BaseCheckpoint) -> int:
    """Their CogVLM layer takes Q, K and V to be of one size, so shared heads are repeated."""
    config = model.config
    return config.num_attention_heads if model.family == "cogvlm" else config.num_key_value_heads


def shard(tensor: Tensor, dim: int, part: int, parts: int) -> Tensor:
    """One of `parts` equal shards along `dim`. The last is zero-padded."""
    size = -(-tensor.shape[dim] // parts)
    start = min(part * size, tensor.shape[dim])
    piece = tensor.narrow(dim, start, min(size, tensor.shape[dim] - start))
    return F.pad(piece, (0, 0) * (tensor.ndim - 1 - dim) + (0, size - piece.shape[dim]))


def rank_tensors(
    model: BaseCheckpoint, layout: Layout, rank: int, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    stage, part = divmod(rank, layout.tp)
    if stage == 0:
        table, dim = model.embedding, layout.embedding_dim
        table = table if dim is None else shard(table, dim, part, layout.tp)
        yield "transformer.vocab_embedding.weight", table
    count = model.config.num_hidden_layers // layout.pp
    for index in range(count):
        at, to = f"model.layers.{stage * count + index}", f"transformer.layers.{index}"
        for name, source in NORMS.items():
            yield f"{to}.{name}.weight", model.tensors[f"{at}.{source}.weight"]
        for name, sources in (COGVLM if model.family == "cogvlm" else LLAMA).items():
            found = [f"{at}.{source}" for source in sources]
            for end, tensor in _linear(model, name, found, layout, part, dtype):
                yield f"{to}.{name}.{end}", tensor
    if stage == layout.pp - 1:
        yield "transformer.ln_f.weight", model.tensors["model.norm.weight"]
        yield "lm_head.weight", shard(model.output, 0, part, layout.tp)


def _linear(
    model: BaseCheckpoint,
    name: str,
    sources: list[str],
    layout: Layout,
    part: int,
    dtype: torch.dtype,
) -> Iterator[tuple[str, Tensor]]:
    config, tp = model.config, layout.tp
    row_parallel = name.endswith(("dense", "proj"))  # inputs are split, outputs all-reduced

    def own_outputs(pieces: list[Tensor]) -> Tensor:
        if not name.endswith("qkv"):
            return pieces[0] if row_parallel else shard(pieces[0], 0, part, tp)
        kv_heads = config.num_key_value_heads
        rows = [config.head_dim * n for n in (config.num_attention_heads, kv_heads, kv_heads)]
        q, *kv = pieces if len(pieces) == 3 else pieces[0].split(rows)
        copies = max(tp, stored_kv_heads(model)) // kv_heads
        kv = [t.unflatten(0, (kv_heads, -1)).repeat_interleave(copies, 0).flatten(0, 1) for t in kv]
        return torch.cat([shard(piece, 0, part, tp) for piece in (q, *kv)])

    weight = own_outputs([model.tensors[f"{source}.weight"] for source in sources])
    outputs = len(weight)
    if layout.quant == "int8":  # from whole rows, so that the model does not depend on `tp`
        scale = (weight.float().abs().amax(1) / 127).to(dtype).clamp(min=torch.finfo(dtype).tiny)
        yield "per_channel_scale", scale
        weight = (weight.float() / scale[:, None]).round().clamp(-127, 127).to(torch.int8)
    if row_parallel:
        weight = shard(weight, 1, part, tp)
    yield "weight", weight.T if layout.quant == "int8" else weight

    if f"{sources[0]}.bias" in model.tensors:  # if row-parallel, it follows the all-reduce
        yield "bias", own_outputs([model.tensors[f"{source}.bias"] for source in sources])
    elif model.family == "cogvlm" and name.startswith("attention") and model.has_bias("self_attn"):
        yield "bias", torch.zeros(outputs)  # one flag gives all four a bias
