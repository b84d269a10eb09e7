"""Loading a stored head, and checking that its config and tensors agree."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead import drafters
from drafthead.classes import import_class
from drafthead.drafters.base import Drafter
from drafthead.drafters.storage.saving import BUILT_IN, CONFIG, FORMAT_VERSION, check_finite
from drafthead.errors import (
    InputError,
    UntrustedCodeError,
    first_line,
    require_count,
    require_number,
    require_version,
)
from drafthead.kernels.structs import Calibration
from drafthead.models.base import ModelSpec
from drafthead.models.loading.weights import check_shapes, read_weights

# Of a head's base model, far above any real one. Not every head has a tensor that bears them out.
MOST = {"hidden_size": 1 << 17, "vocab_size": 1 << 22, "num_layers": 1 << 12}
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)


def built_in_kinds() -> dict[str, type[Drafter]]:
    """Each module of drafters/ that defines a drafter, by its name."""
    for found in pkgutil.iter_modules(drafters.__path__):
        import_module(f"{drafters.__name__}.{found.name}")
    return dict(sorted(BUILT_IN.items()))


def _class_of(kind: str, source: Path, allow_code: bool) -> type[Drafter]:
    if kind in (kinds := built_in_kinds()):
        return kinds[kind]
    if "." not in kind:
        raise InputError(f"{source} is of the unknown kind {kind!r}; known: {', '.join(kinds)}.")
    if not allow_code:
        raise UntrustedCodeError(source, kind)
    return import_drafter(kind)


def import_drafter(path: str) -> type[Drafter]:
    """The class with this import path. Importing runs its module's code."""
    return import_class(path, Drafter, "drafter")


def read_head(folder: Path, config: Mapping[str, Any], allow_code: bool = False) -> Drafter:
    require_version(folder / CONFIG, config["format_version"], FORMAT_VERSION)
    with reading_config(folder):
        kind, options = config["kind"], config["options"]
        base = base_spec(**config["base"])
        calibration = [_calibration(**stored) for stored in config["calibration"]]
    cls = _class_of(str(kind), folder, allow_code)
    head = assemble(lambda: cls(base, **options), read_weights(folder), folder)
    head.calibration = calibration or head.calibration
    head._history = history if isinstance(history := config.get("training"), dict) else None
    return head


def _calibration(greedy: float, sampled: float, noise: float) -> Calibration:
    calibration = Calibration(greedy, sampled, noise)
    for name, value in calibration._asdict().items():
        require_number(f"The calibration's {name!r}", value)
    return calibration


@contextmanager
def reading_config(folder: Path) -> Iterator[None]:
    """Within, a key that is missing or a value that does not suit is the config's fault."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{folder / CONFIG} lacks the key {error}.") from error
    except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{folder / CONFIG} is not valid: {first_line(error)}.") from error


def base_spec(**stored: Any) -> ModelSpec:
    """What a config says of the base model."""
    spec = ModelSpec(**stored)
    for key in ("name", "fingerprint"):
        if not isinstance(stored[key], str | None):
            raise InputError(f"the base model's {key} must be a text, not {stored[key]!r}.")
    for key, most in MOST.items():
        if (size := getattr(spec, key)) is not None or key != "num_layers":
            require_count(f"the base model's {key}", size, most=most)
    if spec.rope_theta is not None:
        require_number("the base model's rope_theta", spec.rope_theta, zero=True)
    return spec


def outline(build: Callable[[], Drafter], source: Path) -> Drafter:
    """A head whose tensors have their shapes and take no memory, whatever the config claims."""
    with reading_config(source), torch.device("meta"):
        return build()


def check_tensors(stored: Mapping[str, Tensor], wanted: Mapping[str, Tensor], source: Path) -> None:
    """Refuse by name what is missing, extra or misshapen, or would not survive a cast."""
    check_shapes(stored, {name: tensor.shape for name, tensor in wanted.items()}, source)
    for name, tensor in stored.items():
        own = wanted[name].dtype
        if tensor.dtype not in (own, *(FLOATS if own.is_floating_point else INTEGERS)):
            raise InputError(f"The tensor {name} in {source} is {tensor.dtype}, not {own}.")
        check_finite({name: tensor.to(own)}, str(source))


def assemble(
    build: Callable[[], Drafter],
    tensors: Mapping[str, Tensor],
    source: Path,
    stored_name: Callable[[str], str] = str,
) -> Drafter:
    """Check the tensors against an outline of the head, then load them into a real one."""
    wanted = outline(build, source).state_dict()
    check_tensors(tensors, {stored_name(name): t for name, t in wanted.items()}, source)
    with torch.random.fork_rng(devices=[]):  # loading must not disturb a caller's random state
        head = build()
    head.load_state_dict({name: tensors[stored_name(name)] for name in wanted})
    if (ids := head.token_ids) is not None:
        in_range = ids.min() >= 0 and ids.max() < head.base.vocab_size
        if not in_range or len(ids.unique()) < len(ids):
            raise InputError(f"The draft vocabulary of {source} has repeated or unknown tokens.")
    return head.eval()
