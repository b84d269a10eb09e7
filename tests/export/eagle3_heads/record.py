"""Wrote the heads beside it: random ones, built, run and saved by their makers' own code.

    TORCHDYNAMO_DISABLE=1 python -m tests.export.eagle3_heads.record

It needs speculators, and the repositories of SpecForge and EAGLE on the path. docs/checked.md has
their versions. recorded.safetensors holds the inputs, and each head's logits [DEPTHS, T, drafted].
"""

import json
from pathlib import Path

import torch
from eagle.model import cnets
from safetensors.torch import save_file
from specforge.export.checkpoint_io import apply_legacy_rope_scaling
from specforge.modeling.draft import llama3_eagle
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import LlamaConfig, Qwen3Config

from tests.formats.released import base

FOLDER, T, DEPTHS = Path(__file__).parent, 10, 3
SIZES = {"vocab_size": 48, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 384}
SCALED = {"rope_theta": 500.0, "factor": 6.0, "original_max_position_embeddings": 64}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn", "beta_fast": 8.0, "beta_slow": 1.0}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}
SLIDING, FULL = "sliding_attention", "full_attention"

torch.manual_seed(0)
torch.set_grad_enabled(False)
FEATURES, TOKENS = torch.randn(1, T + DEPTHS - 1, 48), torch.randint(48, (1, T + DEPTHS - 1))


def randomize(model, own_embedding):
    for weight in model.parameters():
        weight.copy_(0.25 * torch.randn_like(weight) + (weight.ndim == 1))
    if not own_embedding:
        model.embed_tokens.weight.copy_(base().model.embed(torch.arange(48)))
    if len(model.lm_head.weight) < 48:
        ids = torch.randperm(48)[:20].sort().values
        model.d2t.copy_(ids - torch.arange(20))
        model.t2d.copy_(torch.isin(torch.arange(48), ids))
    return model.eval()


def from_speculators(folder, layer, own_embedding=False, **settings):
    layer._attn_implementation = "eager"
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=20,
        eagle_aux_hidden_state_layer_ids=[0, 1, 2],
        speculators_config=SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path="example/tiny", architectures=[]),
        ),
        **settings,
    )
    model, found = randomize(Eagle3DraftModel(config), own_embedding), []
    model.lm_head.register_forward_hook(lambda _, __, logits: found.append(logits[0, :T]))
    model(FEATURES, TOKENS, torch.zeros_like(TOKENS), ttt_steps=DEPTHS)
    model.save_pretrained(folder)
    (folder / "config.py").unlink()  # a copy of its source
    return torch.stack(found)


def from_specforge(folder, own_embedding=False, **settings):
    """The loop of its trainer. Its export for SGLang leaves the embedding out."""
    config = LlamaConfig(**SIZES, **settings)
    model = randomize(llama3_eagle.LlamaForCausalLMEagle3(config), own_embedding)
    state, cache, found = model.project_hidden_states(FEATURES[:, :T]), [[], []], []
    mask = torch.full((1, 1, T, T), -torch.inf).triu(1)
    for depth in range(DEPTHS):
        embeddings = model.embed_input_ids(TOKENS[:, depth : depth + T])
        state = model.backbone(embeddings, state, cache, mask, torch.arange(T)[None])
        found.append(model.compute_logits(state)[0])
    kept = {n: t for n, t in model.state_dict().items() if own_embedding or "embed" not in n}
    model.save_pretrained(folder, state_dict=kept)
    apply_legacy_rope_scaling(folder)
    return torch.stack(found)


def from_eagle(folder):
    """The loop of its decoder, from each position. Its configs are written by hand."""
    config = SIZES | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    config |= {"draft_vocab_size": 20, "rms_norm_eps": 1e-5, "pad_token_id": 0}
    theirs = cnets.EConfig(**config)
    theirs.rope_scaling = None  # as under transformers 4, which it was written for
    model, found = randomize(cnets.Model(theirs), False), torch.empty(DEPTHS, T, 20)
    for t in range(T):
        state, tokens, cache = FEATURES[:, : t + 1], TOKENS[:, : t + 1], None
        for depth in range(DEPTHS):
            state, cache = model(state, tokens, past_key_values=cache, use_cache=True)
            state, tokens = state[:, -1:], TOKENS[:, t + depth + 1 : t + depth + 2]
            found[depth, t] = model.lm_head(model.norm(state))
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    kept = {name: t for name, t in model.state_dict().items() if "embed" not in name}
    save_file(kept, folder / "model.safetensors")
    return found


def layer(cls, kinds, **settings):
    window = {"sliding_window": 4, "use_sliding_window": SLIDING in kinds, "layer_types": kinds}
    return cls(**SIZES | {"num_hidden_layers": len(kinds), "head_dim": 8} | window | settings)


HEADS = {
    "speculators_llama3": lambda folder: from_speculators(
        folder, layer(LlamaConfig, [FULL], rope_parameters=dict(LLAMA3)), norm_before_residual=True
    ),
    "speculators_linear_two_layers": lambda folder: from_speculators(
        folder, layer(LlamaConfig, [SLIDING, SLIDING], rope_parameters=dict(LINEAR))
    ),
    "speculators_qwen3": lambda folder: from_speculators(
        folder, layer(Qwen3Config, [SLIDING], head_dim=4), own_embedding=True
    ),
    "speculators_everything": lambda folder: from_speculators(
        folder,
        layer(Qwen3Config, [SLIDING, FULL, SLIDING], rope_parameters=dict(YARN)),
        own_embedding=True,
        embed_requires_grad=True,
        norm_before_residual=True,
        norm_before_fc=True,
        norm_output=True,
    ),
    "specforge_llama3": lambda folder: from_specforge(
        folder, draft_vocab_size=20, rope_parameters=dict(LLAMA3), fc_norm=True
    ),
    "specforge_yarn": lambda folder: from_specforge(
        folder,
        own_embedding=True,
        draft_vocab_size=48,
        head_dim=12,
        rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
    ),
    "eagle": from_eagle,
}
logits = {name: make(FOLDER / name) for name, make in HEADS.items()}
inputs = {"features": FEATURES[0, :T].clone(), "tokens": TOKENS[0]}
save_file(logits | inputs, FOLDER / "recorded.safetensors")
