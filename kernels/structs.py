"""The named tuples that the ops take and return. Integers are int64 unless stated."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Tree(NamedTuple):
    """Parents precede their children. Node 0, the root, is its own parent."""

    tokens: Tensor  # [B, N]
    parents: Tensor  # [B, N]
    depths: Tensor  # [B, N]
    valid: Tensor  # [B, N] bool; a padding node is a child of the root, and never accepted
    mask: Tensor  # [B, N, N] bool: whether node j is node i or one of its ancestors
    # [B, N] fp32: a node's draft probability, given its parent; 1 for the root, 0 for padding
    draft_probs: Tensor | None = None


class Candidates(NamedTuple):
    """Nodes that compete for a tree, parents before children. Candidate 0 is the root."""

    tokens: Tensor  # [B, C]
    parents: Tensor  # [B, C]
    scores: Tensor  # [B, C] fp32: the log-probability of the whole path; -inf excludes it


class KVSpan(NamedTuple):
    """A query attends to the cache slots `first <= s < end`, and those that `recent` lists."""

    end: Tensor  # [B, N]
    first: Tensor | None = None  # [B, N]; 0 if absent
    recent: Tensor | None = None  # [B, N, M] int32, M is 8, 16 or 32; a negative entry is ignored
    tree_mask: Tensor | None = None  # [B, N, N]: if given, the rest is `tree_kv_span` of it

    @classmethod
    def causal(cls, positions: Tensor) -> "KVSpan":
        """Causal attention over packed sequences, whose `positions` [B, T] each start at 0."""
        slots = torch.arange(positions.shape[1], device=positions.device).expand_as(positions)
        return cls(slots + 1, slots - positions)


class Norm(NamedTuple):
    """An RMSNorm, for an op to fuse."""

    weight: Tensor | None  # None where the gain has been folded into the matrix that follows
    eps: float
    squares: Tensor | None = None  # [R, M]: each row's partial sums of squares, from `add_linear`


class Experts(NamedTuple):
    """SwiGLU experts of one size. The router has a logit for each, and may be padded past them."""

    gate_up: Tensor  # [experts, 2 * inner, H]
    down: Tensor  # [experts, H, inner]
    top_k: int  # of the routed experts, whose gates are a softmax
    shared: int  # so many at the end take every token, and their gates are sigmoids
    renormalize: bool  # the top-k gates, to a sum of 1

    @property
    def routed(self) -> int:
        return len(self.down) - self.shared


class Affine(NamedTuple):
    """`x * scale + shift`, per channel."""

    scale: Tensor
    shift: Tensor


class Gathered(NamedTuple):
    """What `gather_nodes` would give, for `norm_concat` to read with no launch before it."""

    source: Tensor  # [B, N, ...]
    nodes: Tensor  # [B, M]


class NGrams(NamedTuple):
    """Two rows of a table for each token: one for itself, and one for its bigram."""

    table: Tensor  # [rows, E]
    tokens: Tensor  # [B, N]
    previous: Tensor | Gathered  # [B, N]: the token before each


class History(NamedTuple):
    """What lookup searches for each of R roots: the tokens `tokens[first : root + 1]`."""

    tokens: Tensor  # [B, S]
    first: Tensor  # [B, R]
    root: Tensor  # [B, R]


class Noise(NamedTuple):
    """Sampling as an argmax of `logits / temperature + gumbel(seed, position, token)`."""

    temperature: Tensor  # [B] fp32; a sequence with 0 gets no noise
    seeds: Tensor  # [B]
    positions: Tensor  # [B, N]: the index in the output of the token being chosen


class Calibration(NamedTuple):
    """The base model picks a drafted token with the probability `softmax(a * logits + b * noise)`.

    a is `greedy` and b is 0 at temperature 0; they are `sampled` and `noise` at temperature 1, and
    linear in between. Above 1, a falls as the base model's own does.
    """

    greedy: float = 1.0
    sampled: float = 1.0
    noise: float = 1.0


UNCALIBRATED = Calibration()


class Truncation(NamedTuple):
    """Each sequence's top-k, top-p and min-p, all [B] fp32. At V, 1 and 0 they drop nothing."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor


class Teacher(NamedTuple):
    """The base model's logits, as hidden states that are projected one chunk at a time."""

    hidden: Tensor  # [R, H]
    project: Callable[[Tensor], Tensor]  # [R, H] -> [R, V]
    adaptive: bool = False  # mix KL with total variation


class Sequences(NamedTuple):
    """The verified tokens of each sequence in a batch."""

    tokens: Tensor  # [B, S]: the prompt, then the output
    lengths: Tensor  # [B]: how many are in the cache, so the root is `tokens[lengths]`
    limits: Tensor  # [B]: the most tokens that the sequence may hold
    done: Tensor  # [B] bool
    ends_step: Tensor  # [B, S] bool: marks the last token that each base-model pass gave
