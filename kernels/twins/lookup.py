"""Context lookup: what followed earlier occurrences of the text's last tokens."""

import math

import torch
from torch import Tensor

from drafthead.kernels.structs import Candidates, History

LONGEST_MATCH = 16


def find_chains(history: History, chains: int, length: int) -> tuple[Tensor, Tensor]:
    """For each of B * R roots, the continuations [chains, length] of the best earlier matches.

    Also returns how many tokens each one matches, 0 for none. A longer match is better, then a
    later one; no two chains start alike. A chain that runs into the root goes round again.
    """
    tokens, first, root = history.tokens, history.first[..., None], history.root[..., None]
    slots = torch.arange(tokens.shape[1], device=tokens.device)
    text = tokens[:, None].expand(-1, root.shape[1], -1)  # [B, R, S]
    alive, matched = slots < root, torch.zeros_like(text)
    for back in range(LONGEST_MATCH):
        same = text.roll(back, -1) == text.gather(-1, (root - back).clamp(min=0))
        alive = alive & same & (slots - back >= first)
        matched += alive
    found, lengths = [], []
    for _ in range(chains):
        end = (matched * len(slots) + slots).argmax(-1, keepdim=True)
        lengths.append(matched.gather(-1, end))
        ahead = torch.arange(length, device=tokens.device) % (root - end).clamp(min=1)
        found.append(text.gather(-1, torch.where(lengths[-1] > 0, end + 1 + ahead, root)))
        matched = matched * (text.roll(-1, -1) != found[-1][..., :1])
    return torch.stack(found, dim=2).flatten(0, 1), torch.cat(lengths, dim=2).flatten(0, 1)


def offer_chains(pool: Candidates, chains: Tensor, matched: Tensor, doubt: float) -> None:
    """Merge `chains` [B, K, L] into the pool, whose last K * L places are kept for them.

    After a match of m tokens, the next is right with the chance m / (m + doubt). The first token
    of chain k is k + 1 times less likely than that. A node that the pool has keeps the better of
    its two scores, and leaves its place unused. No two chains start alike, so they share none.
    """
    _, count, length = chains.shape
    index = torch.arange(pool.tokens.shape[1], device=chains.device)
    place = len(index) - count * length
    drafted = (index > 0) & (index < place)
    for k in range(count):
        node, score = torch.zeros_like(matched[:, :1]), torch.zeros_like(pool.scores[:, :1])
        score = torch.where(matched[:, k, None] > 0, score - math.log(k + 1), -math.inf)
        for i in range(length):
            token, m = chains[:, k, i, None], matched[:, k, None] + i
            pool.tokens[:, place, None], pool.parents[:, place, None] = token, node
            pool.scores[:, place] = -math.inf
            same = (pool.parents == node) & (pool.tokens == token) & (drafted | (index == place))
            node = same.byte().argmax(1, keepdim=True)  # the first, which is `place` if it is new
            known = pool.scores.gather(1, node)
            score = torch.where(m > i, torch.maximum(score + (m / (m + doubt)).log(), known), score)
            pool.scores.scatter_(1, node, torch.maximum(score, known))
            place += 1
