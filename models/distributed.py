"""The processes that `accelerate launch` started for one command, or the only one."""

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

PATIENCE = timedelta(days=1)  # for a process that is busy; one that has died is noticed at once


@dataclass(frozen=True)
class Processes:
    """Each process must call the same methods in the same order."""

    rank: int = 0
    count: int = 1
    hosts: Any = None  # a gloo group, so that agreeing on a value never waits for a GPU
    devices: Any = None  # the group for tensors; None is the launcher's own

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self.hosts)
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
        dist.broadcast_object_list(outcome, 0, self.hosts)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]

    def add_up(self, tensor: Tensor) -> None:
        """Replace the tensor by its sum over the processes."""
        if self.count > 1:
            dist.all_reduce(tensor, group=self.devices)


ALONE = Processes()


@contextmanager
def launched(device: str | None) -> Iterator[Processes]:
    """Join the launcher's other processes. Within, the current GPU is this process's own."""
    if int(os.environ.get("WORLD_SIZE") or 1) == 1 or "RANK" not in os.environ:
        yield ALONE
        return
    from accelerate import PartialState

    on_cpu = pick_device(device).type == "cpu"
    if not on_cpu and ":" in str(device):
        raise InputError(f"Each process takes a GPU of its own, so leave out device={device}.")
    state = PartialState(cpu=on_cpu)
    hosts = dist.new_group(backend="gloo", timeout=PATIENCE)
    # NCCL refuses processes that share a GPU.
    crowded = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count()
    try:
        yield Processes(state.process_index, state.num_processes, hosts, hosts if crowded else None)
    except BaseException:
        if on_cpu or crowded:  # NCCL would wait for the others, which are waiting for this one
            state.destroy_process_group()
        raise
    state.destroy_process_group()
