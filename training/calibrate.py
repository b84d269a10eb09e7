"""Fitting a head's calibration to what the base model picks on held-out text."""

import torch
from torch import Tensor

from drafthead.data.corpus import Corpus
from drafthead.data.packing import rows_in_order
from drafthead.drafters.base import Drafter
from drafthead.kernels.structs import Calibration
from drafthead.models.base import BaseModel
from drafthead.training.objective import to_draft_ids, unroll_inputs

LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}  # bounds the starts that are used
MIN_WEIGHT, MAX_WEIGHT = 0.05, 8.0


@torch.no_grad()
def calibrate(model: BaseModel, head: Drafter, text: Corpus, depth: int) -> list[Calibration]:
    """One for each depth. The head has the model's dtype."""
    kind, random = model.device.type, torch.Generator(model.device).manual_seed(0)
    _, batch = next(rows_in_order(text, model.device))
    stride = -(-batch.starts.numel() * model.spec.vocab_size // LOGITS[kind])
    batch = batch._replace(starts=batch.starts[:, ::stride], remaining=batch.remaining[:, ::stride])
    hidden, features = model.forward(batch.tokens, batch.positions, layers=head.layers)
    draft_ids, fitted = to_draft_ids(head, model.device), []
    inputs = unroll_inputs(model, head, batch, features, depth)
    for d, drafted in enumerate(head.drafted_logits(*inputs)):
        mask = batch.remaining[0] > d
        if not mask.any():  # the answers are too short; deeper drafts use the last fit
            break
        logits = drafted[0, mask].float()
        base_logits = model.output(hidden[0, batch.after(1 + d)[0, mask]]).float()
        noise = -torch.empty_like(base_logits).exponential_(generator=random).clamp(min=1e-30).log()
        greedy, sampled = (
            draft_ids[base_logits.argmax(-1)],
            draft_ids[(base_logits + noise).argmax(-1)],
        )
        shared = noise if head.token_ids is None else noise[:, head.token_ids]
        fitted.append(Calibration(*fit([logits], greedy), *fit([logits, shared], sampled)))
    return fitted


def fit(terms: list[Tensor], targets: Tensor) -> list[float]:
    """The weights of `terms` [R, V] under which their sum's softmax best predicts `targets` [R].

    This is a logistic regression, so Newton's method solves it. A target of -1 is left out, and a
    slight pull towards 1 decides where there is too little text to.
    """
    known = targets >= 0
    x, targets = torch.stack([term[known] for term in terms], dim=1), targets[known]  # [R, K, V]
    x = x - x.take_along_dim(targets[:, None, None], dim=2)
    weights, pull = x.new_full((len(terms),), 0.5), torch.eye(len(terms), device=x.device)
    for _ in range(10):
        p = (weights[:, None] * x).sum(1, keepdim=True).softmax(-1)
        mean = (p * x).sum(-1)
        curvature = ((p * x) @ x.mT).sum(0) - mean.T @ mean + pull
        move = torch.linalg.solve(curvature.cpu(), (mean.sum(0) + weights - 1).cpu()).to(x.device)
        # Far from the optimum a full step overshoots, so no weight more than halves or doubles.
        weights = (
            (weights - move.nan_to_num())
            .clamp(weights / 2, weights * 2)
            .clamp(MIN_WEIGHT, MAX_WEIGHT)
        )
    return weights.tolist()
