"""What a lossy acceptance rule cost: likelihood and accuracy, beside plain decoding's."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch

from drafthead.eval.grading import final_answer, is_correct
from drafthead.eval.live.benchmark import Trial
from drafthead.models.base import BaseModel
from drafthead.models.loading.pretrained import Pretrained

POSITIONS_AT_ONCE = 128


def cost(trials: Sequence[Trial], base: Pretrained) -> dict[str, Any]:
    questions = [trial.question for trial in trials]
    wanted = [final_answer(q.prompt.reference) if q.turn == 1 else None for q in questions]
    found: dict[str, Any] = {"graded_answers": sum(right is not None for right in wanted)}
    ours = [trial.speculative.token_ids for trial in trials]
    plain = [trial.plain.token_ids for trial in trials if trial.plain]
    for prefix, answers in (("", ours), ("plain_", plain)):
        pairs = zip(questions, answers, strict=True)
        total = sum(log_likelihood(base.model, question.ids, ids) for question, ids in pairs)
        found[f"{prefix}log_likelihood"] = total / sum(map(len, answers))
        grades = [
            is_correct(base.chat.decode(ids), right)
            for ids, right in zip(answers, wanted, strict=True)
            if right is not None
        ]
        found[f"{prefix}accuracy"] = fmean(grades) if grades else None
    return found


@torch.no_grad()
def log_likelihood(model: BaseModel, prompt: list[int], answer: list[int]) -> float:
    """Of the whole answer, under the raw logits."""
    tokens = torch.tensor([prompt + answer], device=model.device)
    hidden, _ = model.forward(tokens, torch.arange(tokens.shape[1], device=model.device)[None])
    parts = hidden[:, len(prompt) - 1 : -1], tokens[:, len(prompt) :, None]
    return sum(
        float(model.output(states).log_softmax(-1, dtype=torch.float32).gather(2, ids).sum())
        for states, ids in zip(*(x.split(POSITIONS_AT_ONCE, 1) for x in parts), strict=True)
    )
