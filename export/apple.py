"""ReDrafter heads in the format of apple/ml-recurrent-drafter."""

import math
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.drafters.base import Drafter
from drafthead.drafters.redrafter import ReDrafter
from drafthead.drafters.storage.loading import assemble, base_spec, reading_config
from drafthead.drafters.storage.saving import CONFIG
from drafthead.export.writing import cast, check_holds, dtype_name
from drafthead.files import write_json
from drafthead.models.loading.weights import WEIGHTS, read_weights, write_file

MODEL_TYPE = "recurrent_drafting_drafter"
NEVER = -1e4  # a logit whose probability is 0, and which fits in float16


def _their_name(name: str, layers: int) -> str:
    if name == "lm_head.weight":
        return f"lm_head.{layers}.weight"
    return re.sub(r"^blocks\.(\d+)\.", r"lm_head.\1.linear.", name)


def is_head(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == MODEL_TYPE


def read_head(folder: Path, config: Mapping[str, Any]) -> Drafter:
    """The format does not name its base model, so only the sizes can be checked against one."""
    with reading_config(folder):
        sizes = {key: config[key] for key in ("hidden_size", "vocab_size")}
        base, layers = base_spec(name=None, fingerprint=None, **sizes), config["num_draft_layers"]
        options = {"exit_dim": config["exit_dim"], "rnn": config.get("rnn", False)}
    build = partial(ReDrafter, base, num_layers=layers, **options)
    return assemble(build, read_weights(folder), folder, partial(_their_name, layers=layers))


def write_head(head: Drafter, folder: Path, dtype: torch.dtype) -> None:
    check_holds("apple", head)
    tensors, layers = over_whole_vocabulary(head), head.options["num_layers"]
    config = {
        "model_type": MODEL_TYPE,
        "architectures": ["Drafter"],
        "dtype": dtype_name(dtype),
        "vocab_size": head.base.vocab_size,
        "hidden_size": head.base.hidden_size,
        "exit_dim": tensors["lm_head.weight"].shape[1],
        "num_draft_layers": layers,
        "rnn": head.options["rnn"],
    }
    write_json(folder / CONFIG, config)
    stored = {_their_name(name, layers): cast(name, t, dtype) for name, t in tensors.items()}
    write_file(folder / WEIGHTS, stored)


def over_whole_vocabulary(head: Drafter, ranks: int = 1) -> dict[str, Tensor]:
    """A ReDrafter's tensors, with an output row for every token and a width that `ranks` divides.

    The outside formats have no draft vocabulary and no output bias, and a row of zeros would give
    its token the logit 0. So the head is widened by channels that the ResBlocks leave alone, as
    silu(0) is 0. The first of them is always 1, and gives the other tokens the logit NEVER.
    """
    tensors = {name: tensor.float().cpu() for name, tensor in head.state_dict().items()}
    tensors.pop("token_ids", None)
    rows, inputs = tensors["lm_head.weight"], 2 * head.base.hidden_size
    width, multiple = rows.shape[1], math.lcm(64, ranks)
    if head.token_ids is None and width % ranks == 0:
        return tensors
    extra = multiple - width % multiple
    if width + extra == inputs:  # that width would mean that there is no input_proj
        extra += multiple

    if width == inputs:
        tensors |= {"input_proj.weight": torch.eye(width), "input_proj.bias": torch.zeros(width)}
    for name, tensor in tensors.items():
        if name.startswith("blocks."):
            tensors[name] = F.pad(tensor, (0, extra) * tensor.ndim)
    tensors["input_proj.weight"] = F.pad(tensors["input_proj.weight"], (0, 0, 0, extra))
    tensors["input_proj.bias"] = F.pad(tensors["input_proj.bias"], (0, extra))
    tensors["input_proj.bias"][width] = 1
    output = tensors["lm_head.weight"] = torch.zeros(head.base.vocab_size, width + extra)
    output[:, width] = NEVER
    output[slice(None) if head.token_ids is None else head.token_ids.cpu()] = F.pad(
        rows, (0, extra)
    )
    return tensors
