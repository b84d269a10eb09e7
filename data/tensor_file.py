"""Tensors in one safetensors file, with a format version and a checksum."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from drafthead.errors import InputError, require_version
from drafthead.models.loading.weights import read_file, write_file


def write_versioned(path: Path, tensors: Mapping[str, Tensor], version: int) -> None:
    metadata = {"format_version": version, "checksum": _checksum(tensors)}
    write_file(path, {**tensors, **{name: torch.tensor(n) for name, n in metadata.items()}})


def read_versioned(
    path: Path, what: str, newest: int, needs_checksum: bool = True
) -> dict[str, Tensor]:
    """The tensors without the version and checksum, memory-mapped from disk."""
    tensors = read_file(path)
    version, checksum = (_number(tensors.pop(n, None)) for n in ("format_version", "checksum"))
    if version is not None:
        require_version(path, version, newest)
    is_checked = needs_checksum or checksum is not None
    if version is None or (is_checked and checksum != _checksum(tensors)):
        raise InputError(f"{path} is damaged, or is not a {what}.")
    return tensors


def _number(tensor: Tensor | None) -> int | None:
    return None if tensor is None or tensor.ndim or tensor.dtype != torch.int64 else int(tensor)


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name}{list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy().data, crc)
    return crc
