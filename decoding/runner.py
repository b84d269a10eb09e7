"""The prefill and the step, on tensors whose shapes never depend on their values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drafthead.decoding.sampling import Sampling, choose
from drafthead.decoding.trees import TreeBuilder, root_only
from drafthead.drafters.base import Drafter, call_begin
from drafthead.drafters.search import Roots, reorder
from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS, INVARIANT
from drafthead.kernels.structs import History, Noise, Text, Tree
from drafthead.models.base import BaseModel
from drafthead.models.cache import KVCache

Watch = Callable[[Tree, Tensor, Tensor], None]  # gets a tree, and the accepted path and depth


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int  # at least 1, and within the context
    seed: int = 0


@dataclass(frozen=True)
class Unread:
    """The path that the last pass accepted, which the head has yet to read."""

    features: Tensor  # [B, P, F]
    next_tokens: Tensor  # [B, P]
    positions: Tensor  # [B, P]; `cache.lengths` is a view of the first
    last: Tensor  # [B]: the place of its last node
    cache: KVCache | None  # the head's


@dataclass(frozen=True)
class Batch:
    """All that one step hands to the next. Steps change it in place, as a CUDA graph needs."""

    text: Text
    prompt_lengths: Tensor  # [B]
    seeds: Tensor  # [B]
    cache: KVCache  # shares `text.lengths`
    unread: Unread | None  # None without a head

    def load(self, rows: Tensor, other: "Batch") -> None:
        """Put the rows of another batch in the places `rows`."""
        pairs = [*zip(self.text, other.text, strict=True)]
        pairs += [(self.prompt_lengths, other.prompt_lengths), (self.seeds, other.seeds)]
        self.cache.load(rows, other.cache)
        if (mine := self.unread) and (theirs := other.unread):
            pairs += [(mine.features, theirs.features), (mine.next_tokens, theirs.next_tokens)]
            pairs += [(mine.positions, theirs.positions), (mine.last, theirs.last)]
            if mine.cache and theirs.cache:
                mine.cache.load(rows, theirs.cache)
        for target, source in pairs:
            if source.ndim > 1:
                target, source = target[:, : source.shape[1]], source[:, : target.shape[1]]
            target.index_copy_(0, rows, source)


class Runner:
    """A base model with a head and a tree. With nothing to draft, it decodes plainly."""

    def __init__(
        self,
        model: BaseModel,
        head: Drafter | None,
        tree: TreeBuilder,
        stop_ids: Sequence[int],
        invariant: bool = False,
    ) -> None:
        self.model, self.head, self.tree, self.invariant = model, head, tree, invariant
        self.stops = torch.tensor(stop_ids or [-1], device=model.device)
        self.depth = tree.reach(head)
        self.layers = head.layers if head else ()
        self._places = torch.arange(self.depth + 1, device=model.device)  # on a path
        # The last step of a text still writes a whole tree, and a whole path after its root.
        self.spare_slots = max(tree.nodes if self.depth else 1, self.depth + 2)

    def slots_for(self, rows: int, tokens: int) -> int:
        """For texts of so many tokens. A small batch rounds up far, so that calls share a graph."""
        unit = 1024 if self.model.device.type == "cuda" and rows <= 8 else 32
        return -(-(tokens + self.spare_slots) // unit) * unit

    def new_batch(self, rows: int, slots: int) -> Batch:
        """A batch whose rows are all finished, so that a step leaves it as it is."""

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(rows, *shape, dtype=dtype, device=self.model.device)

        cache, path, unread = self.model.new_cache(rows, slots), self.depth + 1, None
        done, ends_step = ~zeros(dtype=torch.bool), zeros(slots, dtype=torch.bool)
        if self.head:
            width = (len(self.layers) + 1) * self.model.spec.hidden_size
            features = zeros(path, width, dtype=self.model.dtype)
            positions, head_cache = self._places.repeat(rows, 1), self.head.new_cache(rows, slots)
            if head_cache is not None:  # in place, for an outside head's may be of any class
                head_cache.lengths.set_(positions.untyped_storage(), 0, (rows,), (path,))
            unread = Unread(features, zeros(path), positions, zeros(), head_cache)
        text = Text(zeros(slots), cache.lengths, zeros(), done, ends_step)
        return Batch(text, zeros(), zeros(), cache, unread)

    def prefill(self, requests: Sequence[Request], sampling: Sampling) -> Batch:
        """Read the prompts and choose the first token of each answer."""
        batch = self.new_batch(len(requests), max(len(r.prompt) for r in requests) + 1)
        self.fill(batch, requests)
        self.read(batch, sampling)
        return batch

    def fill(self, batch: Batch, requests: Sequence[Request]) -> None:
        """The host's part of the prefill: a request for each row."""
        text = batch.text
        rows = np.zeros((len(requests), 3 + text.tokens.shape[1]), np.int64)
        for row, request in zip(rows, requests, strict=True):
            length = len(request.prompt)
            row[:3] = length, length + request.max_new_tokens, request.seed
            row[3 : 3 + length] = request.prompt
        sent = torch.from_numpy(rows).to(self.model.device, non_blocking=True)
        for target, source in zip(
            (batch.prompt_lengths, text.limits, batch.seeds), sent.T, strict=False
        ):
            target.copy_(source)
        text.tokens.copy_(sent[:, 3:])

    @FROZEN_WEIGHTS.on()
    def read(self, batch: Batch, sampling: Sampling) -> None:
        """The device's part of the prefill, which may be run again on the same batch."""
        text, lengths = batch.text, batch.prompt_lengths
        for earlier in (text.lengths, text.done, text.ends_step):
            earlier.zero_()
        tokens = text.tokens[:, :-1]
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        hidden, features = self.model.forward(tokens, positions, batch.cache, layers=self.layers)
        text.lengths.copy_(lengths - 1)  # as if the prompt's last token were a root
        last = text.lengths[:, None].clone()
        hidden, last_features = reorder((hidden, features), last)
        first = self._choose(batch, root_only(tokens.gather(1, last)), hidden, last, sampling)
        ops.append_tokens(text, first, torch.zeros_like(lengths), self.stops)

        if self.head and (unread := batch.unread):
            if unread.cache:
                unread.cache.lengths.zero_()
                ids = tokens, text.tokens[:, 1:], positions
                call_begin(self.head, self.model.embed, features, *ids, unread.cache)
            unread.features[:, :1] = last_features
            unread.next_tokens[:, :1] = first
            torch.add(last, self._places, out=unread.positions)

    @FROZEN_WEIGHTS.on()
    def step(self, batch: Batch, sampling: Sampling, watch: Watch | None = None) -> None:
        """Draft a tree, verify it in one pass of the base model, and keep the accepted path."""
        text = batch.text
        tree = self.draft(batch, sampling)
        positions = text.lengths[:, None] + tree.depths
        with INVARIANT.on(self.invariant):  # drafts change no output, so they need not be
            hidden, features = self.model.forward(
                tree.tokens, positions, batch.cache, tree.mask, self.layers, self.depth
            )
            chosen = self._choose(batch, tree, hidden, positions, sampling)
        path, tokens, depth = ops.accept_path(tree, chosen, self.depth)
        if watch:
            watch(tree, path, depth)
        batch.cache.commit(path)
        if unread := batch.unread:
            ops.gather_nodes((features, chosen), path, out=(unread.features, unread.next_tokens))
            torch.add(text.lengths[:, None], self._places, out=unread.positions)
            unread.last.copy_(depth)
        ops.append_tokens(text, tokens, depth, self.stops)

    def draft(self, batch: Batch, sampling: Sampling) -> Tree:
        at = batch.text.lengths[:, None]
        (tokens,), unread, embed = reorder((batch.text.tokens,), at), batch.unread, self.model.embed
        if not self.depth:
            return root_only(tokens)
        history = History(batch.text.tokens, torch.zeros_like(at), at) if self.tree.lookup else None
        roots = Roots(tokens, history=history)
        if self.head and unread:
            own = (
                batch.text.tokens.gather(1, unread.positions) if self.head.uses_token_ids else None
            )
            ids = own, unread.next_tokens, unread.positions
            state, context = call_begin(self.head, embed, unread.features, *ids, unread.cache)
            state = reorder(state, unread.last[:, None])
            roots = Roots(tokens, state, context, _noise(batch, at, sampling), history)
        return self.tree.build(self.head, embed, roots)

    def _choose(
        self, batch: Batch, tree: Tree, hidden: Tensor, positions: Tensor, sampling: Sampling
    ) -> Tensor:
        seen = None if sampling.repetition_penalty == 1 else _tokens_before(batch.text, tree)
        return choose(hidden, self.model.output, sampling, _noise(batch, positions, sampling), seen)


def _noise(batch: Batch, positions: Tensor, sampling: Sampling) -> Noise | None:
    """The noise for the tokens that follow `positions` [B, N]."""
    if sampling.greedy:
        return None
    temperature = torch.full_like(batch.seeds, sampling.temperature, dtype=torch.float32)
    return Noise(temperature, batch.seeds, positions + 1 - batch.prompt_lengths[:, None])


def _tokens_before(text: Text, tree: Tree) -> Tensor:
    """[B, N, S + N]: the text and each node's own path, with the root in the unused places."""
    root = tree.tokens[:, :1]
    slots = torch.arange(text.tokens.shape[1], device=root.device)
    verified = torch.where(slots < text.lengths[:, None], text.tokens, root)
    paths = torch.where(tree.mask, tree.tokens[:, None], root[..., None])
    return torch.cat([verified[:, None].expand(-1, paths.shape[1], -1), paths], dim=-1)
