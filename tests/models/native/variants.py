"""Tiny checkpoints that cover the options of the native families."""

import torch

from drafthead.models.loading.pretrained import load_pretrained
from drafthead.models.native.model import NativeModel
from tests.helpers import DEVICE
from tests.models import families

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
IN_TRANSFORMERS = {
    "mistral": {"sliding_window": 8},
    "mistral, short window": {"sliding_window": 3},
    "mistral, no window": {"sliding_window": None, "head_dim": 16},
    "qwen2": {"tie_word_embeddings": True},
    "qwen2, one layer slides": {
        "use_sliding_window": True,
        "sliding_window": 8,
        "max_window_layers": 1,
    },
    "qwen2, unused window": {"use_sliding_window": False, "sliding_window": 8},
    "qwen3": {"head_dim": 16},
    "qwen3, yarn and biases": {
        "head_dim": 8,
        "attention_bias": True,
        "rope_parameters": {**YARN, "original_max_position_embeddings": 96},
    },
    "qwen3_moe": EXPERTS | {"head_dim": 16, "norm_topk_prob": True},
    "qwen3_moe, a dense layer and a window": EXPERTS
    | {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 8},
    "smollm3": {"no_rope_layer_interval": 2},
    "smollm3, the layer without rope slides": {
        "no_rope_layers": [0, 1],
        "use_sliding_window": True,
        "sliding_window": 8,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "smollm3, yarn": {
        "no_rope_layer_interval": 2,
        "rope_parameters": {**YARN, "original_max_position_embeddings": 96},
    },
}
JAIS = {
    "jais": {
        "scales": (3.0, 1 / 8, 0.6),
        "mup_embeddings_scale": 3.0,
        "mup_scale_qk_dot_by_d": True,
        "mup_output_alpha": 2.0,
        "mup_width_scale": 0.3,
        "tie_word_embeddings": False,
    },
    "jais, older keys": {
        "scales": (2.0, 1 / 8, 0.5),
        "embeddings_scale": 2.0,
        "scale_qk_dot_by_d": True,
        "width_scale": 0.5,
    },
    "jais, own slopes": {"scales": (1, 8**-0.5, 1), "slopes": torch.linspace(0.01, 0.8, 6)},
}
FAMILIES = ["mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3", "jais", "cogvlm"]
IMAGES = {
    name: torch.randn(rows, 32, generator=torch.Generator().manual_seed(rows))
    for name, rows in (("cat", 7), ("dog.png", 12))
}
CAT, DOG = [48] * 7, [49] * 12
WITH_IMAGES = [[1, *CAT, 5, 6], [1, 9, 9], [*DOG, 7, *CAT], [1, *CAT, 4, *CAT, 8]]


def make(folder, variant, dtype="float32", **options):
    """The loaded model, and its reference."""
    if variant in JAIS:
        reference = families.save_jais(folder, **JAIS[variant])
    elif variant.startswith("cogvlm"):
        of_items, options["images"] = families.save_cogvlm(folder, variant == "cogvlm2"), IMAGES

        def reference(tokens):
            items, features = [], list(IMAGES.values())
            while tokens:
                image = features[tokens[0] - 48] if tokens[0] >= 48 else None
                items.append(tokens[0] if image is None else image)
                tokens = tokens[1 if image is None else len(image) :]
            return of_items(items)

    else:
        module = families.random_module(variant.partition(",")[0], **IN_TRANSFORMERS[variant])
        module.save_pretrained(folder)
        reference = families.module_logits(module)
    base = load_pretrained(folder, dtype, DEVICE, **options)
    assert isinstance(base.model, NativeModel)
    return base, reference
