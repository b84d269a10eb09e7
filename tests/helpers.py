"""Tiny random models and heads, and references from transformers."""

import os
import string
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from drafthead.drafters.storage import built_in_kinds

ROOT = Path(__file__).resolve().parents[1]
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
REAL_MODEL = os.environ.get("DRAFTHEAD_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
STOP = 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not beside the checkout")
    return path


def save_tiny_model(folder, seed=0, template=TEMPLATE, shard="1GB", generation=None, **changes):
    """A random Llama with a tokenizer of single characters that adds a BOS."""
    from tokenizers import Tokenizer, decoders, models, processors
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    symbols = ["<unk>", "<s>", "</s>", *string.ascii_lowercase, *string.digits, *" .,:?\n"]
    backend = Tokenizer(models.BPE({s: i for i, s in enumerate(symbols)}, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    settings = {
        "vocab_size": 48,  # more rows than the tokenizer has entries
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 384,
        "initializer_range": 0.16,
        "bos_token_id": 1,
        "eos_token_id": STOP,
    }
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = LlamaForCausalLM(LlamaConfig(**settings | changes))
        for weight in model.parameters():
            if weight.ndim == 1:  # norms start at 1 and biases at 0, which would hide faults
                weight.data += 0.1 * torch.randn_like(weight)
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder, max_shard_size=shard)
    return Path(folder)


def random_head(base, kind="redrafter", **changes):
    """A drafter with the options of its YAML, but for those that depend on the device."""
    options = OmegaConf.to_container(OmegaConf.load(ROOT / f"configs/drafter/{kind}.yaml"))
    options = {k: v for k, v in options.items() if k != "_target_" and "${" not in str(v)}
    head = built_in_kinds()[kind](base.model.spec, **options | changes)
    if head.token_ids is not None:
        chosen = torch.randperm(base.model.spec.vocab_size)[: head.vocab_size]
        head.token_ids.copy_(chosen.sort().values)
    return head.to(base.model.device)


def random_prompts(*lengths, vocab=48):
    return [torch.randint(3, vocab, (length,)).tolist() for length in lengths]


def reference_model(base):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(base.folder, dtype=torch.float32).to(DEVICE)


def reference_greedy(model, prompt, tokens, **settings):
    ids = torch.tensor([prompt], device=DEVICE)
    out = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False, **settings
    )
    return out[0, len(prompt) :].tolist()
