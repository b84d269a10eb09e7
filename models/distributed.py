"""The process group that `accelerate launch` starts for a command, and its collectives."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from drafthead.errors import InputError
from drafthead.models.hardware import pick_device

Value = TypeVar("Value")

TIMEOUT = timedelta(days=1)  # for a busy process; a dead one is noticed at once


@dataclass(frozen=True)
class Processes:
    """Each process must call the same methods in the same order."""

    rank: int = 0
    count: int = 1
    cpu_group: Any = None  # gloo, so that exchanging Python objects never waits for a GPU
    device_group: Any = None  # for tensors; None is the default group

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self.cpu_group)
        return values

    def on_main(self, work: Callable[[], Value]) -> Value:
        """Only the main process does the work, and all get its result or its `InputError`."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [work()]
            except InputError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0, self.cpu_group)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace the tensor by its sum over the processes."""
        if self.count > 1:
            dist.all_reduce(tensor, group=self.device_group)


ALONE = Processes()


@contextmanager
def launched(device: str | None) -> Iterator[Processes]:
    """Join the process group. Inside the context, the current GPU is this rank's."""
    if int(os.environ.get("WORLD_SIZE") or 1) == 1 or "RANK" not in os.environ:
        yield ALONE
        return
    from accelerate import PartialState

    on_cpu = pick_device(device).type == "cpu"
    if not on_cpu and ":" in str(device):
        raise InputError(f"Each process takes a GPU of its own, so leave out device={device}.")
    state = PartialState(cpu=on_cpu)
    gloo = dist.new_group(backend="gloo", timeout=TIMEOUT)
    # NCCL refuses processes that share a GPU.
    shares_gpu = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count()
    try:
        yield Processes(
            state.process_index, state.num_processes, gloo, gloo if shares_gpu else None
        )
    except BaseException:
        if on_cpu or shares_gpu:  # NCCL would wait for the others, which are waiting for this one
            state.destroy_process_group()
        raise
    state.destroy_process_group()
