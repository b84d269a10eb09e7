"""Accepting a path of a verified tree: finding it, keeping its cache, adding it to the text."""

import torch
from torch import Tensor

from drafthead.kernels.structs import Text, Tree


def accept_path(tree: Tree, chosen: Tensor, max_depth: int) -> tuple[Tensor, Tensor, Tensor]:
    """Follow the base model's tokens `chosen` [B, N] from the root as far as the tree goes.

    Returns the path's nodes [B, P], the base model's token at each, and its depth [B], which is
    the number of drafted tokens accepted. Past that depth the path repeats its last node.
    """
    follows = tree.valid & (tree.tokens == chosen.gather(1, tree.parents)) | (tree.depths == 0)
    reached = (follows[:, None] | ~tree.mask).all(-1)
    depth, last = (tree.depths * reached).max(-1)
    on_path = tree.mask.take_along_dim(last[:, None, None], dim=1)  # [B, 1, N]
    depths = torch.arange(max_depth + 1, device=chosen.device).clamp(max=depth[:, None])
    path = (on_path & (tree.depths[:, None] == depths[..., None])).byte().argmax(-1)
    return path, chosen.gather(1, path), depth


def commit_kv(cache: Tensor, lengths: Tensor, path: Tensor) -> None:
    """Copy slot `lengths + path[j]` to `lengths + j` in a cache [layers, 2, B, heads, S, D]."""
    rows = torch.arange(len(path), device=path.device)[:, None]
    places = torch.arange(path.shape[1], device=path.device)
    start = lengths[:, None]
    cache[:, :, rows, :, start + places] = cache[:, :, rows, :, start + path]


def append_tokens(text: Text, tokens: Tensor, depth: Tensor, stops: Tensor) -> None:
    """Add `tokens[: depth + 1]` to each running sequence, up to its limit or first stop token.

    `stops` is [B, K], and K is a power of two.
    """
    places = torch.arange(tokens.shape[1], device=tokens.device)
    is_stop = (tokens[..., None] == stops[:, None]).any(-1)
    slots = text.lengths[:, None] + 1 + places
    kept = (places <= depth[:, None]) & (slots < text.limits[:, None]) & ~text.done[:, None]
    kept &= is_stop.cumsum(1) - is_stop.long() == 0
    count = kept.sum(1)
    ends_step = places == count[:, None] - 1
    text.tokens.scatter_(1, slots, torch.where(kept, tokens, text.tokens.gather(1, slots)))
    text.ends_step.scatter_(1, slots, torch.where(kept, ends_step, text.ends_step.gather(1, slots)))
    text.lengths.add_(count)
    text.done.logical_or_((kept & is_stop).any(1) | (text.lengths + 1 >= text.limits))
