"""What a verifier gets: a draft tree, and the base model's distribution after each of its nodes."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.decoding.sampling import SamplingMode, penalize, scaled, truncate
from drafthead.kernels import ops
from drafthead.kernels.structs import Noise, Tree, Truncation
from drafthead.models.base import Projection


class Samples(NamedTuple):
    """For each node of a tree, K tokens that were drawn from the head without replacement."""

    probs: Tensor  # [B, N, V] fp32: the head's distribution after each node that has a child
    tokens: Tensor  # [B, N, K]: in the order of their draws
    is_kept: Tensor  # [B, N, K] bool: the first few, which are the node's children


@dataclass
class ScoredTree:
    """Logits and probabilities are computed when they are first read."""

    tree: Tree
    hidden: Tensor  # [B, N, H]: the base model's final states
    _output: Projection
    _mode: SamplingMode
    _settings: Tensor  # [5, B]: each sequence's `Sampling.as_numbers`
    _noise: Noise | None  # if the mode samples
    _seen: Tensor | None  # if it penalizes
    samples: Samples | None = None  # if the drafts are sampled

    @property
    def greedy(self) -> bool:
        return not self._mode.samples

    @cached_property
    def logits(self) -> Tensor:
        """[B, N, V]: after the repetition penalty and truncation, and before the temperature."""
        logits = self._output(self.hidden)
        if self._seen is not None:
            logits = penalize(logits, self._seen, self._settings[4, :, None, None])
        return truncate(logits, Truncation(*self._settings[:4])) if self._mode.truncates else logits

    @cached_property
    def probs(self) -> Tensor:
        """[B, N, V] fp32: what plain decoding samples from; if greedy, at a temperature of 1."""
        logits = self.logits if self.greedy else scaled(self.logits, self._settings[0])
        return logits.softmax(-1, dtype=torch.float32)

    @cached_property
    def base_probs(self) -> Tensor:
        """[B, N]: the probability of each node's token, given its parent. The root has 1."""
        return self.of_nodes(self.probs).where(self.is_draft, 1) * self.tree.valid

    @cached_property
    def is_draft(self) -> Tensor:
        """[B, N]: false for the root and for padding."""
        return F.pad(self.tree.valid[:, 1:], (1, 0))

    def of_nodes(self, values: Tensor) -> Tensor:
        """[B, N]: from `values` [B, N, V], that of each node's token at the node's parent."""
        tokens, vocab = self.tree.tokens, values.shape[-1]
        found = values.flatten(1).gather(1, self.tree.parents * vocab + tokens.clamp(max=vocab - 1))
        return found.masked_fill(tokens >= vocab, 0)  # lookup may draft an image's id

    def sample(self, weights: Tensor | None = None) -> Tensor:
        """[B, N]: plain decoding's token after each node, or one drawn by `weights` [B, N, V].

        Both use the seed's noise for that position, and take the argmax if decoding is greedy.
        """
        noise = self._noise
        if weights is not None:
            logits = weights.log()
            noise = noise and noise._replace(temperature=torch.ones_like(noise.temperature))
        elif self._mode.penalizes or self._mode.truncates:
            logits = self.logits
        else:
            return self._output.best(self.hidden, noise)
        return ops.top_tokens(logits, 1, noise)[1][..., 0]

    def longest_path(self, accepted: Tensor, last_tokens: Tensor) -> Tensor:
        """[B, N]: tokens that follow the longest path of `accepted` nodes, and then `last_tokens`.

        Of equally long paths, it takes the base model's likeliest.
        """
        tree, nodes = self.tree, accepted.shape[1]
        accepted = accepted & (tree.tokens < len(self._output.weight))
        reached = tree.valid & ((accepted | ~self.is_draft)[:, None] | ~tree.mask).all(-1)
        depths = tree.depths.masked_fill(~reached, -1)
        likelihoods = (self.base_probs.clamp(min=1e-30).log()[:, None] * tree.mask).sum(-1)
        last = likelihoods.masked_fill(depths < depths.amax(1, keepdim=True), -math.inf).argmax(1)
        on_path = tree.mask.take_along_dim(last[:, None, None], 1)[:, 0] & self.is_draft
        places = tree.parents.masked_fill(~on_path, nodes)  # the others go to a spare column
        return F.pad(last_tokens, (0, 1)).scatter(1, places, tree.tokens)[:, :nodes].contiguous()
