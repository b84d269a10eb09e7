"""Tencent's layout of DSpine, which calls it a DFlash with a "selected prefix bridge"."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.errors import InputError
from drafthead.export.eagle3 import require

BRIDGE, PREFIX = "selected_prefix_code_bridge", "selected_prefix_bridge."
# Its other values are variants that Tencent's engines refuse too.
FIXED = {
    "draft_block_causal": (True,),
    "selected_prefix_terminal": (False,),
    "selected_prefix_decode_mode": ("serial", None),
    "selected_prefix_feature_writes": (True,),
    "selected_prefix_feature_write_mode": ("independent",),
    "selected_prefix_feature_reliability": (None,),
    "selected_prefix_feature_next_token_rows": (False, None),
}
NAMES = {
    "codebook": "transfer_codebook",
    "gate.weight": "injection.receiver_gate.weight",
    "gate.bias": "injection.gate_bias",
    "predecessor_gate.weight": "injection.predecessor_gate.weight",
    "prev.weight": "injection.message.weight",
}


def plain_settings(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Its `dflash_config`, with vLLM's keys in place of the bridge's."""
    own, count = config["dflash_config"], config["num_hidden_layers"]
    for key, allowed in FIXED.items():
        require(folder, key, own.get(key), *allowed)
    key = "selected_prefix_feature_layers"
    require(folder, key, sorted(own[key]), list(range(1, count + 1)))
    if refine := config.get("code_bridge_second_pass"):
        require(folder, "the second pass's mode", refine["mode"], "serial_table")
        require(folder, "first_exact", refine["first_exact"], count - 1)
    else:
        refine = own["selected_prefix_last_write_refine"]
        require(folder, "the refinement's kind", refine["kind"], "exact_sender")
    rest = {key: own[key] for key in own if not key.startswith(("selected_prefix", "draft_block"))}
    return rest | {
        "transfer_dim": own[BRIDGE]["code_size"],
        "message_dim": own[BRIDGE]["rank"],
        "transfer_space_eps": own[BRIDGE]["eps"],
        "transition_top_k": refine["head_topk"],
    }


def plain_tensors(folder: Path, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With vLLM's names in place of any of the bridge's."""
    plain, stacks = {}, {}
    for name, tensor in tensors.items():
        key = name.removeprefix(PREFIX) if name.startswith(PREFIX) else None
        if name.endswith("_version"):
            require(folder, name, tensor.flatten().tolist(), [1])
        elif key == "out.weight":
            if tensor.any():
                raise InputError(f"{folder} has a terminal projection: {name} must be zero.")
        elif key in ("early_read_weights", "read_weight", "feature_write_weights"):
            stacks[key] = [tensor] if key == "read_weight" else list(torch.atleast_1d(tensor))
        else:
            plain[NAMES.get(key or "", name)] = tensor
    readouts = stacks.get("early_read_weights", []) + stacks.get("read_weight", [])
    for kind, layers in (
        ("readouts", readouts),
        ("writes", stacks.get("feature_write_weights", [])),
    ):
        plain |= {f"injection.{kind}.{i}.weight": weight for i, weight in enumerate(layers)}
    return plain
