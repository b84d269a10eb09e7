"""The training objective: the drafter unrolled over the true tokens, and a loss on its drafts."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.data.packing import Packed
from drafthead.drafters.base import Drafter, call_begin
from drafthead.drafters.search import Embed, Roots, reorder
from drafthead.errors import InputError
from drafthead.models.base import BaseModel
from drafthead.models.hardware import has_bf16
from drafthead.training.draft import NO_LABEL, Draft, Targets
from drafthead.training.losses import LossSettings


def unroll_inputs(
    model: BaseModel, head: Drafter, batch: Packed, features: Tensor, depth: int
) -> tuple[Embed, Roots, Tensor]:
    """The arguments of `unroll_for_training`, for all starts at once."""

    def embed(tokens: Tensor) -> Tensor:
        return model.embed(tokens).to(features.dtype)

    next_tokens = batch.tokens.roll(-1, 1)
    state, context = call_begin(head, embed, features, batch.tokens, next_tokens, batch.positions)
    offsets = torch.arange(1, depth + 1, device=features.device)[:, None]
    tokens = batch.tokens[0, batch.after(offsets)].T[None]
    return embed, Roots(tokens[..., 0], reorder(state, batch.starts), context), tokens


def to_draft_ids(head: Drafter, device: torch.device, images: int = 0) -> Tensor:
    """For each of the base model's tokens, its id in the draft vocabulary; -1 where it has none."""
    ids = torch.arange(head.vocab_size, device=device)
    draft_ids = ids.new_full((head.base.vocab_size + images,), -1)
    draft_ids[ids if head.token_ids is None else head.token_ids] = ids
    return draft_ids


class Objective(nn.Module):
    """Only the head is a submodule, so the base model is never trained, wrapped or saved."""

    def __init__(self, model: BaseModel, head: Drafter, settings: LossSettings) -> None:
        super().__init__()
        self.model, self.head, self.settings = model, head, settings
        self.depth = head.max_depth or settings.depth  # weights for each depth must all be trained
        # fp32 master weights; bf16 autocast when the base model is 16-bit.
        self.mixed = model.dtype != torch.float32 and has_bf16(model.device)
        self.project = model.output.restricted_to(head.token_ids)
        draft_ids = to_draft_ids(head, model.device, model.image_count)
        self.draft_ids = draft_ids.where(draft_ids >= 0, NO_LABEL)
        self.loss = settings.build()
        if isinstance(self.loss, nn.Module):
            raise InputError("A loss cannot be an nn.Module: put its weights in the drafter.")
        self.loss._check_drafter(model, head)
        self.loss.progress = torch.zeros((), device=model.device)

    def sample_anchors(self, batch: Packed) -> Packed:
        """At most `loss.anchors` of the starts, in order, by the RNG that a checkpoint stores."""
        anchors, count = self.settings.anchors, batch.starts.shape[1]
        if anchors is None or anchors >= count:
            return batch
        scores = torch.rand(count).to(batch.starts.device) + (batch.remaining[0] > 0)
        kept = scores.topk(anchors).indices.sort().values
        return batch._replace(starts=batch.starts[:, kept], remaining=batch.remaining[:, kept])

    def count_tokens(self, batch: Packed) -> Tensor:
        """[depth]: the tokens that each depth's loss covers."""
        depths = torch.arange(self.depth, device=batch.starts.device)[:, None]
        mask = batch.remaining > depths
        if self.loss.needs_labels:
            slots = (batch.starts + 2 + depths).clamp(max=batch.tokens.shape[1] - 1)
            mask &= self.draft_ids[batch.tokens[0, slots]] >= 0
        return mask.sum(1)

    def forward(self, batch: Packed, token_counts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The loss, which weighs depth d by `depth_decay ** d`, and each depth's mean loss.

        With the `token_counts` of several batches, these are its share of their means.
        """
        with torch.no_grad():
            hidden, features = self.model.forward(
                batch.tokens, batch.positions, layers=self.head.layers
            )
        features = features.to(torch.bfloat16 if self.mixed else torch.float32)
        targets = Targets(
            batch, hidden, self.project, self.draft_ids, self.loss.needs_labels, token_counts
        )
        with torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.mixed):
            losses = self._checked(self.loss(self._drafts(features, targets)))
        by_depth = torch.stack(losses)
        depth_weights = self.settings.depth_decay ** torch.arange(
            self.depth, device=by_depth.device
        )
        return (by_depth * depth_weights).sum() / depth_weights.sum(), by_depth.detach()

    def _checked(self, given: Any) -> list[Tensor]:
        is_lone = not isinstance(given, Iterable) or (isinstance(given, Tensor) and not given.ndim)
        losses = [given] if is_lone else list(given)
        found = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in losses]
        if found != [()] * self.depth:
            raise InputError(
                f"{type(self.loss).__name__} must give a scalar tensor, such as draft.mean(...), "
                f"for each of {self.depth} depths; the shapes or types that it gave are {found}."
            )
        return losses

    def _drafts(self, features: Tensor, targets: Targets) -> Iterator[Draft]:
        inputs = unroll_inputs(self.model, self.head, targets.batch, features, self.depth)
        for depth, (vectors, extras) in enumerate(self.loss.unroll(self.head, *inputs)):
            output = self.loss._output(self.head, depth)
            # A matrix borrowed from the base model has that one's dtype.
            output = output if output.requires_grad else output.to(vectors.dtype)
            yield Draft(depth, self.head, vectors[0], output, extras, targets)
