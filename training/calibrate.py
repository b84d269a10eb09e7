"""Fitting a head's calibration to what the base model picks on held-out text."""

import torch
from torch import Tensor

from drafthead.data.corpus import Corpus
from drafthead.data.packing import rows_in_order
from drafthead.drafters.base import Drafter
from drafthead.kernels.structs import Calibration
from drafthead.models.base import BaseModel
from drafthead.training.losses import output_rows, unroll

LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}  # bounds the starts that are used
LEAST, MOST = 0.05, 8.0


@torch.no_grad()
def calibrate(model: BaseModel, head: Drafter, text: Corpus, depth: int) -> list[Calibration]:
    """One for each depth. The head has the model's dtype."""
    kind, random = model.device.type, torch.Generator(model.device).manual_seed(0)
    _, row = next(rows_in_order(text, model.device))
    stride = -(-row.starts.numel() * model.spec.vocab_size // LOGITS[kind])
    row = row._replace(starts=row.starts[:, ::stride], remaining=row.remaining[:, ::stride])
    hidden, features = model.forward(row.tokens, row.positions, layers=head.layers)
    rows, fitted = output_rows(head, model.device), []
    for d, vectors in enumerate(unroll(model, head, row, features, depth)):
        counts = row.remaining[0] > d
        if not counts.any():  # the answers are too short; deeper drafts use the last fit
            break
        logits = (vectors[counts] @ head.output(d).T).float()
        theirs = model.output(hidden[0, row.after(1 + d)[0, counts]]).float()
        noise = -torch.empty_like(theirs).exponential_(generator=random).clamp(min=1e-30).log()
        greedy, sampled = rows[theirs.argmax(-1)], rows[(theirs + noise).argmax(-1)]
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
        weights = (weights - move.nan_to_num()).clamp(weights / 2, weights * 2).clamp(LEAST, MOST)
    return weights.tolist()
