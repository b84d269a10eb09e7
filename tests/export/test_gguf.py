"""llama.cpp itself runs the files, where it is on the PATH or `make llama.cpp` installed it."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers

from drafthead import Decoder
from drafthead.models.loading.pretrained import load_pretrained
from tests.export.exporting import export, refusal, save_checkpoint, save_transformers_model
from tests.helpers import ROOT, editing_config, editing_tensors

gguf = pytest.importorskip("gguf")

TEXT = 'In 1969,  12 men didn\'t say\n\n   "مرحبا بالعالم"; they SAID 1234567 things to the men'
VOCABULARY = 400  # more rows than the tokenizers have entries
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|"
)
PATTERNS = {
    "llama-bpe": WORDS + r"\s+(?!\S)|\s+",
    "qwen2": WORDS.replace("{1,3}", "") + r"\s+(?!\S)|\s+",
    "jais-2": WORDS + r"\s{512}(?!\S)|\s{256}(?!\S)|\s{128}(?!\S)|\s{64}(?!\S)|\s{32}(?!\S)|"
    r"\s{16}(?!\S)|\s{8}(?!\S)|\s{4}(?!\S)|\s{1,2}(?!\S)|\s{1}",
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def llama_cpp(program, *arguments):
    path = f"{ROOT / '.venv/llama.cpp/bin'}{os.pathsep}{os.environ['PATH']}"
    if not (found := shutil.which(program, path=path)):
        pytest.skip("needs llama.cpp: make llama.cpp")
    done = subprocess.run([found, *map(str, arguments)], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


EXACT = "-t", 1, "-c", 256, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup"


def run(out):
    """llama.cpp's tokens for TEXT, and its logits after the last."""
    saving = "--save-logits", "--logits-output-dir", out.parent
    llama_cpp("llama-debug", "-m", out / "model.gguf", "-p", TEXT, *saving, *EXACT)
    tokens = np.fromfile(out.parent / "llamacpp-model-tokens.bin", np.int32).tolist()
    return tokens, torch.from_numpy(np.fromfile(out.parent / "llamacpp-model.bin", np.float32))


def save_tokenizer(folder, kind):
    """Returns its tokens for TEXT. It learns to merge across words, so that the cuts matter."""
    from transformers import PreTrainedTokenizerFast

    special, as_bytes = ["<unk>", "<s>", "</s>"], pre_tokenizers.ByteLevel(False, use_regex=False)
    backend = Tokenizer(models.BPE())
    if kind == "sentencepiece":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        lessons = TEXT.replace("مرحبا", "").split()  # the rest falls back to bytes
        backend.train_from_iterator(lessons, trainers.BpeTrainer(vocab_size=80))
        learned = json.loads(backend.to_str())["model"]
        pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
        vocab, merges = {p: i for i, p in enumerate(pieces)}, list(map(tuple, learned["merges"]))
        backend.model = models.BPE(vocab, merges, byte_fallback=True)
    else:
        backend.pre_tokenizer = as_bytes
        trainer = trainers.BpeTrainer(
            vocab_size=330, special_tokens=special, initial_alphabet=as_bytes.alphabet()
        )
        backend.train_from_iterator([TEXT, *["  ", "1234567", "19"] * 3], trainer)
        backend.model.ignore_merges = kind == "llama-bpe"
        steps = [pre_tokenizers.Digits(True)] * (kind == "smollm") + [
            pre_tokenizers.ByteLevel(False)
        ]
        if pattern := PATTERNS.get(kind.replace("dbrx", "llama-bpe")):
            steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if kind in ("sentencepiece", "llama-bpe"):
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    names = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=True))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="{{ 1 }}", **names)
    tokenizer.save_pretrained(folder)
    return tokenizer(TEXT).input_ids


def save_model(folder, family, tokenizer, **changes):
    """Returns the tokens of TEXT, and transformers' logits after them."""
    model = save_transformers_model(folder, family, vocab_size=VOCABULARY, **changes)
    tokens = save_tokenizer(folder, tokenizer)
    return tokens, model(torch.tensor([tokens])).logits[0, -1]


