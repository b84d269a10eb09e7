"""Naming the setting to lower when memory runs out. Every folder may import this module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from drafthead.errors import InputError

Config = TypeVar("Config")
Value = TypeVar("Value")

# By what is being done. The later keys are commands.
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
# What PyTorch's allocators, CUDA, Triton and cuBLAS say. Only the first raises OutOfMemoryError.
SIGNS = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")


def _ran_out(error: RuntimeError) -> bool:
    return type(error).__name__ == "OutOfMemoryError" or any(sign in str(error) for sign in SIGNS)


def _advice(doing: str) -> str:
    return f"Memory ran out while {ADVICE[doing]}."


@contextmanager
def naming_memory(doing: str) -> Iterator[None]:
    """Put the advice first in the error's message. The error is otherwise what callers catch.

    The innermost advice stays, but for a decoder's: whoever calls one has settings of their own.
    """
    try:
        yield
    except RuntimeError as error:
        notes = vars(error)
        if doing in ADVICE and _ran_out(error) and notes.get("doing", "decoding") == "decoding":
            notes["doing"] = doing
            error.args = (f"{_advice(doing)}\n{notes.setdefault('cause', str(error))}",)
        raise


def within_memory(job: Callable[[Config], Value], command: str) -> Callable[[Config], Value]:
    """A command's job, which ends in the advice alone."""

    def guarded(config: Config) -> Value:
        try:
            with naming_memory(command):
                return job(config)
        except RuntimeError as error:
            if (doing := vars(error).get("doing")) not in ADVICE:
                raise
            raise InputError(_advice(doing)) from error

    return guarded
