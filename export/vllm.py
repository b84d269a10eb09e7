"""A head as vLLM loads it: by itself in speculators' format, or else through our plugin."""

import json
import shlex
from pathlib import Path
from typing import Any

import torch

from drafthead.drafters.base import Drafter
from drafthead.drafters.dflash import DFlash
from drafthead.drafters.storage.saving import config_of, kind_of
from drafthead.errors import require_count
from drafthead.export import block_writer, speculators
from drafthead.export.base_weights import read_output
from drafthead.export.eagle3 import LAYERS_KEY
from drafthead.export.writing import check_holds
from drafthead.vllm_plugin import ARCHITECTURE
from drafthead.vllm_plugin import METHOD as PLUGIN

METHODS = {
    "redrafter": PLUGIN,
    "redrafter_attn": PLUGIN,
    "eagle3": "eagle3",
    "dflash": "dflash",
    "dflash2": "dflash",
    "dspine": "dflash",
    "dspark": "dspark",
}
USUAL_LENGTH = 5


def chain_length(head: Drafter, asked: int | None = None) -> int:
    """A block drafter's whole block; or else as asked, or the best that training found."""
    if asked is not None:
        require_count("depth", asked)
    if isinstance(head, DFlash):
        return head.usual_depth
    best = (head._history or {}).get("best_chain_length")
    return asked or (best if type(best) is int and best > 0 else USUAL_LENGTH)


def speculative_config(head: Drafter, folder: Path, length: int) -> dict[str, Any]:
    method, model = METHODS[kind_of(head)], str(folder.resolve())
    return {"method": method, "model": model, "num_speculative_tokens": length}


def serve_command(head: Drafter, folder: Path, model: str, length: int) -> str:
    """It names the base model, since vLLM would take a folder's name from no head's config."""
    config = json.dumps(speculative_config(head, folder, length), ensure_ascii=False)
    return shlex.join(["vllm", "serve", model, "--speculative-config", config])


def write_head(
    head: Drafter, folder: Path, dtype: torch.dtype | None, model: str, length: int
) -> None:
    """vLLM will load the base model as `model`, whose dtype is the default."""
    check_holds("vllm", head)
    if isinstance(head, DFlash):
        block_writer.write_head(head, folder, dtype, model)
    elif METHODS[kind_of(head)] == PLUGIN:
        _write_for_plugin(head, folder, dtype, model)
    else:
        speculators.write_head(head, folder, dtype, model, length)


def _write_for_plugin(head: Drafter, folder: Path, dtype: torch.dtype | None, model: str) -> None:
    """Our own format, with the keys by which vLLM's parser takes it for a small Llama."""
    verifier, embedding = speculators.verifier_of(head, model)
    config = config_of(head)
    tensors = {name: tensor.cpu() for name, tensor in head.state_dict().items()}
    if head.options.get("train_output") is False:  # vLLM's own rows may be sharded or quantized
        rows = read_output(model, embedding)[: head.base.vocab_size]
        tensors["lm_head"] = rows if head.token_ids is None else rows[tensors["token_ids"]]
        config["options"] = head.options | {"train_output": True}
    config |= {
        "architectures": [ARCHITECTURE],
        "model_type": "llama",
        "hidden_size": head.base.hidden_size,
        "vocab_size": head.base.vocab_size,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": verifier.get("max_position_embeddings", 131072),
        LAYERS_KEY: sorted(set(head.layers)),
    }
    speculators.write_files(folder, config, tensors, dtype or embedding.dtype)
