"""The attention mixer: grouped queries, full or sliding, with or without RoPE and QK norms."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from drafthead.errors import InputError
from drafthead.kernels import ops
from drafthead.kernels.structs import KVSpan, Norm
from drafthead.models.cache import KVState, sliding_span
from drafthead.models.native.layer import ForwardPass, Mixer, Residual, Shapes, linear_shapes
from drafthead.models.native.linear import InputLinear, OutputLinear
from drafthead.models.native.loader import Loader
from drafthead.models.native.rope import Rope


class AttentionMetadata(NamedTuple):
    inputs: ForwardPass
    span: KVSpan
    cos_sin: tuple[Tensor, Tensor] | None = None  # if RoPE is fused into the QKV GEMM
    slots: Tensor | None = None  # if it is not


@dataclass(frozen=True)
class Attention(Mixer):
    """Three launches for a small tree: the QKV GEMM, attention and the output GEMM."""

    qkv: InputLinear
    out: OutputLinear
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    window: int | None = None
    qk_norms: tuple[Norm, Norm] | None = None
    gate: InputLinear | None = None  # of the output, through a sigmoid: two launches more
    why_not_invariant: str | None = None

    def new_state(self, layers: int, batch: int, slots: int, like: Tensor) -> KVState:
        return KVState.empty(layers, self.kv_heads, self.head_size, batch, slots, like)

    def metadata(self, inputs: ForwardPass) -> AttentionMetadata:
        span = inputs.once(_window_span, self.window) if self.window else inputs.span
        if self.qk_norms is None or self.head_size.bit_count() == 1:
            return AttentionMetadata(inputs, span, cos_sin=inputs.once(_cos_sin, self.rope))
        return AttentionMetadata(inputs, span, slots=inputs.slots)

    def forward(self, stream: Residual, metadata: AttentionMetadata, state: Tensor) -> Residual:
        if metadata.cos_sin is None:
            q = self.rope_and_cache(self.qkv(stream), metadata, state)
        else:
            x, norm = self.qkv.norm.gemm_input(stream)
            weight, bias, lengths = self.qkv.weight, self.qkv.bias, metadata.inputs.cache.lengths
            rest = metadata.cos_sin, state, lengths, self.qk_norms
            q = ops.qkv_rope_cache(x, weight, bias, norm, *rest)
        attended = ops.tree_attention(q, state[0], state[1], metadata.span)
        if self.gate:
            attended = ops.gate_heads(attended, self.gate(stream))
        return self.out(attended.flatten(2), residual=stream.x)

    def rope_and_cache(self, qkv: Tensor, metadata: AttentionMetadata, state: Tensor) -> Tensor:
        """The unfused path: cache k and v, and return q [B, N, heads, D]."""
        assert metadata.slots is not None
        positions, heads = metadata.inputs.positions, qkv.unflatten(2, (-1, self.head_size))
        q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], dim=2)
        q_norm, k_norm = self.qk_norms or (None, None)
        ops.write_kv(self.rope.apply(k, positions, k_norm), v, metadata.slots, state)
        return self.rope.apply(q, positions, q_norm)


def _window_span(inputs: ForwardPass, window: int) -> KVSpan:
    return sliding_span(inputs.span, window, inputs.positions)


def _cos_sin(inputs: ForwardPass, rope: Rope) -> tuple[Tensor, Tensor]:
    return rope.cos_sin(inputs.positions)


@dataclass(frozen=True)
class AttentionSpec:
    norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one
    out: str = "self_attn.o_proj"
    qkv_bias: bool | str = "attention_bias"
    out_bias: bool | str = "attention_bias"
    qk_norms: tuple[str, ...] = ()
    sliding: bool = False  # over the config's `sliding_window`
    uses_rope: str | None = None  # the config's list with a flag for each layer; all do if None

    def shapes(self, config: Any) -> Shapes:
        hidden, size = config.hidden_size, config.head_dim
        q, kv = size * config.num_attention_heads, size * config.num_key_value_heads
        widths = (q, kv, kv) if len(self.qkv) == 3 else (q + 2 * kv,)
        shapes: Shapes = {}
        for name, width in zip(self.qkv, widths, strict=True):
            shapes |= linear_shapes(config, name, width, hidden, self.qkv_bias)
        shapes |= linear_shapes(config, self.out, hidden, q, self.out_bias)
        return shapes | {f"{name}.weight": (size,) for name in self.qk_norms}

    def load(self, loader: Loader, index: int) -> Attention:
        config = loader.config
        slides = self.sliding and config.sliding_window < config.max_position_embeddings
        qk_norms = [
            Norm(loader.tensor(loader.path(index, f"{name}.weight")), config.rms_norm_eps)
            for name in self.qk_norms
        ]
        return Attention(
            qkv=loader.input_linear(index, self.norm, *loader.joined(index, self.qkv)),
            out=loader.output_linear(*loader.joined(index, [self.out])),
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=config.head_dim,
            rope=self._rope(loader, index),
            window=config.sliding_window if slides else None,
            qk_norms=(qk_norms[0], qk_norms[1]) if qk_norms else None,
            why_not_invariant=(
                "the reduction order over its sliding window depends on the tree's shape"
                if slides and ops.uses_triton(loader.device)
                else None
            ),
        )

    def _rope(self, loader: Loader, index: int) -> Rope:
        if self.uses_rope is None:
            return loader.rope
        flags = getattr(loader.config, self.uses_rope)
        if index >= len(flags):
            raise InputError(f"The {self.uses_rope} of {loader.name} has no entry {index}.")
        return loader.rope if flags[index] else loader.no_rope
