"""Whether Triton can run on this machine, and how much of it may be relied on."""

import subprocess
from functools import cache
from importlib.util import find_spec

import torch

from drafthead.errors import InputError

# The releases whose private API the warm-up and parallel compilation have been checked against
KNOWN_VERSIONS = ("3.6", "3.7", "3.8", "3.9")


@cache
def triton_runs_on(device: torch.device) -> bool:
    """The kernels use PTX, so they need NVIDIA. ROCm too calls its devices "cuda"."""
    if device.type != "cuda" or torch.version.hip is not None:
        return False
    return find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (8, 0)


def is_known_triton() -> bool:
    """With any other release, each kernel compiles at its first launch, one after another."""
    import triton

    return ".".join(triton.__version__.split(".")[:2]) in KNOWN_VERSIONS


def load_triton_driver() -> None:
    """Triton builds its CUDA driver module from C source on first use."""
    import triton

    try:
        triton.runtime.driver.active  # noqa: B018
    except (RuntimeError, FileNotFoundError, subprocess.CalledProcessError) as error:
        raise InputError(
            "Triton could not load its driver, which it builds with a C compiler and Python.h; on "
            "Debian and Ubuntu install gcc and python3-dev, or set DRAFTHEAD_KERNELS=twins "
            f"({error})."
        ) from error
