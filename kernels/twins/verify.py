"""Verification: accepting a path, committing its KV entries, and appending its tokens."""

import torch
from torch import Tensor

from drafthead.kernels.structs import Sequences, Tree


def accept_path(tree: Tree, sampled: Tensor, max_depth: int) -> tuple[Tensor, Tensor, Tensor]:
    """Accept the longest path on which each token is its parent's `sampled` token [B, N].

    `sampled` is the base model's choice at each node. Returns the path's nodes [B, P], the
    sampled token at each, and its depth [B], which is the number of draft tokens accepted. Past
    that depth the path repeats its last node.
    """
    matches = tree.valid & (tree.tokens == sampled.gather(1, tree.parents)) | (tree.depths == 0)
    accepted = (matches[:, None] | ~tree.mask).all(-1)
    depth, last = (tree.depths * accepted).max(-1)
    on_path = tree.mask.take_along_dim(last[:, None, None], dim=1)  # [B, 1, N]
    depths = torch.arange(max_depth + 1, device=sampled.device).clamp(max=depth[:, None])
    path = (on_path & (tree.depths[:, None] == depths[..., None])).byte().argmax(-1)
    return path, sampled.gather(1, path), depth


def commit_kv(cache: Tensor, lengths: Tensor, path: Tensor) -> None:
    """Copy slot `lengths + path[j]` to `lengths + j` in a cache [layers, 2, B, heads, S, D]."""
    seqs = torch.arange(len(path), device=path.device)[:, None]
    depths = torch.arange(path.shape[1], device=path.device)
    start = lengths[:, None]
    cache[:, :, seqs, :, start + depths] = cache[:, :, seqs, :, start + path]


def append_tokens(text: Sequences, tokens: Tensor, depth: Tensor, stops: Tensor) -> None:
    """Add `tokens[: depth + 1]` to each running sequence, up to its limit or first stop token.

    `stops` is [B, K], and K is a power of two.
    """
    depths = torch.arange(tokens.shape[1], device=tokens.device)
    is_stop = (tokens[..., None] == stops[:, None]).any(-1)
    slots = text.lengths[:, None] + 1 + depths
    emit = (depths <= depth[:, None]) & (slots < text.limits[:, None]) & ~text.done[:, None]
    emit &= is_stop.cumsum(1) - is_stop.long() == 0
    count = emit.sum(1)
    ends_step = depths == count[:, None] - 1
    text.tokens.scatter_(1, slots, torch.where(emit, tokens, text.tokens.gather(1, slots)))
    text.ends_step.scatter_(1, slots, torch.where(emit, ends_step, text.ends_step.gather(1, slots)))
    text.lengths.add_(count)
    text.done.logical_or_((emit & is_stop).any(1) | (text.lengths + 1 >= text.limits))
