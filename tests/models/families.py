"""Tiny checkpoints of each family, references for those that transformers lacks, and checks."""

import json
import shutil

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from drafthead.data.corpus import Corpus
from drafthead.decoding.decoder import TreeDecoder
from drafthead.loading import load_head
from tests.helpers import DEVICE, greedy_examples, random_prompts, without_stops
from tests.training.runs import run

CLOSE = {"atol": 2e-4, "rtol": 1e-4}  # a fault moves logits by 1e-2
SIZES = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 384,
    "initializer_range": 0.16,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
BRIEFLY = ("train.max_steps=1", "data.conversations=8", "data.answer_tokens=8")
TREE = {"nodes": 12, "width": 3, "depth": 4}
# Attention chunks of 7 tokens, and a temperature that rises every 3
LLAMA4 = {"attention_chunk_size": 7, "floor_scale": 3, "attn_scale": 0.5, "no_rope_layers": [1, 0]}
LLAMA4 |= {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 4}


def random_module(family, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {key: value for key, value in (SIZES | changes).items() if value is not ...}
    config = AutoConfig.for_model(family, **settings)
    module = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for weight in module.parameters():
        if weight.ndim == 1:  # norms start at 1 and biases at 0, which would hide faults
            weight.data += 0.1 * torch.randn_like(weight)
    return module.eval().to(DEVICE)


def with_lora(module, **options):
    """A `PeftModel` whose new weights are random, as if trained."""
    from peft import LoraConfig, get_peft_model

    options = {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "down_proj"]} | options
    model = get_peft_model(module, LoraConfig(task_type="CAUSAL_LM", **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def with_tokenizer(folder, tiny_folder):
    return shutil.copytree(tiny_folder, folder, ignore=lambda _, names: _not_tokenizer(names))


def _not_tokenizer(names):
    return [name for name in names if "token" not in name and "template" not in name]


def _save(folder, config, shapes, **fixed):
    tensors = {name: 0.16 * torch.randn(shape) for name, shape in shapes.items()} | fixed
    for name, tensor in tensors.items():
        tensor += name.endswith("weight") and tensor.ndim == 1
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 2}))
    save_file(tensors, folder / "model.safetensors")
    return {name: tensor.double() for name, tensor in tensors.items()}


