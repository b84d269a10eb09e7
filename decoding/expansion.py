"""Asking a head for the candidates of a tree."""

from functools import partial

from torch import Tensor

from drafthead.drafters.base import Drafter
from drafthead.drafters.search import BeamSearch, Embed, Roots
from drafthead.errors import InputError
from drafthead.kernels import ops
from drafthead.kernels.structs import Candidates, Noise


def expand(
    head: Drafter, embed: Embed, roots: Roots, width: int, depth: int, spare: int = 0
) -> tuple[Candidates, Tensor]:
    """Give `width` children to each of the `width` best nodes of every depth.

    Returns all the candidates, with `spare` places after them, and the best of the last depth.
    """
    k = min(width, head.vocab_size)
    search = BeamSearch(roots, partial(top_tokens, head), width, k, depth, spare)
    propose(head, embed, roots, search)
    return search.pool, search.frontier


def propose(head: Drafter, embed: Embed, roots: Roots, search: BeamSearch) -> None:
    head.propose_candidates(embed, roots, search)
    if search.extended != search.depth:
        raise InputError(
            f"{type(head).__name__}.propose_candidates must call search.extend once for each of "
            f"search.depth={search.depth} depths, not {search.extended} times."
        )


def top_tokens(
    head: Drafter, x: Tensor, k: int, noise: Noise | None, depth: int, is_logits: bool = False
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and tokens [B, N, k]. With the base model's noise, more are accepted."""
    output = () if is_logits else (head.drafting_output(depth), head.frozen_bias)
    return ops.top_tokens(x, k, noise, head.token_ids, head.calibration_at(depth), *output)
