"""The Llama layer, with Mistral's window, Qwen2's biases and Qwen3's head norms as options."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from drafthead.kernels import ops
from drafthead.kernels.structs import KVSpan, Norm
from drafthead.models.cache import KVCache, within
from drafthead.models.loading.config import SLIDING
from drafthead.models.native.model import Block, Layer, Loader, Native
from drafthead.models.native.rope import rope_of

Turn = Callable[[Tensor, Norm | None], Tensor]  # norms and rotates heads [B, N, heads, D]


class Llama(Native):
    parts = (  # of a layer's four matrices
        ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        ["self_attn.o_proj"],
        ["mlp.gate_proj", "mlp.up_proj"],
        ["mlp.down_proj"],
    )

    def _load(self, config: Any, load: Loader) -> None:
        self.rope = rope_of(config, load.device)
        self.eps, self.final_gain = config.rms_norm_eps, load("model.norm.weight")
        places = [f"model.layers.{index}" for index in range(self.layer_count)]
        self.layers = [load.layer(at, self.eps, *self.parts) for at in places]
        self.head_norms = [
            [Norm(load(f"{at}.self_attn.{name}_norm.weight"), self.eps) for name in "qk"]
            for at in (places if self.family == "qwen3" else ())
        ]
        has_window = self.family in ("mistral", "qwen2", "qwen3")
        window = config.sliding_window if has_window else None
        self.window = window if window and window < self.context_length else None
        kinds = getattr(config, "layer_types", None)  # a Mistral that has them is a Ministral
        self.slides = [not kinds or kinds[i] == SLIDING for i in range(len(places))]
        if self.window and any(self.slides) and ops.uses_triton(load.device):
            self.why_not_invariant = "a tree shifts the kernel's sums over its sliding window"

    def _begin(
        self, tokens: Tensor, positions: Tensor, cache: KVCache, visible: KVSpan, is_tree: bool
    ) -> tuple[Tensor, Block]:
        near = within(visible, self.window, positions) if self.window else visible
        if self.head_norms:
            turn, slots = partial(self.rope.turn, positions), cache.next_slots(tokens.shape[1])
        else:
            angles = self.rope(positions)
        squares: Tensor | None = None  # of x, where the layer before has summed them

        def block(index: int, x: Tensor, kv: Tensor) -> Tensor:  # five launches, for a few rows
            nonlocal squares
            layer = self.layers[index]
            norm = _given(layer.attention_norm, squares)
            if self.head_norms:  # which come between the product and the rotation: three more
                qkv = ops.linear(x, *layer.qkv, norm=norm)
                q = self._turn_and_cache(qkv, turn, slots, kv, *self.head_norms[index])
            else:
                q = ops.qkv_rope_cache(x, *layer.qkv, norm, angles, kv, cache.lengths)
            seen = ops.tree_attention(q, kv[0], kv[1], near if self.slides[index] else visible)
            x, squares = self._after_attention(layer, x, seen)
            return x

        return self.embed(tokens), block

    def _turn_and_cache(
        self,
        qkv: Tensor,
        turn: Turn,
        slots: Tensor,
        kv: Tensor,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
    ) -> Tensor:
        heads = qkv.unflatten(2, (-1, self.head_size))
        q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], dim=2)
        ops.write_kv(turn(k, k_norm), v, slots, kv)
        return turn(q, q_norm)

    def _after_attention(
        self, layer: Layer, x: Tensor, seen: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        x, squares = ops.add_linear(seen.flatten(-2), *layer.attention_out, x)
        norm = _given(layer.mlp_norm, squares)
        gated = ops.linear(x, *layer.gate_up, norm=norm, activation="swiglu")
        return ops.add_linear(gated, *layer.down, x)

    def _final_norm(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.final_gain, self.eps)


def _given(norm: Norm | None, squares: Tensor | None) -> Norm | None:
    return norm and norm._replace(squares=squares)
