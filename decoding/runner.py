"""The model runner: a prefill and a step, on tensors whose shapes never depend on their values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drafthead.decoding.batch import GREEDY, Batch, DraftInputs, Request
from drafthead.decoding.sampling import SamplingMode
from drafthead.decoding.trees import TreeBuilder, root_only
from drafthead.decoding.verification.sampled_drafts import sample_tree
from drafthead.decoding.verification.scored_tree import Samples, ScoredTree
from drafthead.decoding.verification.verifiers import EXACT, Verifier, checked_choice
from drafthead.drafters.base import Drafter, call_begin
from drafthead.drafters.search import Roots, State, reorder
from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS, INVARIANT
from drafthead.kernels.structs import History, Noise, Sequences, Tree
from drafthead.models.base import BaseModel

OnVerified = Callable[[Roots, ScoredTree, Tensor, Tensor, Tensor], None]  # see `accept_path`
MIN_STOP_IDS = 8  # room in every batch, so that most calls share a graph


class Runner:
    """A base model with a head and a tree. With nothing to draft, it decodes plainly."""

    def __init__(
        self,
        model: BaseModel,
        head: Drafter | None,
        tree: TreeBuilder,
        eos_ids: Sequence[int],
        invariant: bool = False,
        verifier: Verifier = EXACT,
    ) -> None:
        self.model, self.head, self.tree = model, head, tree
        self.eos_ids, self.invariant = eos_ids, invariant
        self.depth = tree.reach(head)
        self.verifier = verifier if self.depth else EXACT
        self.layers = head.layers if head else ()
        self._path_offsets = torch.arange(self.depth + 1, device=model.device)
        # A sequence's last step still writes a whole tree, and a whole path after its root.
        drafted = head.spare_slots(tree.width, tree.depth) if head else 0
        self.spare_slots = max(tree.nodes if self.depth else 1, self.depth + 2, drafted)

    def slots_for(self, batch_size: int, tokens: int) -> int:
        """Cache slots for so many tokens. A small batch rounds up far, so calls share a graph."""
        slots, unit = tokens + self.spare_slots, 32
        if self.model.device.type == "cuda" and batch_size <= 8:
            unit = 512 if slots <= 512 else 1024  # attention does not split the shortest
        return -(-slots // unit) * unit

    def stop_ids_for(self, requests: Sequence[Request]) -> int:
        """The width of the stop-token buffer: a power of two, so that calls share a graph."""
        most = max(len(r.sampling.stop_ids(self.eos_ids)) for r in requests)
        return max(1 << (most - 1).bit_length(), MIN_STOP_IDS)

    def new_batch(self, size: int, max_seq_len: int, max_stop_ids: int = MIN_STOP_IDS) -> Batch:
        """A batch whose sequences are all finished, so that a step leaves it as it is."""
        model = self.model

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(size, *shape, dtype=dtype, device=model.device)

        cache, path, inputs = model.new_cache(size, max_seq_len), self.depth + 1, None
        if self.head:
            width = (len(self.layers) + 1) * model.spec.hidden_size
            positions = self._path_offsets.repeat(size, 1)
            if (head_cache := self.head.new_cache(size, max_seq_len)) is not None:
                head_cache.lengths.set_(positions.untyped_storage(), 0, (size,), (path,))
            features = zeros(path, width, dtype=model.dtype)
            inputs = DraftInputs(features, zeros(path), positions, zeros(), head_cache)
        done, ends_step = ~zeros(dtype=torch.bool), zeros(max_seq_len, dtype=torch.bool)
        text = Sequences(zeros(max_seq_len), cache.lengths, zeros(), done, ends_step)
        logprobs = zeros(max_seq_len, dtype=torch.float32)
        settings = logprobs.new_tensor(GREEDY.as_numbers(model.spec.vocab_size))[:, None]
        stops = zeros(max_stop_ids) - 1
        return Batch(
            text, logprobs, zeros(), zeros(), settings.repeat(1, size), stops, cache, inputs
        )

    def write_requests(
        self, batch: Batch, requests: Sequence[Request], offsets: Sequence[int]
    ) -> None:
        """The host's part of the prefill. The cache holds each prompt's first `offsets` tokens."""
        text, device = batch.text, self.model.device
        scalars = (batch.prompt_lengths, text.limits, batch.seeds, text.lengths)
        sizes = [len(scalars), batch.stop_ids.shape[1], batch.cache_slots]
        packed = np.zeros((batch.size, sum(sizes)), np.int64)  # so that one copy sends them all
        numbers, stop_ids, tokens = np.split(packed, np.cumsum(sizes[:2]), axis=1)
        stop_ids[:] = -1
        for i, (request, offset) in enumerate(zip(requests, offsets, strict=True)):
            length, stops = len(request.prompt), request.sampling.stop_ids(self.eos_ids)
            numbers[i] = length, length + request.max_new_tokens, request.seed, offset
            stop_ids[i, : len(stops)], tokens[i, :length] = stops, request.prompt
        first, *rest = torch.from_numpy(packed).to(device, non_blocking=True).split(sizes, 1)
        targets = (*scalars, batch.stop_ids, text.tokens)
        for target, source in zip(targets, (*first.T, *rest), strict=True):
            target.copy_(source)
        settings = [r.sampling.as_numbers(self.model.spec.vocab_size) for r in requests]
        batch.settings.copy_(torch.tensor(settings, dtype=torch.float32).T, non_blocking=True)

    @FROZEN_WEIGHTS.on()
    def prefill_chunk(
        self, batch: Batch, size: int, is_last: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Cache each prompt's next `size` tokens. Returns their positions, states and features.

        No sequence advances past its prompt's last token, so the last chunk holds all of those.
        """
        text, inputs = batch.text, batch.draft_inputs
        positions = batch.cache.next_slots(size)
        tokens = text.tokens.gather(1, positions)
        before_last = batch.prompt_lengths - 1
        cache = replace(batch.cache, ends=batch.prompt_lengths if is_last else before_last)
        with INVARIANT.on(self.invariant):
            hidden, features = self.model.forward(tokens, positions, cache, layers=self.layers)
        if self.head and inputs and inputs.cache is not None:
            inputs.cache.lengths.copy_(text.lengths)
            ids = tokens, text.tokens.gather(1, positions + 1), positions
            call_begin(self.head, self.model.embed, features, *ids, inputs.cache)
        torch.minimum(text.lengths + size, before_last, out=text.lengths)
        return positions, hidden, features

    @FROZEN_WEIGHTS.on()
    def prefill_last_chunk(self, batch: Batch, mode: SamplingMode, size: int) -> None:
        """Also samples the first token of each answer."""
        text = batch.text
        positions, *outputs = self.prefill_chunk(batch, size, is_last=True)
        last = text.lengths[:, None]  # as if the prompt's last token were a root
        hidden, features = reorder(tuple(outputs), last - positions[:, :1])
        with INVARIANT.on(self.invariant):
            root = root_only(text.tokens.gather(1, last))
            first = self._score(batch, mode, root, hidden, last).sample()
        if mode.logprobs:
            self._write_logprobs(batch, hidden, first)
        if inputs := batch.draft_inputs:
            inputs.features.copy_(features)
            inputs.next_tokens.copy_(first)
            torch.add(last, self._path_offsets, out=inputs.positions)
            inputs.last.zero_()
        text.done.zero_()
        ops.append_tokens(text, first, torch.zeros_like(text.lengths), batch.stop_ids)

    @FROZEN_WEIGHTS.on()
    def step(self, batch: Batch, mode: SamplingMode, on_verified: OnVerified | None = None) -> None:
        """Draft a tree, verify it in one pass of the base model, and commit the accepted path."""
        text, roots = batch.text, self._roots(batch, mode)
        tree, samples = self._build_tree(batch, mode, roots)
        positions = text.lengths[:, None] + tree.depths
        with INVARIANT.on(self.invariant):  # only verification needs batch invariance
            hidden, features = self.model.forward(
                tree.tokens, positions, batch.cache, tree.mask, self.layers, self.depth
            )
            scored = self._score(batch, mode, tree, hidden, positions, samples)
            chosen = checked_choice(self.verifier, scored)
        path, tokens, depth = ops.accept_path(tree, chosen, self.depth)
        if on_verified:
            on_verified(roots, scored, path, tokens, depth)
        batch.cache.commit(path)
        if mode.logprobs:
            self._write_logprobs(batch, reorder((hidden,), path)[0], tokens)
        if inputs := batch.draft_inputs:
            ops.gather_nodes((features, chosen), path, out=(inputs.features, inputs.next_tokens))
            torch.add(text.lengths[:, None], self._path_offsets, out=inputs.positions)
            inputs.last.copy_(depth)
        ops.append_tokens(text, tokens, depth, batch.stop_ids)
        batch.cache.settle()

    def draft(self, batch: Batch, mode: SamplingMode) -> Tree:
        return self._build_tree(batch, mode, self._roots(batch, mode))[0]

    def _roots(self, batch: Batch, mode: SamplingMode) -> Roots:
        at = batch.text.lengths[:, None]
        (tokens,) = reorder((batch.text.tokens,), at)
        history = History(batch.text.tokens, torch.zeros_like(at), at) if self.tree.lookup else None
        if not (self.depth and batch.draft_inputs):
            return Roots(tokens, history=history)
        state, context = self.begin_head(batch)
        state = reorder(state, batch.draft_inputs.last[:, None])
        noise = _noise(batch, mode, at) if self.verifier.drafts == "coupled" else None
        return Roots(tokens, state, context, noise, history)

    def _build_tree(
        self, batch: Batch, mode: SamplingMode, roots: Roots
    ) -> tuple[Tree, Samples | None]:
        if not self.depth:
            return root_only(roots.tokens), None
        if self.head and mode.samples and self.verifier.drafts == "sampled":
            return sample_tree(self.tree, self.head, self.model, roots, batch, mode)
        return self.tree.build(self.head, self.model.embed, roots), None

    def begin_head(self, batch: Batch) -> tuple[State, Any]:
        """Run the head's `begin` on the last accepted path, which brings its cache up to date."""
        head, inputs = self.head, batch.draft_inputs
        assert head is not None
        assert inputs is not None
        tokens = reorder((batch.text.tokens,), inputs.positions)[0] if head.uses_token_ids else None
        ids = tokens, inputs.next_tokens, inputs.positions
        return call_begin(head, self.model.embed, inputs.features, *ids, inputs.cache)

    def _score(
        self,
        batch: Batch,
        mode: SamplingMode,
        tree: Tree,
        hidden: Tensor,
        positions: Tensor,
        samples: Samples | None = None,
    ) -> ScoredTree:
        seen = _tokens_before(batch.text, tree) if mode.penalizes else None
        noise = _noise(batch, mode, positions)
        output = self.model.output
        return ScoredTree(tree, hidden, output, mode, batch.settings, noise, seen, samples)

    def _write_logprobs(self, batch: Batch, hidden: Tensor, tokens: Tensor) -> None:
        """Of the `tokens` [B, P] that are about to be appended, under the raw logits."""
        with INVARIANT.on(self.invariant):
            logprobs = self.model.output(hidden).log_softmax(-1, dtype=torch.float32)
        slots = batch.cache.next_slots(tokens.shape[1]) + 1
        batch.logprobs.scatter_(1, slots, logprobs.gather(2, tokens[..., None])[..., 0])


def _noise(batch: Batch, mode: SamplingMode, positions: Tensor) -> Noise | None:
    """The noise for the tokens that follow `positions` [B, N]."""
    if not mode.samples:
        return None
    return Noise(batch.settings[0], batch.seeds, positions + 1 - batch.prompt_lengths[:, None])


def _tokens_before(text: Sequences, tree: Tree) -> Tensor:
    """[B, N, S + N]: the text and each node's own path, with the root in the unused places."""
    root = tree.tokens[:, :1]
    slots = torch.arange(text.tokens.shape[1], device=root.device)
    verified = torch.where(slots < text.lengths[:, None], text.tokens, root)
    paths = torch.where(tree.mask, tree.tokens[:, None], root[..., None])
    return torch.cat([verified[:, None].expand(-1, paths.shape[1], -1), paths], dim=-1)
