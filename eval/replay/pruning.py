"""A best-first tree without the nodes that cannot change how much of a known text it accepts.

No child scores above its parent. So a node that scores below the text's own path, or below as many
others as the tree holds, has no descendant that could take a place from that path, and the head
need not be asked for its children. The shapes then depend on values, which suits only a CPU.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from drafthead.decoding.expansion import top_tokens
from drafthead.decoding.trees import BestFirst, TreeBuilder
from drafthead.drafters.base import Drafter, call_step
from drafthead.drafters.search import Embed, Roots, State, new_pool, reorder
from drafthead.kernels import ops
from drafthead.kernels.structs import Tree

NARROW = 4  # up to this width, scoring the text's path costs about what it saves
ROUNDING = 0.01  # between a score in one pass and in another


def applies(tree: TreeBuilder, head: Drafter | None) -> bool:
    """Lookup may raise the score of a node that was passed over, and `min_confidence` sums them."""
    if head is None or not head.can_stop_early or type(tree) is not BestFirst:
        return False
    return tree.lookup is None and not tree.min_confidence and tree.width > NARROW


def build(tree: TreeBuilder, head: Drafter, embed: Embed, roots: Roots, text: Tensor) -> Tree:
    """For roots [1, R], and the `text` [R, depth + 1] that begins with each. Compare `expand`."""
    width, depth = (min(size, max(tree.nodes - 1, 1)) for size in (tree.width, tree.depth))
    k = min(width, head.vocab_size)
    widths = [min(width, k**d) for d in range(depth)]
    pool = new_pool(roots, 1 + k * sum(widths))
    pool.scores[:, 1:] = -math.inf
    nodes, start = min(tree.nodes, pool.scores.shape[1]), 1
    floor = _score_of_text(head, embed, roots, text[:, : depth + 1], k)[:, None] - ROUNDING
    frontier, tokens = pool.parents[:, :1], text[:, :1]
    places = torch.arange(len(text), device=text.device)[:, None]  # of each node's state
    for d in range(depth):
        least = pool.scores.topk(nodes).values[:, -1:]
        wanted = pool.scores.gather(1, frontier) >= least.maximum(floor)
        if not wanted.any():
            break
        owners = wanted.nonzero()[:, 0]
        state, *best = _children(head, embed, roots, places[wanted], tokens[wanted], owners, d, k)
        log_probs = pool.scores.new_full((*wanted.shape, k), -math.inf)
        children = torch.zeros_like(log_probs, dtype=torch.int64)
        log_probs[wanted], children[wanted] = best
        frontier, origins, tokens = ops.grow_tree(pool, start, frontier, log_probs, children, width)
        places = (wanted.flatten().cumsum(0) - 1).view_as(wanted).gather(1, origins)
        roots, start = replace(roots, state=state), start + widths[d] * k
    return ops.select_tree(pool, nodes, tree.depth)


def _score_of_text(head: Drafter, embed: Embed, roots: Roots, text: Tensor, k: int) -> Tensor:
    """[R]: of each text's path, as far as its tokens are among their parents' k best children."""
    scores = torch.zeros(len(text), device=text.device)
    owners = places = torch.arange(len(text), device=text.device)
    for d in range(text.shape[1] - 1):
        found = _children(head, embed, roots, places, text[owners, d], owners, d, k)
        state, log_probs, children = found
        places, ranks = (children == text[owners, d + 1, None]).nonzero().unbind(1)
        if not len(places):
            break
        roots, owners = replace(roots, state=state), owners[places]
        scores[owners] += log_probs[places, ranks]
    return scores


def _children(
    head: Drafter,
    embed: Embed,
    roots: Roots,
    places: Tensor,  # [M]: of the nodes' states, in `roots.state`
    tokens: Tensor,  # [M]
    owners: Tensor,  # [M]: their trees
    depth: int,
    k: int,
) -> tuple[State, Tensor, Tensor]:
    """The nodes' new states, and the log-probabilities and tokens [M, k] of their best children."""
    state = reorder(roots.state, places[None])
    state, vectors = call_step(head, embed, state, tokens[None], depth, roots.context)
    noise = roots.noise and roots.noise._replace(positions=roots.noise.positions[:, owners] + depth)
    log_probs, children = top_tokens(head, vectors, k, noise, depth)
    return state, log_probs[0], children[0]
