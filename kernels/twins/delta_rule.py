"""The gated delta rule (Yang et al., 2024), over chunks of a text and over trees.

Each value head has a state S [K, V]. For a token with unit q and k, a decay exp(g) and a rate β:

    S ← exp(g) S,   u = β (v - k S),   S ← S + kᵀ u,   o = q S / √K

No token's S is formed. With G the sum of g along a token's path, and S the state before the path:

    uᵢ = βᵢ (vᵢ - exp(Gᵢ) kᵢ S - Σ exp(Gᵢ - Gⱼ) (kᵢ·kⱼ) uⱼ)   over the ancestors j
    oᵢ = (exp(Gᵢ) qᵢ S + Σ exp(Gᵢ - Gⱼ) (qᵢ·kⱼ) uⱼ) / √K        over those and i

That is one triangular system, since parents precede children. A chunk is a tree with one path.

The ops share their first arguments:
- `qkv` [B, N, C]: every head's q, then k, then v. A key head serves consecutive value heads.
- `gates` [B, N, 2 * heads]: b, then a, with β = sigmoid(b) and g = -rate * softplus(a + bias).
- `decay` [2, heads] fp32: that rate, and that bias.
- `state` [B, heads, K, V] fp32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64
L2_EPS = 1e-6


def chunk_delta_rule(
    qkv: Tensor, gates: Tensor, decay: Tensor, state: Tensor, positions: Tensor, counts: Tensor
) -> Tensor:
    """The outputs [B, T, heads, V] of consecutive tokens. A position of 0 starts a new sequence.

    `state` advances over the first `counts` [B] tokens. The outputs of the rest are garbage.
    """
    out = qkv.new_empty(*qkv.shape[:2], state.shape[1], state.shape[3])
    for start in range(0, qkv.shape[1], CHUNK):
        chunk = slice(start, start + CHUNK)
        order = torch.arange(positions[:, chunk].shape[1], device=qkv.device)
        first = order - positions[:, chunk]  # where each token's sequence starts
        mask = (order <= order[:, None]) & (order >= first[..., None])
        counted = (start + order < counts[:, None])[:, None, :, None]
        beta, g = (x.where(counted, 0) for x in _beta_and_g(gates[:, chunk], decay))
        state.masked_fill_(first[:, :1, None, None] == 0, 0)  # which also clears a NaN
        sums = mask[:, None].float() @ g
        kept = sums.exp() * (first < 0)[:, None, :, None]
        q, k, v = _heads(qkv[:, chunk], state)
        out[:, chunk], updates = _solve(q, k, v, beta, sums, kept, mask, state)
        weights = (sums[:, :, -1:] - sums).where(mask[:, None, -1, :, None], -torch.inf).exp()
        state.mul_(kept[:, :, -1:]).add_(k.mT @ (weights * updates))
    return out


def tree_delta_rule(
    qkv: Tensor,
    gates: Tensor,
    decay: Tensor,
    state: Tensor,
    tree_mask: Tensor,
    updates: Tensor,
    log_decays: Tensor,
) -> Tensor:
    """The outputs [B, N, heads, V] of a tree's nodes. `state` is only read.

    Writes u / |k| to `updates` [B, heads, N, V] and G to `log_decays` [B, heads, N], in fp32.
    """
    beta, g = _beta_and_g(gates, decay)
    sums = tree_mask[:, None].float() @ g
    out, found = _solve(*_heads(qkv, state), beta, sums, sums.exp(), tree_mask, state)
    updates.copy_(found)
    log_decays.copy_(sums[..., 0])
    return out.to(qkv.dtype).contiguous()


def commit_delta_rule(
    state: Tensor, qkv: Tensor, updates: Tensor, log_decays: Tensor, path: Tensor, counts: Tensor
) -> None:
    """Advance `state` over the first `counts` [B] nodes of `path` [B, P], in all layers at once.

    The other tensors are those of `tree_delta_rule`, each with a leading axis for the layers.
    """
    counted = (torch.arange(path.shape[1], device=path.device) < counts[:, None])[:, None, :, None]
    nodes = path[:, None, :, None]
    for layer, own in enumerate(state):
        k = _heads(qkv[layer].take_along_dim(path[..., None], 1), own)[1]
        sums = log_decays[layer, ..., None].take_along_dim(nodes, 2).where(counted, 0)
        last = sums.amin(2, keepdim=True)  # since g is never positive
        weighted = (last - sums).exp() * updates[layer].take_along_dim(nodes, 2)
        own.mul_(last.exp()).add_(k.where(counted, 0).mT @ weighted.where(counted, 0))


def _heads(qkv: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v [B, heads, N, K or V] in fp32, not yet of unit length."""
    _, heads, key_dim, value_dim = state.shape
    qk, v = qkv.float().tensor_split([-heads * value_dim], dim=2)
    qk = qk.unflatten(2, (2, -1, key_dim))
    q, k = qk.repeat_interleave(heads // qk.shape[3], dim=3).permute(2, 0, 3, 1, 4)
    return q, k, v.unflatten(2, (heads, -1)).transpose(1, 2)


def _beta_and_g(gates: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    """Each is [B, heads, N, 1]."""
    b, a = gates.float().chunk(2, dim=2)
    return b.sigmoid().mT[..., None], (-decay[0] * F.softplus(a + decay[1])).mT[..., None]


def _solve(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    sums: Tensor,
    kept: Tensor,
    mask: Tensor,
    state: Tensor,
) -> tuple[Tensor, Tensor]:
    """o [B, N, heads, V] and u / |k|. `sums` is G, and `kept` the share of S that a token sees."""
    q_scale, k_scale = ((x.square().sum(3, keepdim=True) + L2_EPS).rsqrt() for x in (q, k))
    decays = (sums - sums.mT).where(mask[:, None], -torch.inf).exp()
    system = beta * k_scale.square() * decays * (k @ k.mT)
    errors = beta * k_scale * (v - k_scale * kept * (k @ state))
    updates = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
    out = kept * (q @ state) + (decays * (q @ k.mT)) @ updates
    return (out * q_scale * k.shape[3] ** -0.5).transpose(1, 2), updates
