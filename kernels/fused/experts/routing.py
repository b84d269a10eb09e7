"""Routing: each token's top-k experts, and each expert's list of tokens.

A token's K choices are its top-k experts, best first, then the shared ones. A pair is a token with
one of its choices, and has the index `token * K + choice`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, Struct, next_pow2
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.structs import Experts

TOKENS_PER_PROGRAM = 16


@dataclass(frozen=True)
class Sizes:
    """The compile-time constants that all these kernels share."""

    hidden: int
    inner: int  # of one expert
    experts: int  # the shared ones included
    padded_experts: int
    routed: int
    top_k: int
    choices: int
    padded_choices: int
    renormalize: bool

    @classmethod
    def of(cls, experts: Experts) -> "Sizes":
        (count, hidden, inner), choices = experts.down.shape, experts.top_k + experts.shared
        return cls(
            hidden, inner, count, next_pow2(count), experts.routed,
            experts.top_k, choices, next_pow2(choices), experts.renormalize,
        )  # fmt: skip


class Groups(NamedTuple):
    counts: Tensor  # [experts] int32: how many tokens chose each
    pairs: Tensor  # [experts, M] int32: the first `counts` of a row are that expert's, in any order
    gates: Tensor  # [M * K] fp32, by pair


@triton.jit
def choose_experts(logits: tl.tensor, SIZES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For `logits` [tokens, padded_experts]: which choice each expert is, or -1, and its gate."""
    expert = tl.arange(0, SIZES.padded_experts)[None, :]
    is_routed = expert < SIZES.routed
    scores = logits.to(tl.float32)
    # Distinct integers in the logits' order, so that even NaN gives K experts. The index takes the
    # low bits, which a 16-bit logit leaves free.
    key = scores.to(tl.int32, bitcast=True)
    key ^= (key >> 31) & 0x7FFFFFFF
    if logits.dtype == tl.float32:
        key = key.to(tl.int64) << 32
    key = (key | (SIZES.padded_experts - 1)) - expert
    lowest = tl.full(key.shape, key.dtype.get_int_min_value(), key.dtype)
    rank = tl.where(is_routed, tl.zeros(key.shape, tl.int32), SIZES.top_k)
    for place in tl.static_range(tl.constexpr(SIZES.top_k)):
        best = tl.max(tl.where(rank == place, key, lowest), 1, keep_dims=True)
        rank += (key < best).to(tl.int32)

    is_top = rank < SIZES.top_k
    masked = tl.where(is_routed, scores, -float("inf"))
    weights = tl.exp(masked - tl.max(masked, 1, keep_dims=True))
    if SIZES.renormalize:
        weights = tl.where(is_top, weights, 0.0)
    choice, gate = tl.where(is_top, rank, -1), weights / tl.sum(weights, 1, keep_dims=True)
    if SIZES.experts > SIZES.routed:
        is_shared = (expert >= SIZES.routed) & (expert < SIZES.experts)
        choice = tl.where(is_shared, SIZES.top_k + expert - SIZES.routed, choice)
        gate = tl.where(is_shared, tl.sigmoid(scores), gate)
    return choice, gate


@triton.jit(do_not_specialize=["m"])
def _group_kernel(
    logits: tl.tensor, groups: Struct, m: Int, stride: Int,
    SIZES: tl.constexpr, TOKENS: tl.constexpr, ALONE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    expert = tl.arange(0, SIZES.padded_experts)[None, :]
    exists = expert < SIZES.experts
    pdl_sync(PDL)
    tile = tl.load(logits + token * stride + expert, (token < m) & exists, 0.0)
    choice, gate = choose_experts(tile, SIZES)
    chosen = (choice >= 0) & (token < m)
    place = tl.cumsum(chosen.to(tl.int32), 0) - 1
    count = tl.sum(chosen.to(tl.int32), 0, keep_dims=True)
    if ALONE:
        tl.store(groups.counts + expert, count, exists)
    else:  # reserve a range of each expert's list
        place += tl.atomic_add(groups.counts + expert, count, exists, sem="relaxed")
    pair = token * SIZES.choices + choice
    tl.store(groups.pairs + expert * m + place, pair, chosen)
    tl.store(groups.gates + pair, gate, chosen)


def group_by_expert(logits: Tensor, sizes: Sizes) -> Groups:
    m, programs = len(logits), triton.cdiv(len(logits), TOKENS_PER_PROGRAM)
    new_counts = logits.new_empty if programs == 1 else logits.new_zeros
    groups = Groups(
        new_counts(sizes.experts, dtype=torch.int32),
        logits.new_empty(sizes.experts, m, dtype=torch.int32),
        logits.new_empty(m * sizes.choices, dtype=torch.float32),
    )
    launch(
        _group_kernel, (programs,),
        logits, groups, m, logits.stride(0), sizes, TOKENS_PER_PROGRAM, programs == 1,
        num_warps=16,
    )  # fmt: skip
    return groups
