"""Tiny random models and heads, and references from transformers."""

import dataclasses
import json
import os
import string
import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from safetensors.torch import load, save_file

from drafthead.decoding.decoder import TreeDecoder
from drafthead.drafters.base import call_begin
from drafthead.drafters.search import Roots
from drafthead.drafters.storage.loading import built_in_kinds
from drafthead.kernels import ops
from drafthead.models.chat.tokenizer import Chat

ROOT = Path(__file__).resolve().parents[1]
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
REAL_MODEL = os.environ.get("DRAFTHEAD_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
STOP = 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
SMALL_BLOCKS = {
    "block_size": 4,
    "num_layers": 1,
    "markov_rank": 8,
    "selector_rank": 8,
    "message_dim": 8,
}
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


def small_options(kind):
    """Those of a drafter's YAML that do not depend on the device, with a block drafter shrunk."""
    options = OmegaConf.to_container(OmegaConf.load(ROOT / f"configs/drafter/{kind}.yaml"))
    kept = [
        k for k, v in options.items() if k not in ("_target_", "defaults") and "${" not in str(v)
    ]
    return {
        key: SMALL_BLOCKS.get(key, options[key]) if "block_size" in kept else options[key]
        for key in kept
    } | ({"ngram_rows": 101, "ngram_width": 8} if "ngram_rows" in options else {})


def scrambled(head):
    """With no weight left at 0 or 1, which would hide faults."""
    for name, tensor in head.state_dict().items():
        if tensor.is_floating_point() and not name.endswith(".shift"):
            tensor += 0.2 * torch.randn_like(tensor)
    return head


def random_head(base, kind="redrafter", **changes):
    head = built_in_kinds()[kind](base.model.spec, **small_options(kind) | changes)
    if head.token_ids is not None:
        chosen = torch.randperm(base.model.spec.vocab_size)[: head.vocab_size]
        head.token_ids.copy_(chosen.sort().values)
    head.to(base.model.device).attach(base.model)
    return head


def roots_of(head, model, text, noise=None):
    """One, the last token of the text."""
    tokens = torch.tensor([text], device=DEVICE)
    positions = torch.arange(len(text) - 1, device=DEVICE)[None]
    _, features = model.forward(tokens[:, :-1], positions, layers=head.layers)
    ids = tokens[:, :-1], tokens[:, 1:]
    state, context = call_begin(head, model.embed, features, *ids, positions)
    return Roots(tokens[:, -1:], tuple(x[:, -1:] for x in state), context, noise)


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


def greedy_examples(base, prompts, tokens):
    results = TreeDecoder(base).generate(prompts, max_new_tokens=tokens, batch_size=64)
    return [(prompt, result.token_ids) for prompt, result in zip(prompts, results, strict=True)]


def without_stops(base):
    return with_stops(base, [])


def with_stops(base, stop_ids):
    return dataclasses.replace(base, chat=Chat(base.chat.tokenizer, stop_ids))


def briefly_trained_head(base, steps=120, depth=3):
    """A ReDrafter that is right often enough for deep paths to be accepted, and wrong often too."""
    model, head = base.model, random_head(base, exit_dim=None, num_layers=2, rnn=True)
    examples = greedy_examples(without_stops(base), random_prompts(*[4] * 64), 36)
    texts = torch.tensor([prompt + answer for prompt, answer in examples], device=model.device)
    positions = torch.arange(texts.shape[1], device=model.device).expand_as(texts)
    optimizer = torch.optim.Adam(head.parameters(), lr=1e-2)
    with ops.using("twins"):
        hidden = model.forward(texts, positions)[0][:, 3 : -depth - 1]
        windows = texts[:, 4:].unfold(1, depth + 1, 1)  # each root and the tokens after it
        for _ in range(steps):
            rows = torch.randint(len(texts), (16,)).to(model.device)
            embeddings, loss = model.embed(windows[rows]), 0
            state, context = head.begin(hidden[rows], embeddings[:, :, 0], None, None)
            for d in range(depth):
                state, vectors = head.step(state, embeddings[:, :, d], d, context)
                logits = vectors @ head.output(d).T
                loss = loss + F.cross_entropy(logits.mT, windows[rows, :, d + 1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return head.eval()


def save_apple_head(folder, exit_dim=64, layers=2, rnn=True, hidden=32, vocab=48):
    """Random tensors under Apple's names, which are also returned."""
    shapes = {f"lm_head.{layers}.weight": (vocab, exit_dim)}
    linears = {f"lm_head.{i}.linear": (exit_dim, exit_dim) for i in range(layers)}
    if exit_dim != 2 * hidden:
        linears["input_proj"] = (exit_dim, 2 * hidden)
    if rnn:
        linears["rnn_u"] = shapes["rnn_w.weight"] = (hidden, hidden)
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    tensors = {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}
    config = {"model_type": "recurrent_drafting_drafter", "vocab_size": vocab, "rnn": rnn}
    config |= {"hidden_size": hidden, "exit_dim": exit_dim, "num_draft_layers": layers}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return tensors


@contextmanager
def editing_config(folder):
    config = json.loads((folder / "config.json").read_bytes())
    yield config
    (folder / "config.json").write_text(json.dumps(config))


@contextmanager
def editing_tensors(folder):
    tensors = load((folder / "model.safetensors").read_bytes())
    yield tensors
    save_file(tensors, folder / "model.safetensors")


def cut_short(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])


def chat_of(*texts):
    """Messages that the user and the assistant take turns to say."""
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def composed(name, *overrides):
    """The resolved configs/NAME.yaml, as a command on a CPU sees it."""
    import_module("drafthead.commands.common.config")  # which registers the resolvers
    with initialize_config_module("drafthead.configs", version_base="1.3"):
        config = compose(name, ["device=cpu", *overrides])
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def run_python(*arguments, cwd=ROOT):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
