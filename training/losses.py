"""The training loss: the drafter unrolled over the true tokens, from all starts at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from drafthead.data.packing import Packed
from drafthead.drafters.base import Drafter, call_begin
from drafthead.drafters.search import Roots, reorder
from drafthead.errors import InputError, require_count, require_number
from drafthead.kernels import ops
from drafthead.kernels.structs import Teacher
from drafthead.models.base import BaseModel
from drafthead.models.hardware import has_bf16

KINDS = ("ce", "kl", "adaptive")


@dataclass(frozen=True)
class LossSettings:
    """See configs/loss/."""

    kind: str
    depth: int
    depth_decay: float

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"loss.kind must be one of {', '.join(KINDS)}, not {self.kind!r}.")
        require_count("loss.depth", self.depth, most=32)
        require_number("loss.depth_decay", self.depth_decay)


def unroll(
    model: BaseModel, head: Drafter, batch: Packed, features: Tensor, depth: int
) -> Iterator[Tensor]:
    """For each depth d, the vectors [A, E] that predict the token d + 1 places after the root."""

    def embed(tokens: Tensor) -> Tensor:
        return model.embed(tokens).to(features.dtype)

    next_tokens = batch.tokens.roll(-1, 1)
    state, context = call_begin(head, embed, features, batch.tokens, next_tokens, batch.positions)
    offsets = torch.arange(1, depth + 1, device=features.device)[:, None]
    tokens = batch.tokens[0, batch.after(offsets)].T[None]
    roots = Roots(tokens[..., 0], reorder(state, batch.starts), context)
    return (vectors[0] for vectors in head.unroll_for_training(embed, roots, tokens))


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
        # Weights stay fp32. GEMMs are bf16, which needs no loss scaling, beside a half model.
        self.mixed = model.dtype != torch.float32 and has_bf16(model.device)
        self.project = model.output.restricted_to(head.token_ids)
        self.draft_ids = to_draft_ids(head, model.device, model.image_count)

    def count(self, batch: Packed) -> Tensor:
        """[depth]: the tokens that each depth's loss covers."""
        depths = torch.arange(self.depth, device=batch.starts.device)[:, None]
        mask = batch.remaining > depths
        if self.settings.kind == "ce":
            slots = (batch.starts + 2 + depths).clamp(max=batch.tokens.shape[1] - 1)
            mask &= self.draft_ids[batch.tokens[0, slots]] >= 0
        return mask.sum(1)

    def forward(self, batch: Packed, totals: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The loss, which weighs depth d by `depth_decay ** d`, and each depth's mean loss.

        With the `count` of several batches as `totals`, these are its share of their means.
        """
        with torch.no_grad():
            hidden, features = self.model.forward(
                batch.tokens, batch.positions, layers=self.head.layers
            )
        features = features.to(torch.bfloat16 if self.mixed else torch.float32)
        losses = []
        with torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.mixed):
            for d, vectors in enumerate(unroll(self.model, self.head, batch, features, self.depth)):
                mask = batch.remaining[0] > d
                target: Tensor | Teacher
                if self.settings.kind == "ce":
                    target = self.draft_ids[batch.tokens[0, batch.after(2 + d)[0]]]
                    mask, target = mask & (target >= 0), target.clamp(min=0)
                else:
                    adaptive = self.settings.kind == "adaptive"
                    target = Teacher(hidden[0, batch.after(1 + d)[0]], self.project, adaptive)
                total = mask.sum() if totals is None else totals[d]
                output, weights = self.head.output(d), mask / total.clamp(min=1)
                # A matrix borrowed from the base model has that one's dtype.
                output = output if output.requires_grad else output.to(vectors.dtype)
                losses.append(ops.vocab_loss(vectors, output, target, weights))
        by_depth = torch.stack(losses)
        depth_weights = self.settings.depth_decay ** torch.arange(
            self.depth, device=by_depth.device
        )
        return (by_depth * depth_weights).sum() / depth_weights.sum(), by_depth.detach()
