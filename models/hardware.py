"""Choosing a device and a dtype, and timing work on them."""

import platform
import time

import torch

from drafthead.errors import InputError

DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def pick_device(name: str | torch.device | None = None) -> torch.device:
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise InputError(f"The device must be auto, cpu, cuda or cuda:N, not {str(name)!r}.")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"The device {name} was asked for, but PyTorch sees {count} GPUs.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def pick_dtype(name: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if name is None or name == "auto":
        if device.type == "cpu":
            return torch.float32
        return torch.bfloat16 if has_bf16(device) else torch.float16
    return named_dtype(name)


def named_dtype(name: str | torch.dtype) -> torch.dtype:
    if (dtype := DTYPES.get(str(name).removeprefix("torch."))) is None:
        raise InputError(f"A dtype must be float32, bfloat16 or float16, not {name!r}.")
    return dtype


def clock(device: torch.device) -> float:
    """The time in seconds, after synchronizing the device."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def device_of(module: torch.nn.Module) -> str:
    """That of its first weight on an accelerator, since others may be offloaded."""
    places = (weight.device for weight in module.parameters() if not weight.is_meta)
    return str(next((place for place in places if place.type != "cpu"), "cpu"))
