"""From Hydra's composed config to a checked dict, and from its groups to settings classes."""

import re
from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields
from typing import TYPE_CHECKING, Any, TypeVar

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from drafthead.classes import TARGET
from drafthead.commands.common.folders import hydra_folder
from drafthead.errors import InputError, first_line

if TYPE_CHECKING:
    from drafthead.decoding.sampling import Sampling

Config = dict[str, Any]
Metrics = dict[str, float | None]  # a run's row in a sweep's table
Settings = TypeVar("Settings")

COMMON_KEYS = ("device", "seed", "output_dir", "model", "tree")
MODEL_OPTIONS = ("quant", "tokenizer", "images", "device_map", "chat_template_kwargs")
SAMPLING_KEYS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "stop",
    "stop_token_ids",
    "ignore_eos",
)
PATH_KEYS = (
    "head",
    "init_head",
    "output_dir",
    "model.name",
    "model.tokenizer",
    "model.images",
    "data.path",
    "data.cache_dir",
    "cache_dir",
    "bench.path",
    "questions",
    "tools",
    "assistant",
    "hydra.run.dir",
    "hydra.sweep.dir",
)
ESCAPES = {
    "n": "\n",
    "t": "\t",
    "\\": "\\",
}  # in such a text; neither a shell nor Hydra reads them


def _by_device(cpu: Any, gpu: Any, *, _root_: DictConfig) -> Any:
    from drafthead.models.hardware import pick_device

    return cpu if pick_device(_root_.device).type == "cpu" else gpu


OmegaConf.register_new_resolver("by_device", _by_device, replace=True)


def for_hydra(override: str, sweeping: bool = False) -> str:
    """Quote a path or a text: Hydra's grammar trips over accents, brackets and commas."""
    key, _, value = override.partition("=")
    if key.startswith("model.chat_template_kwargs."):  # no file can list a template's variables
        return f"++{override}"
    is_text = key == "stop" or (key == "bench.instruction" and "{prompt}" in value)
    if not (is_text or key in PATH_KEYS) or value in ("", "null") or "${" in value:
        return override
    if is_text:
        value = re.sub(r"\\([nt\\])", lambda found: ESCAPES[found[1]], value)
    if value[0] in "'\"" or (key == "stop" and value[0] == "["):
        return f"{key}={value}"
    texts = value.split(",") if sweeping else [value]
    bare = ("true", "false", "null") if key == "bench.instruction" else ()
    return f"{key}=" + ",".join(text if text in bare else _quoted(text) for text in texts)


def _quoted(text: str) -> str:
    return "'" + text.rstrip("\\").replace("'", "\\'") + "'"


def resolved(composed: DictConfig) -> Config:
    """Resolve the interpolations. `output_dir` defaults to a folder that Hydra was given."""
    from drafthead.models.hardware import pick_device

    try:
        check_keys(composed.model, ("name", "dtype", *MODEL_OPTIONS), "model")
        for key in PATH_KEYS:  # an unset shell variable, as a rule
            if OmegaConf.select(composed, key) == "":
                raise InputError(f"{key}= is empty.")
        pick_device(composed.device)  # here, or OmegaConf would bury its error in one of its own
        config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        if config.get("output_dir") is None:
            config["output_dir"] = hydra_folder()
    except OmegaConfBaseException as error:
        raise InputError(f"The config is not valid: {first_line(error)}.") from error
    if config.get("resume") is True and config["output_dir"] is None:
        raise InputError("resume=true needs output_dir=, the folder of the run to resume.")
    return config


def model_options(config: Config) -> dict[str, Any]:
    return {key: config["model"].get(key) for key in MODEL_OPTIONS}


def sampling_of(config: Config) -> "Sampling":
    """A key that is null, or that a user's own YAML lacks, has its default."""
    from drafthead.decoding.sampling import Sampling

    return Sampling(**{key: config[key] for key in SAMPLING_KEYS if config.get(key) is not None})


def check_keys(given: object, known: Collection[str], group: str = "") -> None:
    """Hydra lets `+key=` add any key, which would then be ignored."""
    if not isinstance(given, Mapping):
        raise InputError(f"{group} is a group of settings, not {given!r}.")
    if unknown := given.keys() - known:
        raise InputError(f"{group}{'.' * bool(group)}{min(map(str, unknown))} is not a setting.")


def settings_of(cls: type[Settings], config: Mapping[str, Any], group: str) -> Settings:
    """The dataclass `cls`, from that group. With a `_target_`, other keys are its `options`."""
    known = [field for field in fields(cls) if field.name != "options"]  # type: ignore[arg-type]
    names, given = [field.name for field in known], config[group]
    if TARGET in names and isinstance(given, Mapping) and given.get(TARGET) is not None:
        if (kind := given.get("kind")) and str(given[TARGET]).startswith("drafthead."):
            raise InputError(f"This {group} has no kind; for another, set {group}={kind}.")
        options = {key: value for key, value in given.items() if key not in names}
        given = {key: given[key] for key in names if key in given}
        given |= {"kind": None, "options": options}
    else:
        check_keys(given, names, group)
    for field in known:
        is_required = field.default is MISSING and field.default_factory is MISSING
        if is_required and field.name not in given:
            raise InputError(f"The setting {group}.{field.name} is missing.")
    return cls(**given)
