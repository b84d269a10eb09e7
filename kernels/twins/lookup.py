"""Context lookup (n-gram drafting): proposing what followed earlier copies of the last tokens."""

import math

import torch
from torch import Tensor

from drafthead.kernels.structs import Candidates, History

MAX_NGRAM = 16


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

    After m matching tokens, the next has the probability m / (m + pseudocount). Chain k's first
    token is k + 1 times less likely than that. A node that is already in the pool keeps the higher
    of its two scores, and its reserved entry stays unused. Chains share no nodes with each other.
    """
    _, num_chains, length = chains.shape
    index = torch.arange(pool.tokens.shape[1], device=chains.device)
    entry = len(index) - num_chains * length
    drafted = (index > 0) & (index < entry)
    for k in range(num_chains):
        node, score = torch.zeros_like(match_lengths[:, :1]), torch.zeros_like(pool.scores[:, :1])
        score = torch.where(match_lengths[:, k, None] > 0, score - math.log(k + 1), -math.inf)
        for i in range(length):
            token, m = chains[:, k, i, None], match_lengths[:, k, None] + i
            pool.tokens[:, entry, None], pool.parents[:, entry, None] = token, node
            pool.scores[:, entry] = -math.inf
            same = (pool.parents == node) & (pool.tokens == token) & (drafted | (index == entry))
            node = same.byte().argmax(1, keepdim=True)  # the first, which is `entry` if it is new
            known = pool.scores.gather(1, node)
            extended = score + (m / (m + pseudocount)).log()
            score = torch.where(m > i, torch.maximum(extended, known), score)
            pool.scores.scatter_(1, node, torch.maximum(score, known))
            entry += 1
