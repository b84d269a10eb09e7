"""DSpark: DFlash with a low-rank bias from the previous token, and a confidence head.

With h the final state of a depth's slot, and a the token before the one that it predicts:

    logits ← output·h + W₂·W₁[a]
    confidence ← sigmoid(linear([h, W₁[a]]))

The confidence head is trained and exported, for engines that cut a chain short with it. A tree
spends its nodes by the calibrated probabilities, so decoding does not run it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.drafters.dflash import DFlash
from drafthead.drafters.search import BeamSearch, Embed, Roots
from drafthead.errors import require_count, require_flag
from drafthead.kernels import ops
from drafthead.models.base import ModelSpec


class DSpark(DFlash):
    def __init__(
        self,
        base: ModelSpec,
        *,
        markov_rank: int,
        enable_confidence_head: bool = True,
        confidence_head_with_markov: bool = True,
        sample_from_anchor: bool = True,
        **backbone: Any,
    ) -> None:
        require_count("drafter.markov_rank", markov_rank)
        require_flag("drafter.enable_confidence_head", enable_confidence_head)
        require_flag("drafter.confidence_head_with_markov", confidence_head_with_markov)
        super().__init__(base, sample_from_anchor=sample_from_anchor, **backbone)
        self.options |= {
            "markov_rank": markov_rank,
            "enable_confidence_head": enable_confidence_head,
            "confidence_head_with_markov": confidence_head_with_markov,
        }
        self.markov_in = nn.Parameter(0.02 * torch.randn(base.vocab_size, markov_rank))
        self.markov_out = nn.Parameter(0.02 * torch.randn(self.vocab_size, markov_rank))
        inputs = base.hidden_size + markov_rank * confidence_head_with_markov
        self.confidence = nn.Linear(inputs, 1) if enable_confidence_head else None

    def propose_candidates(self, embed: Embed, roots: Roots, search: BeamSearch) -> None:
        """The bias can raise any token, so a depth's candidates must wait for their parents."""
        markov_out = self.for_drafting(self.markov_out)
        for logits in self.block_logits(self.run_block(embed, roots, search.depth)):
            previous = self.look_up(self.markov_in, search.tokens).unflatten(
                1, (logits.shape[1], -1)
            )
            shared = logits[:, :, None].expand(*previous.shape[:3], -1)
            logits = ops.linear(previous, markov_out, residual=shared).flatten(1, 2)
            search.extend(*search.top_logits(logits, search.k))

    def unroll_for_training(self, embed: Embed, roots: Roots, tokens: Tensor) -> Iterator[Tensor]:
        states = self.run_block(embed, roots, tokens.shape[2])
        previous = self.look_up(self.markov_in, tokens).to(states.dtype)
        return iter(torch.cat([states, previous], dim=-1).unbind(2))

    def output(self, depth: int) -> Tensor:
        """Both terms as one matrix. Decoding and `loss=dspark` take the two apart."""
        return torch.cat([self.lm_head.to(self.markov_out.dtype), self.markov_out], dim=1)

    def vocabulary_weights(self, depth: int) -> set[Tensor]:
        return {self.markov_in, self.markov_out}
