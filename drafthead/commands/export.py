"""`drafthead export FORMAT`."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from drafthead.commands.common.config import Config, Metrics, check_keys
from drafthead.commands.common.folders import OUTPUTS
from drafthead.commands.common.launch import run
from drafthead.errors import InputError, UntrustedCodeError, require_flag
from drafthead.files import read_json_object, replacing, sync
from drafthead.vllm_plugin import ARCHITECTURE, SUPPORTED

if TYPE_CHECKING:
    from drafthead.drafters.base import Drafter

FORMATS = ("apple", "speculators", "trtllm", "gguf", "vllm")
KEYS = ["device", "seed", "output_dir", "format", "head", "model", "overwrite", "dtype", "depth"]
KEYS += ["allow_other_base", "trtllm"]
TRTLLM_KEYS = ("tp", "pp", "embedding_dim", "quant", "beams", "greedy")
EXPORTED = re.compile(r"config\.json|model\.gguf|(model|rank\d+)\.safetensors")


def main() -> None:
    if sys.argv[1:] and re.fullmatch(r"\w[\w.-]*", sys.argv[1]):
        sys.argv[1] = f"format='{sys.argv[1]}'"
    run("export", job)


def job(config: Config) -> Metrics:
    check_keys(config, KEYS)
    check_keys(config["model"], ["name"], "model")
    check_keys(config["trtllm"], TRTLLM_KEYS, "trtllm")
    for flag in ("overwrite", "allow_other_base"):
        require_flag(flag, config[flag])
    if (name := config["format"]) not in FORMATS:
        given = "" if name is None else f", not {name!r}"
        raise InputError(f"The format must be one of {', '.join(FORMATS)}{given}.")
    folder = Path(str(config["output_dir"] or OUTPUTS / name)).expanduser()
    _check_free(folder, config)
    write = _writer(config, head := _head(config))
    with replacing(folder.resolve()) as scratch:
        scratch.mkdir()
        write(scratch)
        sync(scratch)
        _check_free(folder, config)  # again: another run may have written there meanwhile
    print(f"The {name} export is in {folder}")
    if head is not None and name == "vllm":
        _print_command(config, head, folder)
    return {}


def _print_command(config: Config, head: "Drafter", folder: Path) -> None:
    from drafthead.export import vllm

    length = vllm.chain_length(head, config["depth"])
    by_plugin = vllm.speculative_config(head, folder, length)["method"] == vllm.PLUGIN
    print(f"Serve it with vLLM {SUPPORTED}" + ", and drafthead beside it" * by_plugin + ":")
    print(vllm.serve_command(head, folder, _model_name(config, head), length))


def _check_free(folder: Path, config: Config) -> None:
    """The whole folder is replaced, so it may hold nothing but an earlier export."""
    if not folder.exists():
        return
    if not folder.is_dir() or folder.resolve() == Path.cwd().resolve():
        what = "the current folder" if folder.is_dir() else "a file"
        raise InputError(f"{folder} is {what}; set output_dir= to a new folder.")
    if not (names := [path.name for path in folder.iterdir()]):
        return
    sources = [
        Path(str(s)).expanduser().resolve() for s in (config["head"], config["model"]["name"])
    ]
    settings = read_json_object(folder / "config.json") if "config.json" in names else {}
    marks = {"speculators_config", "exit_dim", "mapping"}  # which a model or our own head lacks
    is_export = all(map(EXPORTED.fullmatch, names)) and (
        names == ["model.gguf"]
        or marks & settings.keys()
        or settings.get("architectures") == [ARCHITECTURE]
    )
    if not is_export or folder.resolve() in sources:
        raise InputError(f"{folder} holds other files; set output_dir= to a new folder.")
    if not config["overwrite"]:
        raise InputError(f"{folder} holds an earlier export; set overwrite=true to replace it.")


def _head(config: Config) -> "Drafter | None":
    from drafthead.export.writing import ONLY, check_holds
    from drafthead.loading import load_head

    name, source = config["format"], config["head"]
    if source is None or str(source).lower() == "none":
        if name in ("apple", "speculators", "vllm"):
            raise InputError(f"The {name} format holds a head; set head= to its folder.")
        return None
    try:
        head = load_head(str(source))
    except UntrustedCodeError as error:  # allow_code would not help, so there is no such key
        raise InputError(f"{error.source} needs the outside code {error.kind}; {ONLY}.") from error
    check_holds(name, head)
    return head


def _model_name(config: Config, head: "Drafter | None") -> str:
    name = config["model"]["name"] or (head.base.name if head is not None else None)
    if name is None:
        raise InputError(f"The {config['format']} format needs the base model; set model.name=.")
    path = Path(str(name)).expanduser()
    return str(path.resolve() if path.is_dir() else name)  # an export may name it


def _writer(config: Config, head: "Drafter | None") -> Callable[[Path], None]:
    import torch

    from drafthead.drafters.dflash import DFlash
    from drafthead.export import apple, block_writer, gguf, speculators, trtllm, vllm
    from drafthead.export.base_weights import read_checkpoint
    from drafthead.export.trtllm_ranks import Layout
    from drafthead.models.hardware import named_dtype

    name = config["format"]
    depth = vllm.USUAL_LENGTH if config["depth"] is None else config["depth"]
    chosen = None if config["dtype"] in (None, "auto") else named_dtype(config["dtype"])
    if head is not None and name == "apple":
        return lambda folder: apple.write_head(head, folder, chosen or torch.float32)
    source = _model_name(config, head)
    if head is not None and name == "vllm":
        length = vllm.chain_length(head, config["depth"])
        return lambda folder: vllm.write_head(head, folder, chosen, source, length)
    if isinstance(head, DFlash):  # so the format is speculators
        return lambda folder: block_writer.write_head(head, folder, chosen, source)
    if head is not None and name == "speculators":
        return lambda folder: speculators.write_head(head, folder, chosen, source, depth)
    if name == "gguf":
        model = read_checkpoint(source, gguf.FAMILIES, chosen)
        return lambda folder: gguf.write_model(model, folder, chosen or model.dtype)

    settings = config["trtllm"]
    layout = Layout(*(settings[key] for key in ("tp", "pp", "embedding_dim", "quant")))
    search = trtllm.Search(settings["beams"], depth, settings["greedy"])
    model = read_checkpoint(source, trtllm.FAMILIES, chosen)
    if head is not None:
        trtllm.check_head(head, model, config["allow_other_base"])
    dtype = chosen or model.dtype
    return lambda folder: trtllm.write_checkpoint(model, head, folder, dtype, layout, search)
