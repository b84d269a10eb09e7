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
from drafthead.kernels import ops
from drafthead.kernels.twins.drafting.block_tree import add_gains
from drafthead.models.base import BaseModel


class Reranking(DFlash):
    top_k: int  # the candidates of a depth
    rows: Tensor | None  # with a draft vocabulary: the output row of each of its tokens

    @abstractmethod
    def slots(self, embed: Embed, roots: Roots, depth: int) -> State:
        """What `queries` needs, each [B, R, depth, ...]. The first is `run_block`'s result."""

    @abstractmethod
    def queries(self, slots: State, previous: Tensor) -> Tensor:
        """[B, R, depth, M, E], for each slot and each of its `previous` tokens [B, R, depth, M]."""

    @abstractmethod
    def keys(self) -> Tensor:
        """[V, E], over the draft vocabulary."""

    def gains(self, queries: Tensor, rows: Tensor) -> Tensor:
        """[..., M, K], from queries [..., M, E] and the candidates' output rows [..., K]."""
        return (queries @ self.look_up(self.keys(), rows).to(queries.dtype).mT).float()

    def propose_candidates(self, embed: Embed, roots: Roots, search: BeamSearch) -> None:
        slots, count = self.slots(embed, roots, search.depth), max(self.top_k, search.k)
        scales = self._logit_weights(roots, search.depth)

        def rerank(
            depths: slice, log_probs: Tensor, tokens: Tensor, previous: Tensor
        ) -> tuple[Tensor, Tensor, Tensor]:
            queries = self.queries(tuple(x[:, :, depths] for x in slots), previous)
            rescored, own_scales = tokens[..., : self.top_k], scales[..., depths]
            rows = rescored if self.rows is None else self.rows[rescored]
            keyed = self.keys(), rows, own_scales.expand(tokens.shape[:3])
            return ops.rerank_tokens(log_probs, tokens, queries, *keyed, search.k)

        if search.takes_blocks:  # each depth after every candidate of the one before, in parallel
            log_probs, tokens = self.best_tokens(slots[0], roots, count)
            root = roots.tokens[..., None, None].expand_as(tokens[:, :, :1])
            previous = torch.cat([root, tokens[:, :, :-1]], dim=2)
            search.extend_block(*rerank(slice(None), log_probs, tokens, previous))
            return
        for depth, logits in enumerate(self.block_logits(slots[0])):
            log_probs, tokens = (x[:, :, None] for x in search.top_logits(logits, count))
            previous = search.tokens.view(*tokens.shape[:3], -1)
            log_probs, tokens, _ = rerank(slice(depth, depth + 1), log_probs, tokens, previous)
            search.extend(log_probs.flatten(1, 3), tokens.flatten(1, 3))

    def _logit_weights(self, roots: Roots, depth: int) -> Tensor:
        """What `top_tokens` has multiplied each depth's logits by: the `a` of `Calibration`."""
        greedy, sampled, _ = self.calibration_table(depth)
        if roots.noise is None:
            return greedy
        temperature = roots.noise.temperature[:, None, None]
        return greedy.lerp(sampled, temperature.clamp(max=1)) / temperature.clamp(min=1)

    def values_per_root(self, width: int) -> int:
        queries = self.block_size * max(self.top_k, width) * self.base.hidden_size
        return max(super().values_per_root(width), queries)

    def drafted_logits(self, embed: Embed, roots: Roots, tokens: Tensor) -> Iterator[Tensor]:
        slots = self.slots(embed, roots, tokens.shape[2])
        queries = self.queries(slots, tokens[..., None])
        for states, query in zip(slots[0].unbind(2), queries.unbind(2), strict=True):
            log_probs = (states @ self.lm_head.T).float().log_softmax(-1)
            best, rows = log_probs.topk(self.top_k)
            yield log_probs.scatter(-1, rows, add_gains(best, self.gains(query, rows)[:, :, 0]))

    def attach(self, model: BaseModel) -> None:
        super().attach(model)
        rows = None
        if (ids := self.token_ids) is not None:
            order = torch.arange(len(ids), device=ids.device)
            rows = ids.new_zeros(self.base.vocab_size).scatter(0, ids, order)
        self.register_buffer("rows", rows, persistent=False)
