"""DSpine: a causal DFlash whose slots tell the next one, after each layer, what they will predict.

Each token has a fixed code: its output row, whitened, with a mean square of 1. After layer l:

    f[k] ← Rₗ·x[k], scaled as a code is; f[0] is the root's code
    x[k] ← x[k] + rms(x[k]) · Wₗ·(sigmoid(G₁·f[k] + G₂·f[k - 1] + b) ⊙ M·f[k - 1]), for k ≥ 1

After the token a, a depth's best tokens are scored again, by redoing the last of these writes with
a's code as f[k - 1]; see reranking.py.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.drafters.base import Sample
from drafthead.drafters.layers import Linear
from drafthead.drafters.reranking import Reranking
from drafthead.drafters.search import Embed, Roots, State
from drafthead.errors import InputError, require_count
from drafthead.kernels import ops
from drafthead.kernels.structs import Norm
from drafthead.models.base import BaseModel, ModelSpec

FORCED_LAYERS = 3  # those in which the curriculum gives a block the true tokens' codes
TO_CODE_SCALE = Norm(None, 1e-20)  # a mean square of 1


def whiten(rows: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Unit codes [V, rank] of the rows' directions, and their principal axes [rank, H]."""
    centred = F.normalize(rows.float(), dim=-1)
    centred -= centred.mean(0)
    variances, axes = torch.linalg.eigh(centred.T @ centred)
    variances, axes = variances[-rank:].clamp(min=1e-6 * variances[-1]), axes[:, -rank:]
    return F.normalize(centred @ (axes * variances.rsqrt()), dim=-1), axes.T


class DSpine(Reranking):
    codes: Tensor
    joined_weight: Tensor | None  # see `_joined`; kept once it is frozen
    joined_bias: Tensor
    sending_weight: Tensor

    def __init__(
        self,
        base: ModelSpec,
        *,
        transfer_dim: int | None,
        message_dim: int,
        transition_top_k: int,
        causal: bool = True,
        **backbone: Any,
    ) -> None:
        hidden = base.hidden_size
        rank = min(1024, hidden, base.vocab_size - 1) if transfer_dim is None else transfer_dim
        require_count("drafter.transfer_dim", rank, most=hidden)
        require_count("drafter.message_dim", message_dim)
        require_count("drafter.transition_top_k", transition_top_k)
        if causal is not True or backbone.get("sample_from_anchor"):
            raise InputError("DSpine needs causal to be true, and sample_from_anchor false.")
        super().__init__(base, causal=causal, **backbone)
        self.options |= {
            "transfer_dim": rank,
            "message_dim": message_dim,
            "transition_top_k": transition_top_k,
        }
        self.top_k, self.code_norm = min(transition_top_k, self.vocab_size), rank**0.5
        self.register_buffer("codes", torch.zeros(base.vocab_size, rank))
        self.readouts: Any = nn.ModuleList(Linear(hidden, rank) for _ in self.blocks)
        self.writes: Any = nn.ModuleList(Linear(message_dim, hidden) for _ in self.blocks)
        self.message, self.predecessor_gate = Linear(rank, message_dim), Linear(rank, message_dim)
        self.receiver_gate = Linear(rank, message_dim, bias=True)
        for name in ("joined_weight", "joined_bias", "sending_weight"):
            self.register_buffer(name, None, persistent=False)
        for weight in (*self.writes.parameters(), self.predecessor_gate.weight):
            nn.init.zeros_(weight)
        nn.init.zeros_(self.receiver_gate.bias)

    def code(self, tokens: Tensor) -> Tensor:
        return self.code_norm * self.look_up(self.codes, tokens)

    def _joined(self) -> tuple[Tensor, Tensor, Tensor]:
        """A weight and a bias for [G₁·f + b, G₂·f, M·f] in one GEMM, and one for the last two."""
        if self.joined_weight is not None:
            return self.joined_weight, self.joined_bias, self.sending_weight
        gate, bias = self.receiver_gate.weight, self.receiver_gate.bias
        weight = torch.cat([gate, self.predecessor_gate.weight, self.message.weight])
        return weight, F.pad(bias, (0, 2 * len(gate))), weight[len(gate) :]

    def _sent_by(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        """[G₂·f, M·f], with the tokens' codes as f."""
        return ops.linear(self.code(tokens).to(dtype), self._joined()[2])

    def run_layers(
        self, embed: Embed, roots: Roots, depth: int, forced: tuple[Tensor, Tensor] | None = None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each layer, [B, R, depth, ...]: x after its write, x before it, and G₁·f + b.

        `forced` says which blocks [B, R] get the codes of the true tokens [B, R, depth].
        """
        x, block = self.new_block(embed, roots, depth)
        tokens = roots.tokens[..., None] if forced is None else forced[1]
        known = F.pad(self._sent_by(tokens, x.dtype), (0, 0, 1, 0))  # the root's slot is sent 0
        weight, bias, _ = self._joined()
        for index, layer in enumerate(self.blocks):
            before = layer(x, block)
            projected = ops.linear(self.readouts[index](before), weight, bias, norm=TO_CODE_SCALE)
            gate, sent = projected.tensor_split([self.message.out_features], dim=-1)
            sent = torch.cat([known[:, :, :2], sent[:, :, 1:-1]], dim=2)
            if forced is not None and index < FORCED_LAYERS:
                sent = known.where(forced[0][..., None, None], sent)
            message = ops.gated_message(before, gate, sent[..., None, :])[..., 0, :]
            x = self.writes[index](message, residual=before)
            yield x[:, :, 1:], before[:, :, 1:], gate[:, :, 1:]

    def slots(self, embed: Embed, roots: Roots, depth: int) -> State:
        *_, (after, before, gate) = self.run_layers(embed, roots, depth)
        return self.norm(after), before, gate

    def run_block(self, embed: Embed, roots: Roots, depth: int) -> Tensor:
        return self.slots(embed, roots, depth)[0]

    def queries(self, slots: State, previous: Tensor) -> Tensor:
        states, before, gate = slots
        message = ops.gated_message(before, gate, self._sent_by(previous, before.dtype))
        return self.norm(before[..., None, :] + self.writes[-1](message)) - states[..., None, :]

    def keys(self) -> Tensor:
        return self.lm_head

    def freeze(self) -> None:
        super().freeze()
        self.joined_weight, self.joined_bias, self.sending_weight = self._joined()

    def initialize(self, model: BaseModel, sample: Sample) -> None:
        super().initialize(model, sample)
        codes, axes = whiten(model.output.weight, self.codes.shape[1])
        self.codes.copy_(codes)
        for readout in self.readouts:
            readout.weight.copy_(axes)
