"""Block drafters that score each depth's best tokens again, given the token before.

A candidate c's logit gains ⟨query(its slot, the token before), key(c)⟩. The candidates share out
the probability that they had together, and every other token keeps its own. So a chain is the
greedy walk of the authors' code, and a tree's scores are still those of one distribution.
"""

from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from drafthead.drafters.dflash import DFlash
from drafthead.drafters.search import BeamSearch, Embed, Roots, State
from drafthead.models.base import BaseModel


def rerank(log_probs: Tensor, gains: Tensor) -> Tensor:
    """Both are [..., K]."""
    total = log_probs.logsumexp(-1, keepdim=True).clamp(max=0)
    return (log_probs + gains).log_softmax(-1) + total


class Reranking(DFlash):
    top_k: int  # the candidates of a depth
    rows: Tensor | None  # with a draft vocabulary: the output row of each of its tokens

    @abstractmethod
    def slots(self, embed: Embed, roots: Roots, depth: int) -> State:
        """What `queries` needs, each [B, R, depth, ...]. The first is `run_block`'s result."""

    @abstractmethod
    def queries(self, slots: State, previous: Tensor) -> Tensor:
        """[B, R, N, E], for the tokens `previous` [B, R, N]. `slots` has N or 1 on that axis."""

    @abstractmethod
    def keys(self) -> Tensor:
        """[V, E], over the draft vocabulary."""

    def gains(self, queries: Tensor, rows: Tensor) -> Tensor:
        """[..., N, K], from queries [..., N, E] and the candidates' output rows [..., K]."""
        return (queries @ self.look_up(self.keys(), rows).to(queries.dtype).mT).float()

    def propose_candidates(self, embed: Embed, roots: Roots, search: BeamSearch) -> None:
        slots, top_k = self.slots(embed, roots, search.depth), self.top_k
        for depth, logits in enumerate(self.block_logits(slots[0], roots)):
            log_probs, tokens = search.top_logits(logits, max(top_k, search.k))
            previous = search.tokens.unflatten(1, (logits.shape[1], -1))  # [B, R, W]
            queries = self.queries(tuple(x[:, :, depth, None] for x in slots), previous)
            rows = tokens[..., :top_k] if self.rows is None else self.rows[tokens[..., :top_k]]
            gains = self.gains(queries, rows) * self._logit_weight(roots, depth)
            log_probs, tokens = (
                x[:, :, None].expand(*previous.shape, -1) for x in (log_probs, tokens)
            )
            scores = rerank(log_probs[..., :top_k], gains)
            if search.k > top_k:
                scores = torch.cat([scores, log_probs[..., top_k:]], dim=-1)
            best, ranks = scores.topk(search.k)
            search.extend(best.flatten(1, 2), tokens.gather(3, ranks).flatten(1, 2))

    def _logit_weight(self, roots: Roots, depth: int) -> Tensor | float:
        """What `top_logits` has multiplied the logits by: the `a` of `Calibration`."""
        greedy, sampled, _ = self.calibration_at(depth)
        if roots.noise is None:
            return greedy
        temperature = roots.noise.temperature[:, None, None, None]
        return (greedy + (sampled - greedy) * temperature.clamp(max=1)) / temperature.clamp(min=1)

    def drafted_logits(self, embed: Embed, roots: Roots, tokens: Tensor) -> Iterator[Tensor]:
        slots = self.slots(embed, roots, tokens.shape[2])
        log_probs = (slots[0] @ self.lm_head.T).float().log_softmax(-1)
        best, rows = log_probs.topk(self.top_k)
        gains = self.gains(self.queries(slots, tokens)[..., None, :], rows)[..., 0, :]
        return iter(log_probs.scatter(-1, rows, rerank(best, gains)).unbind(2))

    def attach(self, model: BaseModel) -> None:
        super().attach(model)
        rows = None
        if (ids := self.token_ids) is not None:
            order = torch.arange(len(ids), device=ids.device)
            rows = ids.new_zeros(self.base.vocab_size).scatter(0, ids, order)
        self.register_buffer("rows", rows, persistent=False)
