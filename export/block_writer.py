"""Writing a block drafter in speculators' format."""

import logging
from pathlib import Path
from typing import Any

import torch

from drafthead.drafters.dflash import DFlash
from drafthead.drafters.reranking import Reranking
from drafthead.drafters.storage.saving import kind_of
from drafthead.errors import InputError
from drafthead.export import speculators
from drafthead.export.base_weights import read_output
from drafthead.export.block_reader import LAYERS_KEY, OWN_KEYS
from drafthead.export.block_tensors import OUTPUT, their_tensors

log = logging.getLogger(__name__)


def _causality(head: DFlash) -> tuple[bool, dict[str, Any]]:
    """`sliding_window_non_causal`, and the layers' key that holds vLLM to the same."""
    causal = {spec.causal for spec in head.specs}
    if kind_of(head) != "dspine" and any(s.causal and s.window is None for s in head.specs):
        raise InputError("In the speculators format, only a layer with a window can be causal.")
    if len(causal) == 1:
        return True not in causal, {"is_causal": True in causal}
    if kind_of(head) != "dspark":
        log.warning("vLLM will make all this head's layers causal, not just those with a window.")
    return False, {}


def write_head(head: DFlash, folder: Path, dtype: torch.dtype | None, model: str) -> None:
    """The engine drafts the whole block, as the head was trained to."""
    kind, options = kind_of(head), head.options
    if isinstance(head, Reranking) and head.token_ids is not None:
        raise InputError(f"The speculators format has no draft vocabulary for {kind} heads.")
    non_causal, layer = _causality(head)
    verifier, embedding = speculators.verifier_of(head, model)
    tensors = their_tensors(head)
    if head.token_ids is not None and OUTPUT not in tensors:  # readers borrow only a whole matrix
        tensors[OUTPUT] = read_output(model, embedding)[head.token_ids.cpu()]
    layer |= {"model_type": "qwen3", "num_hidden_layers": len(head.specs)}
    layer |= speculators.layer_settings(options["rope_scaling"], [s.window for s in head.specs])
    keys = "block_size", "mask_token_id", "sample_from_anchor", *OWN_KEYS[kind]
    config = {
        "architectures": [f"{type(head).__name__}DraftModel"],
        LAYERS_KEY: speculators.sort_for_vllm(head, tensors),
        "sliding_window_non_causal": non_causal,
        **{key: options[key] for key in keys},
        **({"markov_head_type": "vanilla"} if kind == "dspark" else {}),
        **speculators.shared_config(head, model, verifier, head.usual_depth, **layer),
    }
    speculators.write_files(folder, config, tensors, dtype or embedding.dtype)
