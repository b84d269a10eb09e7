"""Reading and checking tensors in safetensors files, whole or sharded. Nothing is unpickled."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from drafthead.errors import InputError, UnreadableError, first_line
from drafthead.files import read_json_object

WEIGHTS = "model.safetensors"
OUTPUT = "lm_head.weight"
UNUSED_ENDS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
COGVLM_VISION = "model.vision."


def read_file(path: Path) -> dict[str, Tensor]:
    try:
        path.open("rb").close()  # safetensors reports any file that it cannot open as missing
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing.") from error
    except OSError as error:
        raise UnreadableError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged or cut short: {first_line(error)}.") from error


def write_file(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Like any other writer, this obeys the umask and raises OSError on a full disk."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, path)
    except SafetensorError as error:
        raise OSError(first_line(error)) from error
    with suppress(OSError):  # some file systems have no modes
        path.chmod(mode)  # safetensors renames a temporary file, whose mode is 0600


def read_weights(folder: Path) -> dict[str, Tensor]:
    """A folder's tensors, mapped from disk, so that only those in use take memory."""
    index = folder / f"{WEIGHTS}.index.json"
    if is_there(folder / WEIGHTS):
        return read_file(folder / WEIGHTS)
    if not is_there(index):
        raise InputError(f"{folder} has no {WEIGHTS}, and pickled weights are never loaded.")
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict):
        raise InputError(f"{index} has no weight_map.")
    files = sorted({str(name) for name in shards.values()})
    return {name: t for file in files for name, t in read_file(folder / file).items()}


def has_weights(folder: Path) -> bool:
    return is_there(folder / WEIGHTS) or is_there(folder / f"{WEIGHTS}.index.json")


def is_there(path: Path) -> bool:
    """Unlike `Path.exists`, this never takes a file that it may not reach for a missing one."""
    try:
        path.stat()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise UnreadableError(f"Cannot read {path}: {error.strerror}.") from error
    return True


def _listed(names: Iterable[str]) -> str:
    found = sorted(names)
    return ", ".join(found[:3]) + (f" and {len(found) - 3} more" if len(found) > 3 else "")


def check_shapes(
    tensors: Mapping[str, Tensor], shapes: Mapping[str, Sequence[int]], source: object
) -> None:
    """Refuse a missing, extra or misshapen tensor by name."""
    if missing := shapes.keys() - tensors.keys():
        raise InputError(f"{source} lacks the tensor {_listed(missing)}.")
    if extra := tensors.keys() - shapes.keys():
        raise InputError(f"{source} has the tensor {_listed(extra)}, unknown to its config.")
    for name, shape in shapes.items():
        if list(tensors[name].shape) != list(shape):
            raise InputError(
                f"The tensor {name} in {source} has the shape {list(tensors[name].shape)}, but "
                f"its config calls for {list(shape)}."
            )


def without_redundant(
    tensors: Mapping[str, Tensor], embedding: str, tied: bool
) -> dict[str, Tensor]:
    """The tensors of the language model, which are those that its fingerprint covers.

    Some checkpoints also store rope frequencies or masks, or a tied matrix under either name.
    """
    kept = {
        name: tensor
        for name, tensor in tensors.items()
        if not (name.endswith(UNUSED_ENDS) or name.startswith(COGVLM_VISION))
    }
    if (
        tied
        and OUTPUT in kept
        and torch.equal(kept.setdefault(embedding, kept[OUTPUT]), kept[OUTPUT])
    ):
        del kept[OUTPUT]
    return kept


def sample_of(tensor: Tensor) -> Tensor:
    return tensor.flatten()[tensor.numel() // 2 :][:256]


def fingerprint(tensors: Mapping[str, Tensor], salt: str = "") -> str:
    """A hash of a sample of every tensor, in bf16, so that sharding or upcasting keeps it."""
    digest = hashlib.sha256(salt.encode())
    for name in sorted(tensors):
        sample = sample_of(tensors[name]).to("cpu", torch.bfloat16)
        digest.update(name.encode() + sample.view(torch.int16).numpy().astype("<i2").tobytes())
    return digest.hexdigest()[:16]