def _attend(q, k, v, scale, bias=0):
    """Causal attention over [T, heads, D]."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale + bias
    later = torch.ones(len(q), len(q), dtype=torch.bool).triu(1)
    weights = scores.masked_fill(later, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v).flatten(1)


def save_jais(folder, scales, slopes=None, **changes):
    """Returns its logits as a function of tokens. `scales`: of embeddings, scores and logits."""
    config = {"model_type": "jais", "vocab_size": 48, "n_embd": 48, "n_inner": 40, "n_layer": 2}
    config |= {"n_head": 6, "n_positions": 2048, "layer_norm_epsilon": 1e-3}
    config |= {"activation_function": "swiglu", "position_embedding_type": "alibi"}
    config |= {"auto_map": {"AutoConfig": "configuration_jais.JAISConfig"}} | changes
    parts = {"attn.c_attn": (48, 144), "attn.c_proj": (48, 48), "ln_1": (48,), "ln_2": (48,)}
    parts |= {"mlp.c_fc": (48, 40), "mlp.c_fc2": (48, 40), "mlp.c_proj": (40, 48)}
    parts = {f"h.{i}.{name}": shape for i in range(2) for name, shape in parts.items()}
    shapes = {"transformer.wte.weight": (48, 48), "transformer.h.0.attn.bias": (4, 4)}
    for name, shape in (parts | {"ln_f": (48,)}).items():
        shapes |= {f"transformer.{name}.weight": shape, f"transformer.{name}.bias": shape[-1]}
    if config.get("tie_word_embeddings") is False:
        shapes["lm_head.weight"] = (48, 48)
    stored = {} if slopes is None else {"transformer.relative_pe.slopes": slopes[:, None]}
    t = _save(folder, config, shapes, **stored)
    slopes = 2.0 ** -torch.tensor([2, 4, 6, 8, 1, 3]) if slopes is None else slopes

    def apply(name, x):
        weight, bias = t[f"transformer.{name}.weight"], t[f"transformer.{name}.bias"]
        return x @ weight + bias if weight.ndim == 2 else F.layer_norm(x, (48,), weight, bias, 1e-3)

    def logits(tokens):
        x, order = t["transformer.wte.weight"][tokens] * scales[0], torch.arange(len(tokens))
        alibi = -slopes[:, None, None] * (order[:, None] - order).abs()
        for at in ("h.0", "h.1"):
            qkv = apply(f"{at}.attn.c_attn", apply(f"{at}.ln_1", x)).view(-1, 3, 6, 8)
            x = x + apply(f"{at}.attn.c_proj", _attend(*qkv.unbind(1), scales[1], alibi))
            y = apply(f"{at}.ln_2", x)
            y = apply(f"{at}.mlp.c_fc", y) * F.silu(apply(f"{at}.mlp.c_fc2", y))
            x = x + apply(f"{at}.mlp.c_proj", y)
        output = t.get("lm_head.weight", t["transformer.wte.weight"])
        return (apply("ln_f", x) @ output.T * scales[2]).float()

    return logits


def save_cogvlm(folder, second=False):
    """Returns its logits as a function of a list of token ids and images' features."""
    kv_heads, theta = (2, 5e5) if second else (4, 1e4)
    config = {key: value for key, value in SIZES.items() if key != "num_key_value_heads"}
    config |= {"architectures": ["CogVLMForCausalLM"], "rms_norm_eps": 1e-5}
    config |= {"num_multi_query_heads": 2} if second else {}
    shapes = {"model.embed_tokens.weight": (48, 32), "lm_head.weight": (48, 32)}
    shapes |= {"model.norm.weight": (32,), "model.vision.boi": (1, 1, 32)}
    for at in ("model.layers.0", "model.layers.1"):
        layer = {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
        for e in ("language", "vision"):
            layer[f"self_attn.{e}_expert_query_key_value"] = (32 + 16 * kv_heads, 32)
            layer[f"self_attn.{e}_expert_dense"] = (32, 32)
            layer[f"mlp.{e}_mlp.gate_proj"] = layer[f"mlp.{e}_mlp.up_proj"] = (48, 32)
            layer[f"mlp.{e}_mlp.down_proj"] = (32, 48)
        shapes |= {f"{at}.{name}.weight": shape for name, shape in layer.items()}
        if second:
            shapes[f"{at}.self_attn.vision_expert_query_key_value.bias"] = (64,)
    t = _save(folder, config, shapes)

    def logits(items):
        rows, vision, positions, at = [], [], [], 0
        for item in items:
            if isinstance(item, int):
                rows.append(t["model.embed_tokens.weight"][item, None])
                vision, positions, at = [*vision, False], [*positions, at], at + 1
            else:
                rows.append(item.double())
                vision += [True] * (len(item) - 1) + [False]
                positions, at = [*positions, at, *[at + 1] * (len(item) - 2), at + 2], at + 3
        x, vision = torch.cat(rows), torch.tensor(vision)[:, None]
        angles = torch.tensor(positions)[:, None, None] * theta ** (-torch.arange(4).double() / 4)

        def linear(name, x):
            names = (name.format(expert) for expert in ("vision", "language"))
            both = (F.linear(x, t[f"{n}.weight"], t.get(f"{n}.bias")) for n in names)
            return torch.where(vision, *both)

        def norm(name, x):
            return F.rms_norm(x, (32,), t[f"{name}.weight"], 1e-5)

        def rotated(x):
            z = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
            return torch.cat([z.real, z.imag], -1)

        for at in ("model.layers.0", "model.layers.1"):
            y = norm(f"{at}.input_layernorm", x)
            qkv = linear(at + ".self_attn.{}_expert_query_key_value", y).unflatten(1, (-1, 8))
            q, k, v = qkv.split([4, kv_heads, kv_heads], 1)
            attended = _attend(rotated(q), rotated(k), v, 8**-0.5)
            x = x + linear(at + ".self_attn.{}_expert_dense", attended)
            y, mlp = norm(f"{at}.post_attention_layernorm", x), at + ".mlp.{}_mlp."
            y = F.silu(linear(mlp + "gate_proj", y)) * linear(mlp + "up_proj", y)
            x = x + linear(mlp + "down_proj", y)
        return (norm("model.norm", x) @ t["lm_head.weight"].T).float()

    return logits


def module_logits(module):
    @torch.no_grad()
    def logits(tokens):
        return module(torch.tensor([tokens], device=DEVICE), use_cache=False).logits[0].cpu()

    return logits


@torch.no_grad()
def packed_logits(model, *texts):
    """The logits of sequences packed into one row, as in training."""
    tokens = torch.tensor([[token for text in texts for token in text]], device=DEVICE)
    positions = torch.cat([torch.arange(len(text)) for text in texts]).to(DEVICE)
    return model.output(model.forward(tokens, positions[None])[0])[0].float().cpu()


def check_logits(model, reference, texts=None):
    texts = texts or random_prompts(40, 1, 13)
    expected = torch.cat([reference(text) for text in texts])
    torch.testing.assert_close(packed_logits(model, *texts), expected, **CLOSE)


def check_decoding(base, reference, folder, prompts=None, kind="redrafter", **training):
    """A head learns, its trees are partly accepted, and the text is the reference's greedy one."""
    base, prompts = without_stops(base), prompts or random_prompts(1, 7, 19)
    corpus = Corpus.of(greedy_examples(base, prompts * 2, 40))
    settings = {"max_steps": 12, "batch_tokens": 192, "checkpoint_seconds": None, "lr": 0.003}
    run(base, folder / "run", kind, corpus=corpus, capture=True, **settings | training)
    head, asked = load_head(folder / "run"), {"max_new_tokens": 40, "batch_size": 2, "seed": 0}
    plain, decoder = TreeDecoder(base), TreeDecoder(base, head, TREE)
    results = decoder.generate(prompts, **asked)
    assert ids(results) == ids(plain.generate(prompts, **asked))
    assert sum(r.steps for r in results) < 0.9 * 39 * len(prompts)
    for prompt, answer in zip(prompts, ids(results), strict=True):
        assert reference(prompt + answer[:-1])[-40:].argmax(-1).tolist() == answer
    asked |= {"max_new_tokens": 12, "temperature": 0.7}
    assert ids(decoder.generate(prompts, **asked)) == ids(plain.generate(prompts, **asked))
    return head


def check_second_turn(base, head, reference):
    """It starts from the first turn's cache."""
    decoder, (prompt, more) = TreeDecoder(without_stops(base), head, TREE), random_prompts(18, 5)
    prompt += decoder.generate([prompt], max_new_tokens=9)[0].token_ids + more
    answer = decoder.generate([prompt], max_new_tokens=9)[0].token_ids
    assert reference(prompt + answer[:-1])[-9:].argmax(-1).tolist() == answer


@torch.no_grad()
def check_tree_pass(model, reference, prompt=None):
    """Every node's logits, in a tree that is deeper than a short window."""
    prompt, tokens = prompt or random_prompts(11)[0], random_prompts(12)[0]
    paths = [[0]]
    for node, parent in enumerate([0, 0, 1, 2, 4, 4, 6, 7, 3, 8, 10], 1):
        paths.append([*paths[parent], node])
    mask = torch.tensor([[[j in path for j in range(12)] for path in paths]], device=DEVICE)
    cache, order = model.new_cache(1, len(prompt) + 12), torch.arange(len(prompt), device=DEVICE)
    model.forward(torch.tensor([prompt], device=DEVICE), order[None], cache)
    cache.lengths.fill_(len(prompt))
    nodes, positions = torch.tensor([tokens], device=DEVICE), len(prompt) - 1 + mask.sum(2)
    found = model.output(model.forward(nodes, positions, cache, mask, max_depth=8)[0])[0]
    expected = [reference(prompt + [tokens[node] for node in path])[-1] for path in paths]
    torch.testing.assert_close(found.cpu(), torch.stack(expected), **CLOSE)


@torch.no_grad()
def check_chunked_prefill(model, reference):
    """Two sequences at different offsets, each from a copied prefix, in chunks of several sizes."""
    texts, offsets = random_prompts(30, 21), (9, 0)
    first, cache = model.new_cache(2, 12), model.new_cache(2, 32)
    tokens = torch.tensor([texts[1][:12], texts[0][:12]], device=DEVICE)
    model.forward(tokens, torch.arange(12, device=DEVICE).expand(2, -1), first)
    cache.load(torch.tensor([0], device=DEVICE), first.prefix(1, 9))
    rest = torch.tensor([text[at:] for text, at in zip(texts, offsets, strict=True)], device=DEVICE)
    found = []
    for chunk in rest.split([5, 1, 15], dim=1):
        positions = cache.lengths[:, None] + torch.arange(chunk.shape[1], device=DEVICE)
        found.append(model.output(model.forward(chunk, positions, cache)[0]))
        cache.lengths.add_(chunk.shape[1])
    expected = torch.stack([reference(text)[at:] for text, at in zip(texts, offsets, strict=True)])
    torch.testing.assert_close(torch.cat(found, 1).cpu(), expected, **CLOSE)


def ids(results):
    return [result.token_ids for result in results]
