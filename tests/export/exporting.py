"""Running the export command, tiny checkpoints of each family, and a head's logits."""

import json

import torch
from safetensors.torch import save_file

from drafthead.drafters.storage.saving import save_head
from tests.commands.running import assert_one_sentence, command, succeed

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.16,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def _arguments(folder, name, head, model, settings):
    if head is not None:
        save_head(head, folder / "head")
    sources = ["head=head"] * (head is not None) + [f"model.name={model}"] * (model is not None)
    return "export", name, "output_dir=out", *sources, *settings


def export(folder, name, *settings, head=None, model=None):
    """The folder of the export, and what the command wrote to stderr."""
    return folder / "out", succeed(folder, *_arguments(folder, name, head, model, settings)).err


def refusal(folder, name, *settings, head=None, model=None):
    """The command's one sentence. It must have left nothing behind."""
    arguments = _arguments(folder, name, head, model, settings)
    before = set(folder.rglob("*"))
    outcome = command(folder, *arguments)
    assert_one_sentence(outcome)
    assert set(folder.rglob("*")) == before
    return outcome.err


def config_of(folder):
    return json.loads((folder / "config.json").read_bytes())


def save_transformers_model(folder, family, dtype=torch.float32, **changes):
    """Returns the model, in float32."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | changes))
    for weight in model.parameters():
        if weight.ndim == 1:  # norms start at 1 and biases at 0, which would hide faults
            weight.data += 0.1 * torch.randn_like(weight)
        weight.data = weight.data.to(dtype)
    model.save_pretrained(folder, max_shard_size="40KB")
    return model.float().eval().requires_grad_(False)


def save_checkpoint(folder, config, shapes, **fixed):
    """Random tensors, which are also returned."""
    is_norm = {name: "ln_" in name or "norm" in name for name in shapes}
    tensors = {
        name: 0.16 * torch.randn(shape) + (is_norm[name] and name.endswith("weight"))
        for name, shape in shapes.items()
    } | fixed
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return tensors


@torch.no_grad()
def draft_logits(head, features, embeddings, depths=3):
    """[depths, T, V], with -inf for what is never drafted. `embeddings` has T + depths - 1 rows."""
    length, head = len(features), head.cpu()
    positions = torch.arange(length)[None]
    state, context = head.begin(features[None], embeddings[None, :length], positions, None)
    logits = torch.full((depths, length, head.base.vocab_size), -torch.inf)
    drafted = slice(None) if head.token_ids is None else head.token_ids
    for d in range(depths):
        state, vectors = head.step(state, embeddings[None, d : d + length], d, context)
        logits[d][:, drafted] = vectors[0] @ head.output(d).T
    return logits
