"""A best-first tree whose children are samples of the head, as rejection sampling needs.

That rule is lossless only if a child's place in the tree is decided before its token is drawn. So
a node's j-th child scores as the head's j-th likeliest token would, whichever token it then draws,
and every node draws with noise of its own. No child or later sibling scores above a node, so only
earlier draws decide whether it is kept.
"""

import math
from functools import partial

import torch
from torch import Tensor

from drafthead.classes import path_of
from drafthead.decoding.batch import Batch
from drafthead.decoding.expansion import propose
from drafthead.decoding.sampling import SamplingMode, scaled, truncate
from drafthead.decoding.trees import Beam, BestFirst, TreeBuilder
from drafthead.decoding.verification.scored_tree import Samples
from drafthead.decoding.verification.verifiers import Verifier
from drafthead.drafters.base import Drafter
from drafthead.drafters.search import BeamSearch, Roots
from drafthead.errors import InputError
from drafthead.kernels import ops
from drafthead.kernels.structs import Noise, Tree, Truncation
from drafthead.models.base import BaseModel

LOGIT_RANGE = 30.0  # a token further below the best is never drawn: the top-k kernel would tie it


def check_can_sample(tree: TreeBuilder, verifier: Verifier) -> None:
    if verifier.drafts != "sampled":
        return
    if tree.lookup:
        fault = "lookup copies its tokens; leave out lookup"
    elif isinstance(tree, BestFirst) and tree.min_confidence:
        fault = "their search cannot stop early; leave out tree.min_confidence"
    elif type(tree) is Beam and tree.width > 1:
        fault = "a beam keeps a token for what follows it; use tree=best_first or tree.width=1"
    elif type(tree) not in (Beam, BestFirst):
        fault = f"{path_of(type(tree))} may choose among them; use tree=best_first"
    else:
        return
    raise InputError(f"The verifier {verifier.name} needs samples of the head, but {fault}.")


class _SampledSearch(BeamSearch):
    """For one root in each sequence."""

    def __init__(
        self, head: Drafter, roots: Roots, width: int, depth: int, batch: Batch, mode: SamplingMode
    ) -> None:
        super().__init__(roots, self._draw, width, min(width, head.vocab_size), depth)
        self.head, (self.temperature, top_k, *rest) = head, batch.settings[:4]
        self.truncation = None
        if mode.truncates:
            self.truncation = Truncation(self.temperature, top_k.clamp(max=head.vocab_size), *rest)
        # Keys for this step's noise, far past the positions of any answer, which the verifier uses
        first_key = (batch.text.lengths + 2 - batch.prompt_lengths)[:, None] << 32
        self.own_noise = Noise(torch.ones_like(self.temperature), batch.seeds, first_key)
        self.expanded: list[tuple[Tensor, Tensor, Tensor]] = []  # frontiers, their q, their draws
        self._drawn: tuple[Tensor, Tensor, Tensor] | None = None

    def _draw(
        self, x: Tensor, k: int, _: Noise | None, depth: int, is_logits: bool
    ) -> tuple[Tensor, Tensor]:
        head, width = self.head, self.frontier.shape[1]
        if not is_logits:
            x = ops.linear(x, head.drafting_output(depth))
            x = x if head.frozen_bias is None else x + head.frozen_bias
        x = x if self.truncation is None else truncate(x, self.truncation)
        x = scaled(x, self.temperature)
        x = x.masked_fill(x < x.amax(-1, keepdim=True) - LOGIT_RANGE, -math.inf)
        log_q = x.log_softmax(-1).expand(-1, width, -1).contiguous()
        noise = self.own_noise._replace(positions=self.own_noise.positions + self.frontier)
        scores, tokens = log_q.topk(k).values, ops.top_tokens(log_q, k, noise, head.token_ids)[1]
        self._drawn = scores, tokens, log_q
        return scores, tokens

    def extend(self, log_probs: Tensor, tokens: Tensor) -> None:
        if not (self._drawn and log_probs is self._drawn[0] and tokens is self._drawn[1]):
            raise InputError(
                f"{type(self.head).__name__} ranks its candidates itself, so its drafts cannot be "
                "sampled as this verifier needs; use verifier=exact."
            )
        self.expanded.append((self.frontier, self._drawn[2], tokens))
        super().extend(log_probs, tokens)


def sample_tree(
    builder: TreeBuilder,
    head: Drafter,
    model: BaseModel,
    roots: Roots,
    batch: Batch,
    mode: SamplingMode,
) -> tuple[Tree, Samples]:
    """The head's distribution has the base model's temperature and truncation, and no penalty."""
    width, depth = (min(size, max(builder.nodes - 1, 1)) for size in (builder.width, builder.depth))
    search = _SampledSearch(head, roots, width, depth, batch, mode)
    propose(head, model.embed, roots, search)
    pool, size, vocab = search.pool, search.pool.tokens.shape[1], model.spec.vocab_size
    arange = partial(torch.arange, device=pool.tokens.device)
    numbered = pool._replace(tokens=arange(size).repeat(batch.size, 1))
    tree = ops.select_tree(numbered, min(builder.nodes, size), builder.depth)
    candidates, nodes = tree.tokens, tree.tokens.shape[1]

    # Each node's row among those that were expanded. The pool lists their children in that order.
    frontiers, log_q, children = (torch.cat(x, 1) for x in zip(*search.expanded, strict=True))
    is_expanded, rows = (candidates[..., None] == frontiers[:, None]).max(-1)
    is_selected = torch.zeros_like(numbered.tokens, dtype=torch.bool)
    is_selected.scatter_(1, candidates, tree.valid)
    is_kept = is_selected[:, 1:].unflatten(1, (-1, search.k)).take_along_dim(rows[..., None], 1)
    own_q = log_q.take_along_dim(rows[..., None], 1).exp().nan_to_num(0)  # if the head overflowed
    ids = arange(head.vocab_size) if head.token_ids is None else head.token_ids
    q = own_q.new_zeros(batch.size, nodes, vocab).index_copy_(2, ids, own_q)
    samples = Samples(
        q, children.take_along_dim(rows[..., None], 1), is_kept & is_expanded[..., None]
    )

    tokens = pool.tokens.gather(1, candidates)
    probs = q.flatten(1).gather(1, tree.parents * vocab + tokens.clamp(max=vocab - 1))
    draft_probs = probs.masked_fill(candidates == 0, 1) * tree.valid
    return tree._replace(tokens=tokens, draft_probs=draft_probs), samples