def save_jais(folder, heads=4, steepest=8, **changes):
    """The same for Jais, by its equations."""
    hidden, inner = 8 * heads, 48
    config = {"model_type": "jais", "vocab_size": VOCABULARY, "n_embd": hidden, "n_inner": inner}
    config |= {"n_layer": 2, "n_head": heads, "n_positions": 256, "layer_norm_epsilon": 1e-3}
    config |= {"activation_function": "swiglu", "position_embedding_type": "alibi"}
    config |= {"auto_map": {"AutoConfig": "configuration_jais.JAISConfig"}} | changes
    parts = {"attn.c_attn": (hidden, 3 * hidden), "attn.c_proj": (hidden, hidden)}
    parts |= {"mlp.c_fc": (hidden, inner), "mlp.c_fc2": (hidden, inner)}
    parts |= {"mlp.c_proj": (inner, hidden), "ln_1": (hidden,), "ln_2": (hidden,)}
    parts = {f"h.{i}.{name}": shape for i in range(2) for name, shape in parts.items()}
    shapes = {"transformer.wte.weight": (VOCABULARY, hidden), "transformer.h.0.attn.bias": (4, 4)}
    for name, shape in (parts | {"ln_f": (hidden,)}).items():
        shapes |= {f"transformer.{name}.weight": shape, f"transformer.{name}.bias": shape[-1]}
    if config.get("tie_word_embeddings") is False:
        shapes["lm_head.weight"] = (VOCABULARY, hidden)
    # Those of four heads, then every other one of eight.
    slopes = 2 ** (-steepest * torch.tensor([2, 4, 6, 8, 1, 3, 5, 7])[:heads, None] / 8)
    t = save_checkpoint(folder, config, shapes, **{"transformer.relative_pe.slopes": slopes})
    tokens = save_tokenizer(folder, "gpt-2")

    def apply(name, x):
        weight, bias = t[f"transformer.{name}.weight"], t[f"transformer.{name}.bias"]
        return (
            x @ weight + bias
            if weight.ndim == 2
            else F.layer_norm(x, (hidden,), weight, bias, 1e-3)
        )

    mup = {key.removeprefix("mup_"): value for key, value in config.items()}
    x = t["transformer.wte.weight"][tokens] * mup["embeddings_scale"]
    ahead = torch.arange(len(x)) - torch.arange(len(x))[:, None]
    alibi = (slopes[..., None] * ahead).masked_fill(ahead > 0, -torch.inf)
    scale = 1 / 8 if mup.get("scale_qk_dot_by_d") else 8**-0.5
    for at in ("h.0", "h.1"):
        qkv = apply(f"{at}.attn.c_attn", apply(f"{at}.ln_1", x)).view(-1, 3, heads, 8)
        seen = F.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3), alibi, scale=scale)
        x = x + apply(f"{at}.attn.c_proj", seen.transpose(0, 1).flatten(1))
        y = apply(f"{at}.ln_2", x)
        y = apply(f"{at}.mlp.c_fc", y) * F.silu(apply(f"{at}.mlp.c_fc2", y))
        x = x + apply(f"{at}.mlp.c_proj", y)
    logits = apply("ln_f", x)[-1] @ t.get("lm_head.weight", t["transformer.wte.weight"]).T
    return tokens, logits * mup.get("output_alpha", 1) * mup["width_scale"]


def check(out, tokens, logits, atol=1e-4):
    found_tokens, found_logits = run(out)
    assert found_tokens == tokens
    torch.testing.assert_close(found_logits, logits, rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("family", "tokenizer", "changes"),
    [
        ("llama", "sentencepiece", {}),
        ("llama", "smollm", {"tie_word_embeddings": True, "head_dim": 16, "rope_theta": 500.0}),
        ("llama", "llama-bpe", {"rope_parameters": LLAMA3_ROPE}),
        ("llama", "qwen2", {"rope_parameters": YARN, "attention_bias": True, "mlp_bias": True}),
        ("llama", "dbrx", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        ("jais2", "jais-2", {"num_key_value_heads": 4}),
        ("jais2", "gpt-2", {"tie_word_embeddings": True, "layer_norm_eps": 1e-2}),
    ],
)
def test_llama_cpp_gives_transformers_tokens_and_logits(tmp_path, family, tokenizer, changes):
    expected = save_model(tmp_path / "model", family, tokenizer, **changes)
    check(export(tmp_path, "gguf", model="model")[0], *expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"embeddings_scale": 3.0, "width_scale": 0.5, "scale_qk_dot_by_d": True},
        {"embeddings_scale": 3.0, "width_scale": 0.5, "heads": 6, "tie_word_embeddings": False},
        {"mup_embeddings_scale": 2.0, "mup_output_alpha": 3.0, "mup_width_scale": 0.25}
        | {"mup_scale_qk_dot_by_d": True, "steepest": 4},
    ],
)
def test_llama_cpp_gives_jais_logits(tmp_path, changes):
    expected = save_jais(tmp_path / "model", **changes)
    check(export(tmp_path, "gguf", model="model")[0], *expected)


