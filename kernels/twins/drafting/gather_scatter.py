"""A drafter's data movement: gathering nodes, concatenating two inputs, and writing its cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from drafthead.kernels.structs import Affine, Gathered, NGrams, Norm
from drafthead.kernels.twins.norm import rms_norm

# Stored heads depend on these three.
HASH_FACTOR, HASH_MODULUS = 1_000_003, 2**31 - 1
NGRAM_GAIN = 20.0  # a row gets few gradients, so each must move it far


def gather_nodes(
    tensors: tuple[Tensor, ...], nodes: Tensor, out: tuple[Tensor, ...] | None = None
) -> tuple[Tensor, ...]:
    """Gather `nodes` [B, M] from each tensor [B, N, ...], into `out`: contiguous, not aliased."""
    gathered = tuple(
        x.gather(1, nodes.view(*nodes.shape, *[1] * (x.ndim - 2)).expand(-1, -1, *x.shape[2:]))
        for x in tensors
    )
    return gathered if out is None else tuple(map(Tensor.copy_, out, gathered))


def as_tensor(x: Tensor | Gathered) -> Tensor:
    return gather_nodes((x.source,), x.nodes)[0] if isinstance(x, Gathered) else x


def affine(x: Tensor, params: Affine) -> Tensor:
    return torch.addcmul(params.shift.to(x.dtype), x, params.scale.to(x.dtype))


def normalize(
    x: Tensor,
    norm: Norm | Affine | None,
    rms_norm: Callable[[Tensor, Tensor | None, float], Tensor],
) -> Tensor:
    """`rms_norm` is the twin or the kernel."""
    if norm is None:
        return x
    return affine(x, norm) if isinstance(norm, Affine) else rms_norm(x, norm.weight, norm.eps)


def ngram_embeddings(ngrams: NGrams, dtype: torch.dtype) -> Tensor:
    """[B, N, 2E]."""
    table, unigram = ngrams.table, ngrams.tokens + 1
    bigram = (unigram * HASH_FACTOR + as_tensor(ngrams.previous) + 1) % HASH_MODULUS
    rows = torch.stack([unigram, bigram], dim=-1) % len(table)
    found = table.index_select(0, rows.flatten()).view(*unigram.shape, 2 * table.shape[1])
    return (found * NGRAM_GAIN).to(dtype)


def norm_concat(
    a: Tensor | Gathered,
    b: Tensor | Gathered,
    a_norm: Norm | Affine | None = None,
    b_norm: Norm | Affine | None = None,
    ngrams: NGrams | None = None,
) -> Tensor:
    """Normalize a and b [B, N, ...], and concatenate them and any `ngram_embeddings`."""
    a, b = as_tensor(a), as_tensor(b)
    parts = [normalize(a, a_norm, rms_norm), normalize(b, b_norm, rms_norm)]
    return torch.cat([*parts, ngram_embeddings(ngrams, b.dtype)] if ngrams else parts, dim=-1)


def write_kv(keys: Tensor, values: Tensor, slots: Tensor, cache: Tensor) -> None:
    """Write keys and values [B, T, heads, D] to `slots` [B, T] of a cache [2, B, heads, S, D]."""
    index = slots[:, None, :, None].expand(-1, keys.shape[2], -1, keys.shape[3])
    for buffer, new in zip(cache, (keys, values), strict=True):
        buffer.scatter_(2, index, new.transpose(1, 2))


def window_span(positions: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """`KVSpan`'s `end` and `first` for causal attention with a sliding window."""
    return positions + 1, (positions + 1 - window).clamp(min=0)
