"""Tiny Qwen3.5 and Qwen3-Next models."""

import torch

from tests.models import families

HYBRID = {"num_hidden_layers": 3, "head_dim": 16, "linear_key_head_dim": 8}
HYBRID |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HYBRID |= {"linear_value_head_dim": 12, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS |= {"shared_expert_intermediate_size": 16}
ROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.25}
M_ROPE = ROPE | {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 96}
VARIANTS = {
    "qwen3_5_text": {"rope_parameters": M_ROPE},
    "qwen3_5_moe_text": EXPERTS | {"rope_parameters": M_ROPE, "intermediate_size": ...},
    "qwen3_next": EXPERTS | {"rope_parameters": ROPE | YARN | {"partial_rotary_factor": 0.5}},
}


def with_long_memory(module):
    """transformers starts with decays that forget within a token, which would hide faults."""
    for name, weight in module.named_parameters():
        if name.endswith("A_log"):
            weight.data = torch.linspace(-5, 0, len(weight)).to(weight)
    return module


def random_hybrid(family, **changes):
    return with_long_memory(families.random_module(family, **HYBRID | VARIANTS[family] | changes))
