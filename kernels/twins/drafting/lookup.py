"""Context lookup (n-gram drafting): proposing what followed earlier copies of the last tokens."""

import math

import torch
from torch import Tensor

from drafthead.kernels.structs import Candidates, History

MAX_NGRAM = 16
LEAST_SHARE = 0.01  # of its chance that a token keeps, however sure the head is of another


def find_chains(history: History, num_chains: int, length: int) -> tuple[Tensor, Tensor]:
    """The continuations [B * R, num_chains, length] of the best n-gram matches of each root.

    Also returns each match's length, 0 for no match. Longer matches rank first, then later ones,
    and no two chains have the same first token. A chain that reaches the root repeats itself.
    """
    tokens, first, root = history.tokens, history.first[..., None], history.root[..., None]
    slots = torch.arange(tokens.shape[1], device=tokens.device)
    text = tokens[:, None].expand(-1, root.shape[1], -1)  # [B, R, S]
    matching, matched = slots < root, torch.zeros_like(text)
    for back in range(MAX_NGRAM):
        same = text.roll(back, -1) == text.gather(-1, (root - back).clamp(min=0))
        matching = matching & same & (slots - back >= first)
        matched += matching
    chains, lengths = [], []
    for _ in range(num_chains):
        end = (matched * len(slots) + slots).argmax(-1, keepdim=True)
        lengths.append(matched.gather(-1, end))
        offsets = torch.arange(length, device=tokens.device) % (root - end).clamp(min=1)
        chains.append(text.gather(-1, torch.where(lengths[-1] > 0, end + 1 + offsets, root)))
        matched = matched * (text.roll(-1, -1) != chains[-1][..., :1])
    return torch.stack(chains, dim=2).flatten(0, 1), torch.cat(lengths, dim=2).flatten(0, 1)


def offer_chains(
    pool: Candidates, chains: Tensor, match_lengths: Tensor, pseudocount: float
) -> None:
    """Merge `chains` [B, K, L] into the pool, whose last K * L entries are reserved for them.

    After m matching tokens, the next has the chance m / (m + pseudocount), and chain k's first
    token (k + 1)² times less. That is scaled by 1 - top + own, and is never below `own`, where
    `top` is the head's probability of its favourite there and `own` that of this token. So lookup
    yields to a head that is sure. A node that is already in the pool leaves its reserved entry
    unused. Chains share no nodes with each other.
    """
    _, num_chains, length = chains.shape
    index = torch.arange(pool.tokens.shape[1] - num_chains * length, device=chains.device)
    ranks, drafted = torch.arange(num_chains, device=chains.device), len(index)
    pool.tokens[:, drafted:], pool.scores[:, drafted:] = chains.flatten(1), -math.inf
    pool.scores.nan_to_num_(-math.inf, neginf=-math.inf)
    tokens, parents, scores = (field[:, None, :drafted].clone() for field in pool)
    node = torch.zeros_like(match_lengths)  # [B, K], like all that follows
    score = before = torch.zeros_like(node, dtype=scores.dtype)  # the node's, now and by the head
    for i in range(length):
        entry = drafted + ranks * length + i
        pool.parents[:, entry] = node
        children = (parents == node[..., None]) & (index > 0)
        same = children & (tokens == chains[..., i, None])
        best, known = (scores.where(among, -math.inf).amax(-1) for among in (children, same))
        top, own = ((x - before).exp().nan_to_num(0) for x in (best, known))
        chance = (match_lengths + i) / (match_lengths + i + pseudocount)
        chance = chance * (1 - top + own).clamp(LEAST_SHARE, 1) / (1 if i else (ranks + 1) ** 2)
        score = (score + chance.maximum(own).log()).maximum(known)
        node, before = torch.where(same.any(-1), same.byte().argmax(-1), entry), known
        pool.scores.scatter_reduce_(1, node, score.where(match_lengths > 0, -math.inf), "amax")