def test_a_jais_config_is_read_as_the_native_model_reads_it(tmp_path):
    save_jais(model := tmp_path / "model", embeddings_scale=3.0, width_scale=0.5)
    with editing_config(model) as config:  # both spellings at once
        config |= {"mup_embeddings_scale": 7.0, "mup_output_alpha": 2.0}
    reader = gguf.GGUFReader(export(tmp_path, "gguf", model="model")[0] / "model.gguf")
    theirs = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
    ours = load_pretrained(model, "float32", "cpu").model
    torch.testing.assert_close(theirs["token_embd.weight"], ours.embedding)
    torch.testing.assert_close(theirs["output.weight"], ours.output.weight)
    with editing_config(model) as config:
        del config["position_embedding_type"]
    assert "'learned'" in refusal(tmp_path, "gguf", "overwrite=true", model="model")


# llama.cpp rounds the activations to the weights' dtype too.
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float16, 0.01), (torch.bfloat16, 0.08)])
def test_a_model_keeps_its_dtype_template_and_stop_tokens(tmp_path, dtype, atol):
    expected = save_model(tmp_path / "model", "llama", "smollm", dtype=dtype, eos_token_id=[2, 0])
    out, _ = export(tmp_path, "gguf", model="model")
    reader = gguf.GGUFReader(out / "model.gguf")
    kinds = {(len(tensor.shape), tensor.tensor_type.name) for tensor in reader.tensors}
    assert kinds == {(1, "F32"), (2, "F16" if dtype == torch.float16 else "BF16")}
    keys = "chat_template", "ggml.pre", "ggml.eos_token_id", "ggml.eot_token_id"
    found = [reader.fields[f"tokenizer.{key}"].contents() for key in keys]
    assert found == ["{{ 1 }}", "smollm", 2, 0]
    check(out, *expected, atol)


def test_the_real_model_answers_as_it_does_here(real, tmp_path):
    llama_cpp("llama-completion", "--version")
    out, _ = export(tmp_path, "gguf", "dtype=float32", model=real.folder)
    question = "Why is the sky blue?"
    prompt = real.chat.render([{"role": "user", "content": question}])
    (tmp_path / "prompt.txt").write_text(prompt)
    greedy = "--temp", 0, "-n", 16, "-no-cnv", "--no-display-prompt", "-bf", tmp_path / "prompt.txt"
    theirs = llama_cpp("llama-completion", "-m", out / "model.gguf", *greedy, *EXACT)
    shutil.rmtree(out)  # half a gigabyte
    assert theirs.strip() == Decoder(real).generate(question, max_new_tokens=16).text.strip()


def test_what_llama_cpp_would_run_wrongly_is_refused(tiny_folder, tmp_path):
    assert "tokenizer" in refusal(tmp_path, "gguf", model=tiny_folder)
    scales = {"embeddings_scale": 1, "width_scale": 1}
    save_jais(tmp_path / "scaled", alibi_scaling={"type": "linear", "factor": 2}, **scales)
    assert "alibi_scaling" in refusal(tmp_path, "gguf", model="scaled")
    save_jais(tmp_path / "learned", **scales)
    with editing_tensors(tmp_path / "learned") as tensors:
        tensors["transformer.relative_pe.slopes"][1] *= 1.5
    assert "ALiBi slopes" in refusal(tmp_path, "gguf", model="learned")
