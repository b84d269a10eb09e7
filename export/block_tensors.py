"""A block drafter's tensors, under the names that its authors, speculators and vLLM share."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from drafthead.drafters.dflash import DFlash
from drafthead.export.eagle3 import EMBEDDING, LAYER_PARTS, QK_NORMS, draft_offsets, unfused

OUTPUT, FC = "lm_head.weight", "fc.weight"
LAYER = LAYER_PARTS | QK_NORMS | {"attention_norm": ["input_layernorm"]}
# How each of our names begins, and how theirs does
PREFIXES = {
    "blocks.": "layers.",
    "embedding": EMBEDDING,
    "lm_head": OUTPUT,
    "token_ids": "d2t",
    "markov_in": "markov_head.markov_w1.weight",
    "markov_out": "markov_head.markov_w2.weight",
    "confidence.": "confidence_head.proj.",
    "selector.": "candidate_selector.hidden_projection.",
    "predecessors": "candidate_selector.predecessor_codebook",
    "successors": "candidate_selector.successor_codebook",
    "codes": "transfer_codebook",
    "receiver_gate.bias": "injection.gate_bias",
    **{
        f"{name}.": f"injection.{name}."
        for name in ("readouts", "writes", "message", "receiver_gate", "predecessor_gate")
    },
}
# Other spellings of their names
ALIASES = {
    "transfer_codes": "transfer_codebook",
    "transfer_embeddings": "transfer_codebook",
    "injection.bias": "injection.gate_bias",
    **{f"{PREFIXES[name]}.weight": PREFIXES[name] for name in ("predecessors", "successors")},
}


def _parts(name: str) -> list[str]:
    """Our tensor is these of theirs, concatenated along dimension 0."""
    if (found := re.fullmatch(r"blocks\.(\d+)\.(.+)\.weight", name)) and found[2] in LAYER:
        return [f"layers.{found[1]}.{part}.weight" for part in LAYER[found[2]]]
    prefix = next((prefix for prefix in PREFIXES if name.startswith(prefix)), "")
    return [PREFIXES.get(prefix, "") + name.removeprefix(prefix)]


def _weights(head: DFlash) -> dict[str, Tensor]:
    return {n: t for n, t in head.state_dict().items() if not n.startswith("scale_features.")}


def their_tensors(head: DFlash) -> dict[str, Tensor]:
    theirs: dict[str, Tensor] = {}
    for name, tensor in _weights(head).items():
        theirs |= unfused(tensor, _parts(name), head.base)
    theirs[FC] = theirs[FC].float() * head.scale_features.scale
    return theirs | draft_offsets(head)


def our_tensors(outline: DFlash, theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    ours = {name: torch.cat([theirs[part] for part in _parts(name)]) for name in _weights(outline)}
    if "token_ids" in ours:
        ours["token_ids"] += torch.arange(outline.vocab_size)
    width = outline.fc.in_features
    return ours | {
        "scale_features.scale": torch.ones(width),
        "scale_features.shift": torch.zeros(width),
    }
