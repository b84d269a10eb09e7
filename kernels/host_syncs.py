"""Finding what a CUDA graph cannot capture, without a capture, whose failure may break CUDA."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
READS |= {"nonzero", "argwhere", "masked_select", "unique", "bincount", "equal", "allclose"}


class HostSyncs(TorchFunctionMode):
    """Lists the calls that move values between `device` and the host. It works on a CPU too."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.found: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        out = func(*args, **kwargs)
        if self._syncs(name, args, kwargs, out):
            callers = [(f, f.frame.f_globals.get("__name__", "")) for f in inspect.stack(0)[1:]]
            caller, module = next(c for c in callers if not c[1].startswith("torch."))
            if not module.startswith("drafthead.kernels"):  # whose twins do so only on a CPU
                self.found.append(f"{name} in {caller.function}, line {caller.lineno}")
        return out

    def _syncs(self, name: str, args: Any, kwargs: Any, out: Any) -> bool:
        def is_here(x: Any) -> bool:
            return isinstance(x, Tensor) and x.device.type == self.device.type

        if name == "new_tensor" or (name == "tensor" and "device" in kwargs):
            return is_here(out)
        if name in ("to", "cuda", "copy_"):
            return is_here(args[name == "copy_"]) != is_here(out)
        if name == "__getitem__":  # a list is copied from the host, and a mask's count to it
            indices = args[1] if isinstance(args[1], tuple) else args[1:]
            has_mask = any(is_here(index) and index.dtype == torch.bool for index in indices)
            return has_mask or (is_here(out) and any(isinstance(i, list) for i in indices))
        is_nonzero = name == "where" and len(args) + len(kwargs) == 1
        return (name in READS or is_nonzero) and any(map(is_here, args))


@contextmanager
def forbidding_syncs(device: torch.device) -> Iterator[None]:
    """On a GPU, a wait for it raises RuntimeError, even one that is inside an op of torch."""
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that it is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
