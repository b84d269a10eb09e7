"""Out-of-memory (OOM) errors that name the setting to lower, and pausing garbage collection.

Every folder may import this.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from drafthead.errors import InputError

Config = TypeVar("Config")
Value = TypeVar("Value")

# By stage; the last four are commands.
ADVICE = {
    "loading": "loading the model and head; set the model's quant to int8 or int4, its dtype to "
    "bfloat16, or its device_map to auto",
    "decoding": "decoding; lower batch_size, max_new_tokens or the tree's nodes, or shorten the "
    "prompts",
    "writing": "writing the data; lower data.batch_size or data.max_length",
    "training": "training; lower train.batch_tokens (and raise train.accumulate to keep the "
    "step), data.max_length, loss.depth or drafter.draft_vocab_size",
    "evaluating": "evaluating; lower bench.batch_size, tree.nodes or max_new_tokens, or set "
    "bench.transformers_prompts=0, which saves a second copy of the model",
    "replaying": "replaying; lower bench.limit or max_new_tokens",
    "generate": "generating; lower max_new_tokens or tree.nodes, or shorten the prompt",
    "bench": "timing; lower batch_size, batch_sizes, rows, context, contexts, train_tokens or "
    "tree.nodes, or take a smaller shape",
    "tune": "tuning; lower tune.batch_sizes, tune.nodes or data.limit",
    "verify": "verifying; lower bench.batch_size, tree.nodes, max_new_tokens or "
    "verify.sample_tokens",
}
# PyTorch's CPU allocator, the CUDA driver, Triton and cuBLAS raise no class of their own for it.
OOM_MESSAGES = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")


def _is_oom(error: RuntimeError) -> bool:
    import torch

    has_message = any(message in str(error) for message in OOM_MESSAGES)
    return isinstance(error, torch.OutOfMemoryError) or has_message


def _advice(stage: str) -> str:
    return f"Memory ran out while {ADVICE[stage]}."


@contextmanager
def explain_oom(stage: str) -> Iterator[None]:
    """Prefix an OOM error's message with the stage's advice, and keep its class.

    The innermost stage wins, except "decoding": a decoder's caller has settings of its own.
    """
    try:
        yield
    except RuntimeError as error:
        notes = vars(error)
        if stage in ADVICE and _is_oom(error) and notes.get("stage", "decoding") == "decoding":
            notes["stage"] = stage
            error.args = (f"{_advice(stage)}\n{notes.setdefault('cause', str(error))}",)
        raise


def oom_as_input_error(job: Callable[[Config], Value], command: str) -> Callable[[Config], Value]:
    """Wrap a command's job, so that an OOM error prints only the advice."""

    def guarded(config: Config) -> Value:
        try:
            with explain_oom(command):
                return job(config)
        except RuntimeError as error:
            if (stage := vars(error).get("stage")) not in ADVICE:
                raise
            raise InputError(_advice(stage)) from error

    return guarded


@contextmanager
def gc_paused() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
