"""DFlash: a few Qwen3 layers draft a whole block in one pass. The other block drafters extend it.

With the root at position p, and the base model's own embedding and output matrix:

    c[t] ← norm(linear(several base layers at position t))
    x ← the embeddings of [root, mask, mask, …], at positions p, p + 1, …
    in each layer:  x ← x + attention(norm(x); this layer's keys and values of c before p and of x)
                    x ← x + swiglu(norm(x))
    logits of token p + k ← output·norm(x[k]); with `sample_from_anchor`, those of p + k + 1

No depth sees the tokens drafted before it, so all nodes of a depth have the same children. The
papers call the root the anchor. The options after `draft_vocab_size` are for imported heads.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.drafters.base import Drafter, Sample
from drafthead.drafters.block_layer import Block, BlockLayer, ContextKV, CosSin, LayerSpec
from drafthead.drafters.layers import (
    MAX_LAYERS,
    NO_WINDOW,
    Linear,
    RMSNorm,
    ScaledRope,
    Standardize,
    causal_span,
    feature_layers,
    is_copy_of,
)
from drafthead.drafters.search import BeamSearch, Embed, Roots, State
from drafthead.errors import InputError, require_count, require_flag, require_number
from drafthead.kernels import ops
from drafthead.kernels.structs import Norm
from drafthead.kernels.twins.rope import frequencies
from drafthead.models.base import BaseModel, ModelSpec
from drafthead.models.cache import MAX_DEPTH, KVCache
from drafthead.models.workload import Workload


def spread_outputs(base_layers: int, count: int) -> list[int]:
    """DFlash's choice of base layers, by their outputs: evenly from layer 1 to layer N - 3."""
    if count == 1:
        return [base_layers // 2]
    return [round(1 + i * (base_layers - 4) / (count - 1)) for i in range(count)]


class DFlash(Drafter):
    step = None  # type: ignore[assignment]  # all depths come from one pass
    lm_head: Tensor
    embedding: Tensor | None
    # Once it is frozen. As integers, which follow the head to a device but not to half precision
    calibration_bits: Tensor | None
    frequency_bits: Tensor | None  # if RoPE can be fused

    def __init__(
        self,
        base: ModelSpec,
        *,
        block_size: int,
        num_layers: int,
        layers: list[int] | None,
        mask_token_id: int | None = None,
        window: int | None = None,
        draft_vocab_size: int | None = None,
        sample_from_anchor: bool = False,
        causal: bool | None = False,  # within the block; None means in the layers with a window
        full_layers: list[int] | None = None,  # those that have no window
        eps: float = 1e-6,
        rope_scaling: dict[str, Any] | None = None,
        own_embedding: bool = False,
        own_output: bool = False,
        **unknown: Any,  # a subclass passes on all that it does not know
    ) -> None:
        if unknown:
            name = type(self).__name__
            raise InputError(
                f"The drafter's settings do not suit {name}: it has no {min(unknown)}."
            )
        flags = {"sample_from_anchor": sample_from_anchor, "own_embedding": own_embedding}
        flags["own_output"] = own_output
        for name, flag in (flags | ({} if causal is None else {"causal": causal})).items():
            require_flag(f"drafter.{name}", flag)
        self.first_slot = int(not sample_from_anchor)  # the first one that predicts a token
        require_count("drafter.block_size", block_size, 1 + self.first_slot, MAX_DEPTH)
        require_count("drafter.num_layers", num_layers, most=MAX_LAYERS)
        require_number("drafter.eps", eps, zero=True)
        mask_token_id = base.vocab_size - 1 if mask_token_id is None else mask_token_id
        require_count("drafter.mask_token_id", mask_token_id, 0, base.vocab_size - 1)
        if window is not None:
            require_count("drafter.window", window, block_size + 1, NO_WINDOW)
        if layers is None:
            count = base.num_layers or 1
            inputs = (index + 1 for index in spread_outputs(count, num_layers))
            layers = sorted({min(max(index, 0), count - 1) for index in inputs})
        # An imported head may learn the count only in `attach`.
        feature_layers(replace(base, num_layers=base.num_layers or 1 << 30), layers, from_top=0)
        if not isinstance(full_layers, list | None):
            raise InputError(f"drafter.full_layers must be a list, not {full_layers!r}.")
        for index in full_layers or ():
            require_count("Each of drafter.full_layers", index, 0, num_layers - 1)
        if not (
            base.heads and base.kv_heads and base.head_size and base.mlp_size and base.rope_theta
        ):
            raise InputError("A block drafter has the base model's sizes, which are not known.")
        super().__init__(
            base,
            block_size=block_size,
            num_layers=num_layers,
            layers=layers,
            mask_token_id=mask_token_id,
            window=window,
            draft_vocab_size=draft_vocab_size,
            causal=causal,
            full_layers=full_layers,
            eps=eps,
            rope_scaling=rope_scaling,
            **flags,
        )
        self.layers, self.block_size, hidden = layers, block_size, base.hidden_size
        self.max_depth = self.usual_depth = block_size - self.first_slot
        self.theta = float(base.rope_theta)
        self.scaled_rope = rope_scaling and ScaledRope(rope_scaling, self.theta, base.head_size)
        # Only a scale, so it folds into fc: the function is the paper's, and it trains faster.
        self.scale_features = Standardize(len(layers) * hidden)
        self.fc, self.hidden_norm = Linear(len(layers) * hidden, hidden), RMSNorm(hidden, eps)
        sizes = hidden, base.heads, base.kv_heads, base.head_size, base.mlp_size
        self.specs = []
        for index in range(num_layers):
            own_window = None if index in (full_layers or ()) else window
            is_causal = own_window is not None if causal is None else causal
            self.specs.append(LayerSpec(*sizes, eps, index, own_window, is_causal))
        self.blocks: Any = nn.ModuleList(map(BlockLayer, self.specs))
        self.norm = RMSNorm(hidden, eps)
        self.register_buffer("calibration_bits", None, persistent=False)
        self.register_buffer("frequency_bits", None, persistent=False)
        table = torch.zeros(base.vocab_size, hidden) if own_embedding else None
        self.register_buffer("embedding", table)
        rows = torch.zeros(self.vocab_size, hidden) if own_output else None  # or see `attach`
        self.register_buffer("lm_head", rows, persistent=own_output)

    def rope(self, x: Tensor, positions: Tensor, norm: Norm) -> Tensor:
        if self.scaled_rope:
            return self.scaled_rope(x, positions, norm)
        return ops.apply_rope(x, positions, self.theta, norm=norm)

    def cos_sin(self, positions: Tensor, cache: KVCache | None) -> CosSin | None:
        if cache is None or self.frequency_bits is None:
            return None
        gain = self.scaled_rope.gain if self.scaled_rope else 1.0
        return ops.rope_cos_sin(positions, self.frequency_bits.view(torch.float32), gain)

    def begin(
        self, features: Tensor, next_embeddings: Tensor, positions: Tensor, cache: KVCache | None
    ) -> tuple[State, ContextKV]:
        c = self.hidden_norm(self.fc(self.scale_features(features[..., : self.fc.in_features])))
        rope = self.rope, self.cos_sin(positions, cache)
        layers = [layer.store_text(c, positions, cache, *rope) for layer in self.blocks]
        return (positions, *causal_span(positions, cache, NO_WINDOW)), ContextKV(layers, cache)

    def look_up(self, table: Tensor, tokens: Tensor) -> Tensor:
        """An image's id, past the vocabulary, gets the last row."""
        return F.embedding(tokens.clamp(max=len(table) - 1), table)

    def new_block(self, embed: Embed, roots: Roots, depth: int) -> tuple[Tensor, Block]:
        """The first layer's input [B, R, S, H]. A causal block ends at the last slot needed."""
        size = self.first_slot + depth if self.options["causal"] else self.block_size
        offsets = torch.arange(1, size + 1, device=roots.tokens.device)
        tokens = F.pad(roots.tokens[..., None], (0, size - 1), value=self.options["mask_token_id"])
        x = embed(tokens.flatten(1))
        if self.embedding is not None:
            x = self.look_up(self.embedding, tokens.flatten(1)).to(x.dtype)
        positions, end, first = (part[..., None] for part in roots.state)
        ends, windows = end + offsets, {spec.window for spec in self.specs}
        firsts = {w: first.maximum(ends - w) if w else first.repeat(1, 1, size) for w in windows}
        positions = positions + offsets
        cos_sin = self.cos_sin(positions.flatten(1), roots.context.cache)
        block = Block(positions, ends, firsts, roots.context, self.rope, cos_sin, end[:, 0, 0])
        return x.unflatten(1, tokens.shape[1:]), block

    def run_block(self, embed: Embed, roots: Roots, depth: int) -> Tensor:
        """The final states [B, R, depth, H] of the slots that predict each depth."""
        x, block = self.new_block(embed, roots, depth)
        for layer in self.blocks:
            x = layer(x, block)
        return self.norm(x[:, :, self.first_slot : self.first_slot + depth])

    def calibration_table(self, depth: int) -> Tensor:
        """[3, depth]. A frozen head keeps it, since a CUDA graph can copy nothing from the host."""
        if self.calibration_bits is not None:
            return self.calibration_bits.view(torch.float32)[:, :depth]
        rows = [self.calibration_at(d) for d in range(depth)]
        return torch.tensor(rows, dtype=torch.float32, device=self.lm_head.device).T.contiguous()

    def best_tokens(self, states: Tensor, roots: Roots, k: int) -> tuple[Tensor, Tensor]:
        """Log-probabilities and tokens [B, R, depth, k]: `top_tokens` for all depths at once."""
        depth, noise = states.shape[2], roots.noise
        if noise is not None:
            positions = noise.positions[..., None] + torch.arange(depth, device=states.device)
            noise = noise._replace(positions=positions.flatten(1))
        settings = self.token_ids, self.calibration_table(depth), self.for_drafting(self.lm_head)
        log_probs, tokens = ops.top_tokens(states.flatten(1, 2), k, noise, *settings)
        return log_probs.view(*states.shape[:3], k), tokens.view(*states.shape[:3], k)

    def block_logits(self, states: Tensor) -> tuple[Tensor, ...]:
        """[B, R, V] for each depth, from one pass over the output matrix."""
        return ops.linear(states, self.for_drafting(self.lm_head)).unbind(2)

    def propose_candidates(self, embed: Embed, roots: Roots, search: BeamSearch) -> None:
        states = self.run_block(embed, roots, search.depth)
        if search.takes_blocks:
            log_probs, tokens = self.best_tokens(states, roots, search.k)
            search.extend_block(log_probs[..., None, :], tokens[..., None, :])
            return
        for logits in self.block_logits(states):
            search.extend(*search.top_logits(logits, search.k))

    def unroll_for_training(self, embed: Embed, roots: Roots, tokens: Tensor) -> Iterator[Tensor]:
        return iter(self.run_block(embed, roots, tokens.shape[2]).unbind(2))

    def output(self, depth: int) -> Tensor:
        return self.lm_head

    def new_cache(self, batch: int, slots: int) -> KVCache:
        sizes = len(self.specs), self.specs[0].kv_heads, self.specs[0].head_size
        return KVCache.empty(*sizes, batch, slots, self.fc.weight)

    def spare_slots(self, width: int, depth: int) -> int:
        return self.block_size

    def values_per_root(self, width: int) -> int:
        return max(width, self.block_size) * self.vocab_size

    def like(self) -> Tensor:
        return self.lm_head

    def attach(self, model: BaseModel) -> None:
        feature_layers(model.spec, list(self.layers), from_top=0)
        options, rows = self.options, model.output.restricted_to(self.token_ids).weight
        # Most imports only hold copies of the base model's matrices.
        if self.embedding is not None and is_copy_of(self.embedding, model.embed, model.device):
            self.embedding, options["own_embedding"] = None, False
        if not options["own_output"] or is_copy_of(self.lm_head, rows.__getitem__, model.device):
            self.register_buffer("lm_head", rows, persistent=False)
            options["own_output"] = False

    def workloads(self, depth_share: float = 0.0) -> tuple[Workload, Workload]:
        once, each = super().workloads(depth_share)
        whole = replace(once, output=each.output, cached=each.cached)
        return whole, replace(each, output=0, cached=0)

    def freeze(self) -> None:
        depth = self.block_size - self.first_slot
        self.calibration_bits = self.calibration_table(depth).view(torch.int32)
        if (size := self.specs[0].head_size).bit_count() == 1:  # as fused QK norms need
            unscaled = frequencies(self.theta, size, self.lm_head.device).view(torch.int32)
            self.frequency_bits = self.scaled_rope.frequency_bits if self.scaled_rope else unscaled
        for layer in self.blocks:
            layer.freeze()

    def initialize(self, model: BaseModel, sample: Sample) -> None:
        for name in ("own_embedding", "own_output"):
            if self.options[name]:
                raise InputError(f"drafter.{name} is for imported heads, since it is not trained.")
        self.scale_features.fit(sample.features[:, : self.fc.in_features], centre=False)
