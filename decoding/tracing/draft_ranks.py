"""Where a head ranks the tokens of a given text, found by the code that drafts."""

from collections.abc import Container
from functools import partial

import torch
from torch import Tensor

from drafthead.decoding.expansion import propose, top_tokens
from drafthead.drafters.base import Drafter
from drafthead.drafters.search import BeamSearch, Embed, Roots, State


class _ForcedSearch(BeamSearch):
    """A chain that follows a given text, and notes the rank of each of its tokens."""

    def __init__(self, head: Drafter, roots: Roots, text: Tensor, k: int) -> None:
        super().__init__(roots, partial(top_tokens, head), 1, k, text.shape[2])
        self.text, self.ranks = text, list[Tensor]()

    def extend(self, log_probs: Tensor, tokens: Tensor) -> None:
        self.tokens = self.text[..., self.extended].contiguous()
        log_probs, tokens = (x.reshape(*self.tokens.shape, self.k) for x in (log_probs, tokens))
        order = log_probs.argsort(descending=True, stable=True)
        is_found, places = (tokens.gather(2, order) == self.tokens[..., None]).max(-1)
        self.ranks.append((places + 1) * is_found)
        self.extended += 1

    def reorder(self, state: State) -> State:
        return state


def draft_ranks(head: Drafter, embed: Embed, roots: Roots, text: Tensor, most: int) -> Tensor:
    """For the `text` [B, R, depth] after each root: each token's rank among its parent's children.

    The head's first choice has the rank 1, and a token that is not among its `most` best has 0.
    """
    search = _ForcedSearch(head, roots, text, min(most, head.vocab_size))
    propose(head, embed, roots, search)
    return torch.stack(search.ranks, dim=2)


def draft_vocabulary(head: Drafter) -> Container[int]:
    return range(head.vocab_size) if head.token_ids is None else set(head.token_ids.tolist())
