"""ReDrafter heads in the format of apple/ml-recurrent-drafter."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from drafthead.drafters.base import Drafter
from drafthead.drafters.redrafter import ReDrafter
from drafthead.drafters.storage import assemble
from drafthead.models.base import ModelSpec
from drafthead.models.weights import read_weights

MODEL_TYPE = "recurrent_drafting_drafter"


def read_head(folder: Path, config: Mapping[str, Any]) -> Drafter:
    """The format does not name its base model, so only the sizes can be checked against one."""

    def build() -> Drafter:
        return ReDrafter(
            ModelSpec(None, None, config["hidden_size"], config["vocab_size"]),
            exit_dim=config["exit_dim"],
            num_layers=config["num_draft_layers"],
            rnn=config.get("rnn", False),
        )

    def our_name(name: str) -> str:
        if name == f"lm_head.{config.get('num_draft_layers')}.weight":
            return "lm_head.weight"
        return re.sub(r"^lm_head\.(\d+)\.linear\.", r"blocks.\1.", name)

    tensors = {our_name(name): tensor for name, tensor in read_weights(folder).items()}
    return assemble(build, tensors, folder)
