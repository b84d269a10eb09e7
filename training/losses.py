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
    model: BaseModel, head: Drafter, row: Packed, features: Tensor, depth: int
) -> Iterator[Tensor]:
    """For each depth d, the vectors [A, E] that predict the token d + 1 places after the root."""

    def embed(tokens: Tensor) -> Tensor:
        return model.embed(tokens).to(features.dtype)

    next_tokens = row.tokens.roll(-1, 1)
    state, context = call_begin(head, embed, features, row.tokens, next_tokens, row.positions)
    offsets = torch.arange(1, depth + 1, device=features.device)[:, None]
    tokens = row.tokens[0, row.after(offsets)].T[None]
    roots = Roots(tokens[..., 0], reorder(state, row.starts), context)
    return (vectors[0] for vectors in head.unroll_for_training(embed, roots, tokens))


def output_rows(head: Drafter, device: torch.device, images: int = 0) -> Tensor:
    """For each of the base model's tokens, its row in the head's output; -1 where it has none."""
    ids = torch.arange(head.vocab_size, device=device)
    rows = ids.new_full((head.base.vocab_size + images,), -1)
    rows[ids if head.token_ids is None else head.token_ids] = ids
    return rows


class Objective(nn.Module):
    """Only the head is a submodule, so the base model is never trained, wrapped or saved."""

    def __init__(self, model: BaseModel, head: Drafter, settings: LossSettings) -> None:
        super().__init__()
        self.model, self.head, self.settings = model, head, settings
        self.depth = head.max_depth or settings.depth  # weights for each depth must all be trained
        # Weights stay fp32. GEMMs are bf16, which needs no loss scaling, beside a half model.
        self.mixed = model.dtype != torch.float32 and has_bf16(model.device)
        self.project = model.output.restricted_to(head.token_ids)
        self.rows = output_rows(head, model.device, model.image_count)

    def count(self, row: Packed) -> Tensor:
        """[depth]: the tokens that each depth's loss covers."""
        depths = torch.arange(self.depth, device=row.starts.device)[:, None]
        counts = row.remaining > depths
        if self.settings.kind == "ce":
            slots = (row.starts + 2 + depths).clamp(max=row.tokens.shape[1] - 1)
            counts &= self.rows[row.tokens[0, slots]] >= 0
        return counts.sum(1)

    def forward(self, row: Packed, totals: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The loss, which weighs depth d by `depth_decay ** d`, and each depth's mean loss.

        With the `count` of several rows as `totals`, these are this row's share of their means.
        """
        with torch.no_grad():
            hidden, features = self.model.forward(
                row.tokens, row.positions, layers=self.head.layers
            )
        features = features.to(torch.bfloat16 if self.mixed else torch.float32)
        losses = []
        with torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.mixed):
            for d, vectors in enumerate(unroll(self.model, self.head, row, features, self.depth)):
                counts = row.remaining[0] > d
                target: Tensor | Teacher
                if self.settings.kind == "ce":
                    target = self.rows[row.tokens[0, row.after(2 + d)[0]]]
                    counts, target = counts & (target >= 0), target.clamp(min=0)
                else:
                    adaptive = self.settings.kind == "adaptive"
                    target = Teacher(hidden[0, row.after(1 + d)[0]], self.project, adaptive)
                total = counts.sum() if totals is None else totals[d]
                output, weights = self.head.output(d), counts / total.clamp(min=1)
                # A matrix borrowed from the base model has that one's dtype.
                output = output if output.requires_grad else output.to(vectors.dtype)
                losses.append(ops.vocab_loss(vectors, output, target, weights))
        by_depth = torch.stack(losses)
        shares = self.settings.depth_decay ** torch.arange(self.depth, device=by_depth.device)
        return (by_depth * shares).sum() / shares.sum(), by_depth.detach()
