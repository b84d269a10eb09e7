"""A rough estimate of a run's time: its FLOPs, over the speed of one GEMM on its device."""

import torch

from drafthead.data.packing import ROW_TOKENS
from drafthead.data.settings import DataSettings
from drafthead.drafters.base import Drafter
from drafthead.eval.perf.timer import milliseconds
from drafthead.models.base import BaseModel
from drafthead.models.hardware import describe
from drafthead.models.loading.pretrained import Pretrained
from drafthead.training.budget import matmul_parameters, reasoning_share
from drafthead.training.losses import LossSettings
from drafthead.training.settings import TrainSettings

EFFICIENCY = 0.6  # of a whole pass, against a bare GEMM
FLOPS_PER_BYTE = {"cpu": 10, "cuda": 130}  # a pass does so many while it reads a byte of KV cache
HOST_SECONDS = 3e-4  # to render, tokenize and check one conversation


def estimate(
    base: Pretrained,
    head: Drafter,
    data: DataSettings,
    settings: TrainSettings,
    loss: LossSettings,
    processes: int,
) -> str:
    """A sentence for the user. A file's answers have not been counted yet, so it gives a rate."""
    model, (prompt, answer) = base.model, _typical_lengths(base, data)
    speed = EFFICIENCY * _gemm_flops_per_second(model, settings.batch_tokens)
    starts = min(settings.batch_tokens * answer / (prompt + answer), loss.anchors or torch.inf)
    drafts = starts * _draft_flops(head, head.max_depth or loss.depth)
    step = settings.batch_tokens * 2 * matmul_parameters(model.spec) + drafts
    training = settings.max_steps * settings.accumulate * step / speed
    parts = [f"{_duration(min(training, settings.max_seconds or training))} to train"]
    if data.is_generated:
        each = _writing_flops(model, prompt, answer) / speed / processes + HOST_SECONDS
        count = data.conversations if data.path is None else 1000
        what = f"{count:,} conversations" if data.path is None else f"each {count:,} answers"
        parts.insert(0, f"{_duration(count * each)} to write {what}, unless they are cached,")
    return f"A rough estimate ({describe(model.device)}): {' and '.join(parts)}."


def _typical_lengths(base: Pretrained, data: DataSettings) -> tuple[float, float]:
    """Of a prompt and of its answer. Most texts end short of their limits."""
    (template,) = base.chat.encode_continuations(["".join(base.chat.template.around_question())])
    documents = sum(data.mix.get(kind, 0) for kind in ("summary", "reading"))
    prompt = len(template) + 0.6 * data.prompt_tokens
    prompt += 0.5 * data.document_tokens * documents / sum(data.mix.values())
    reasoning = reasoning_share(base.chat, data) * data.reasoning_tokens / 3
    return prompt, 0.75 * data.answer_tokens + reasoning


def _writing_flops(model: BaseModel, prompt: float, answer: float) -> float:
    """Of one conversation, whose prompt is about half written, then prefilled."""
    cache_bytes = answer * model.new_cache(1, int(prompt + answer / 2) + 1).nbytes
    matmuls = (1.5 * prompt + answer) * 2 * matmul_parameters(model.spec)
    return matmuls + cache_bytes * FLOPS_PER_BYTE[model.device.type]


def _draft_flops(head: Drafter, depth: int) -> int:
    """Of the forward and backward pass from one draft start."""
    inner = sum(
        weight.numel()
        for weight in head.parameters()  # but those with a row for each token
        if head.vocab_size not in weight.shape
        and max(weight.shape, default=0) < head.base.vocab_size
    )
    return 6 * depth * (inner + head.vocab_size * head.base.hidden_size)


def _gemm_flops_per_second(model: BaseModel, tokens: int) -> float:
    hidden, rows = model.spec.hidden_size, min(tokens, ROW_TOKENS[model.device.type])
    x, weight = (model.output.weight.new_ones(n, hidden) for n in (rows, 4 * hidden))
    out = x.new_empty(rows, len(weight))

    def gemm() -> None:
        torch.mm(x, weight.T, out=out)

    return 2000 * rows * weight.numel() / milliseconds(gemm, model.device, 3).low


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.0f} h"
