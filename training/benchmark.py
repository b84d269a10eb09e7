"""A training step's speed and memory: captured on the Triton kernels, and eager on the twins."""

import copy
import gc
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from drafthead.data.corpus import Corpus
from drafthead.data.packing import pack, row_shape
from drafthead.drafters.base import Drafter
from drafthead.eval.perf.timer import Row, Spread
from drafthead.kernels import ops
from drafthead.models.base import BaseModel
from drafthead.models.hardware import clock
from drafthead.training.losses import LossSettings
from drafthead.training.objective import Objective
from drafthead.training.optimizers import OptimizerSettings
from drafthead.training.train_step import AccumulatingStep, TrainStep

ANSWER_SHARE = 0.625  # of an example, as in the self-written data


def time_training(
    model: BaseModel,
    head: Drafter,
    loss: LossSettings,
    optimizer: OptimizerSettings,
    tokens: int,
    length: int,
    repeats: int,
) -> Iterator[Row]:
    """Time one packed batch of about `tokens` random tokens, in examples of `length`."""
    texts = np.random.default_rng(0).integers(
        model.spec.vocab_size, size=(max(tokens // length, 1), length)
    )
    cut = max(round(length * (1 - ANSWER_SHARE)), 1)
    corpus = Corpus.of((text[:cut], text[cut:]) for text in texts)
    batch, device = pack(corpus, range(len(corpus)), row_shape(corpus, texts.size)), model.device
    on_gpu = device.type == "cuda"

    def measure(captured: bool) -> Row:
        own = copy.deepcopy(head).to(device).train()
        own.attach(model)
        parts, rates = (Objective(model, own, loss), optimizer, captured), []
        step = (
            partial(AccumulatingStep(*parts), [batch])
            if optimizer._target_
            else partial(TrainStep(*parts), batch)
        )
        for _ in range(repeats + 2):
            started = clock(device)
            step(0.5)
            rates.append(texts.size / (clock(device) - started))
        peak = torch.cuda.max_memory_allocated(device) / 2**30 if on_gpu else None
        return {"tokens/s": Spread.of(rates[2:]), "peak GiB": peak}

    variants: list[tuple[str, ops.Backend]] = [
        ("kernels, captured", "triton"),
        ("twins, eager", "twins"),
    ]
    for name, backend in variants if ops.uses_triton(device) else variants[1:]:
        if on_gpu:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        try:
            with ops.using(backend):
                figures = measure(on_gpu and backend == "triton")
        except torch.OutOfMemoryError:
            figures = {"tokens/s": None, "peak GiB": "out of memory"}
        yield {"step": name} | figures
