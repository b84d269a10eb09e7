"""The rank files are run, and compared with the unsharded model."""

from fnmatch import fnmatchcase

import pytest
import torch
import torch.nn.functional as F

from drafthead.drafters.redrafter import ReDrafter
from drafthead.models.base import ModelSpec
from tests.export.exporting import (
    SIZES,
    config_of,
    draft_logits,
    export,
    refusal,
    save_checkpoint,
    save_transformers_model,
)
from tests.export.ranks import Ranks, rotated_attention
from tests.helpers import random_head, save_tiny_model

CLOSE = {"rtol": 1e-4, "atol": 1e-4}  # float32, summed in another order
TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True, "mlp_bias": True}
WIDE = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05}
TOKENS = torch.tensor([49, 0, 24, 25, 13, 38, 39, 7])  # on both sides of the ranks' borders


def flags(**settings):
    return [f"trtllm.{key}={'null' if v is None else v}" for key, v in settings.items()]


def redrafter(hidden=32, **options):
    options = {"exit_dim": None, "num_layers": 2, "rnn": True} | options
    head = ReDrafter(ModelSpec(None, None, hidden, 50), **options)
    if head.token_ids is not None:
        head.token_ids.copy_(torch.randperm(50)[: head.vocab_size])
    return head


@pytest.mark.parametrize(
    ("family", "changes", "tp", "pp", "embedding_dim"),
    [
        ("llama", {}, 1, 1, None),
        ("llama", TIED | {"dtype": torch.bfloat16}, 4, 2, 0),  # padded, and ranks share KV heads
        ("llama", BIASED | {"head_dim": 16, "rope_theta": 500.0}, 2, 2, 1),
        ("qwen2", TIED | {"num_hidden_layers": 4}, 4, 2, None),
    ],
)
def test_the_ranks_give_transformers_logits(tmp_path, family, changes, tp, pp, embedding_dim):
    model = save_transformers_model(tmp_path / "model", family, **changes)
    settings = flags(tp=tp, pp=pp, embedding_dim=embedding_dim)
    ranks = Ranks(export(tmp_path, "trtllm", *settings, model="model")[0])
    _, logits = ranks.forward(ranks.embed(TOKENS))
    torch.testing.assert_close(logits, model(TOKENS[None]).logits[0], **CLOSE)
    assert not ranks.unread
    assert ranks.config["dtype"] == ("bfloat16" if "dtype" in changes else "float32")


@pytest.mark.parametrize(
    ("family", "tp", "options"),
    [
        ("llama", 1, {}),
        ("llama", 2, {"exit_dim": 40, "rnn": False}),
        ("qwen2", 2, {"draft_vocab_size": 20}),
        ("qwen2", 4, {"exit_dim": 42}),  # neither the width nor the vocabulary divides
    ],
)
def test_the_column_parallel_head_drafts_as_ours_does(tmp_path, family, tp, options):
    model, head = save_transformers_model(tmp_path / "model", family), redrafter(**options)
    settings = *flags(tp=tp, embedding_dim=0, beams=3, greedy=False), "depth=4"
    out, said = export(tmp_path, "trtllm", *settings, head=head, model="model")
    ranks = Ranks(out)
    hidden, _ = ranks.forward(ranks.embed(TOKENS[:5]))
    theirs = ranks.draft(hidden, ranks.embed(TOKENS[1:]))
    hidden = model.model(TOKENS[None, :5]).last_hidden_state[0]
    ours = draft_logits(head, hidden, model.model.embed_tokens(TOKENS[1:]))
    torch.testing.assert_close(theirs.softmax(-1), ours.softmax(-1), rtol=1e-4, atol=0)
    assert not ranks.unread
    assert ("is padded" in said) == (tp == 4)
    names = {"llama": ("ReDrafterForLLaMALM", "Llama"), "qwen2": ("ReDrafterForQWenLM", "Qwen2")}
    assert (
        ranks.config.items()
        >= {
            "architecture": names[family][0],
            "base_model_architecture": f"{names[family][1]}ForCausalLM",
            "redrafter_num_beams": 3,
            "redrafter_draft_len_per_beam": 4,
            "redrafter_greedy_search": False,
        }.items()
    )


def save_cogvlm(folder, kv_heads=4, hidden=32, inner=48, bias=False, **changes):
    """Returns the model as a function of embeddings, positions and the vision experts' tokens."""
    config = SIZES | {"architectures": ["CogVLMForCausalLM"], "rms_norm_eps": 1e-5}
    config |= {"hidden_size": hidden, "intermediate_size": inner, "num_key_value_heads": kv_heads}
    config |= changes
    if "num_multi_query_heads" in config:
        del config["num_key_value_heads"]
    size, theta = hidden // 4, 5e5 if "num_multi_query_heads" in config else 1e4
    shapes = {"model.embed_tokens.weight": (50, hidden), "model.norm.weight": (hidden,)}
    shapes |= {"model.vision.boi": (1, 1, hidden)}
    shapes |= {} if config.get("tie_word_embeddings") else {"lm_head.weight": (50, hidden)}
    for at in ("model.layers.0", "model.layers.1"):
        layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        for e in ("language", "vision"):
            layer[f"self_attn.{e}_expert_query_key_value"] = (size * (4 + 2 * kv_heads), hidden)
            layer[f"self_attn.{e}_expert_dense"] = (hidden, hidden)
            layer[f"mlp.{e}_mlp.gate_proj"] = layer[f"mlp.{e}_mlp.up_proj"] = (inner, hidden)
            layer[f"mlp.{e}_mlp.down_proj"] = (hidden, inner)
        shapes |= {f"{at}.{name}.weight": shape for name, shape in layer.items()}
        if bias:
            shapes[f"{at}.self_attn.vision_expert_query_key_value.bias"] = size * (4 + 2 * kv_heads)
    t = save_checkpoint(folder, config, shapes)

    def forward(tokens, positions, vision):
        def linear(name, x):
            names = (f"{at}.{name.format(expert)}" for expert in ("vision", "language"))
            both = (F.linear(x, t[f"{n}.weight"], t.get(f"{n}.bias")) for n in names)
            return torch.where(vision[:, None], *both)

        def norm(name, x):
            return F.rms_norm(x, (hidden,), t[f"{name}.weight"], 1e-5)

        x = (table := t["model.embed_tokens.weight"])[tokens]
        for at in ("model.layers.0", "model.layers.1"):
            qkv = linear("self_attn.{}_expert_query_key_value", norm(f"{at}.input_layernorm", x))
            qkv = qkv.unflatten(1, (-1, size)).split([4, kv_heads, kv_heads], 1)
            x = x + linear("self_attn.{}_expert_dense", rotated_attention(*qkv, positions, theta))
            y = norm(f"{at}.post_attention_layernorm", x)
            y = F.silu(linear("mlp.{}_mlp.gate_proj", y)) * linear("mlp.{}_mlp.up_proj", y)
            x = x + linear("mlp.{}_mlp.down_proj", y)
        return norm("model.norm", x) @ t.get("lm_head.weight", table).T

    return forward


@pytest.mark.parametrize(
    ("changes", "tp", "pp", "embedding_dim"),
    [
        ({}, 1, 1, None),
        (TIED | {"kv_heads": 2}, 4, 2, 0),
        ({"kv_heads": 2, "num_multi_query_heads": 2, "bias": True}, 2, 2, 1),  # as in CogVLM2
    ],
)
def test_cogvlms_ranks_give_each_expert_its_tokens(tmp_path, changes, tp, pp, embedding_dim):
    model = save_cogvlm(tmp_path / "model", **changes)
    settings = flags(tp=tp, pp=pp, embedding_dim=embedding_dim)
    out, said = export(tmp_path, "trtllm", *settings, model="model")
    image = torch.tensor([0, 1, 2, 2, 2, 3, 4, 5]), torch.tensor([0, 1, 1, 1, 1, 0, 0, 0]).bool()
    ranks = Ranks(out)
    _, logits = ranks.forward(ranks.embed(TOKENS), *image)
    torch.testing.assert_close(logits, model(TOKENS, *image), **CLOSE)
    assert not ranks.unread
    assert ranks.config["num_key_value_heads"] == 4
    assert ranks.config["position_embedding_type"] == "learned_absolute"
    assert ("theta 10000" in said) == ("num_multi_query_heads" in changes)


@pytest.mark.parametrize("family", ["qwen2", "cogvlm"])
def test_int8_is_near_the_model_and_the_same_on_any_ranks(tmp_path, family):
    if family == "cogvlm":
        save_cogvlm(tmp_path / "model", hidden=128, inner=256)
    else:
        save_transformers_model(tmp_path / "model", family, **WIDE)
    vision, logits = TOKENS > 20 if family == "cogvlm" else None, []
    for settings in ({}, {"quant": "int8"}, {"quant": "int8", "tp": 2, "pp": 2}):
        settings = *flags(**settings), "dtype=float16", "overwrite=true"
        ranks = Ranks(export(tmp_path, "trtllm", *settings, model="model")[0])
        logits.append(ranks.forward(ranks.embed(TOKENS), vision=vision)[1])
        assert not ranks.unread
    whole, quantized, sharded = logits
    torch.testing.assert_close(sharded, quantized, **CLOSE)
    assert 0 < (quantized - whole).norm() / whole.norm() < 0.05
    weight = ranks.files[0]["transformer.layers.0.mlp.fc.weight"]
    assert (weight.dtype, weight.abs().amax(0).unique().tolist()) == (torch.int8, [127])
    assert ranks.config["disable_weight_only_quant_plugin"]


@pytest.mark.parametrize(("quant", "algorithm"), [("int8", "W8A16"), ("int4", "W4A16")])
def test_only_the_base_models_layers_are_marked_as_quantized(tmp_path, quant, algorithm):
    save_transformers_model(tmp_path / "model", "llama", torch.bfloat16, **WIDE)
    head = redrafter(128, exit_dim=64)
    ranks = Ranks(export(tmp_path, "trtllm", *flags(quant=quant), head=head, model="model")[0])
    marks = ranks.config["quantization"]
    assert marks["quant_algo"] == algorithm
    assert ranks.config["disable_weight_only_quant_plugin"] == (quant == "int8")
    for name, tensor in ranks.files[0].items():
        if tensor.ndim == 2:
            module = name.removesuffix(".weight")
            marked = not any(fnmatchcase(module, pattern) for pattern in marks["exclude_modules"])
            assert marked == name.startswith("transformer.layers")
            # On loading, the builder quantizes the float weights that it picks by these endings.
            picked = name.endswith(("qkv.weight", "dense.weight", "fc.weight", "gate.weight"))
            excluded = any(fnmatchcase(name, pattern) for pattern in marks["exclude_modules"])
            assert marked == ((picked or name.endswith("proj.weight")) and not excluded)
            assert (tensor.dtype == torch.int8) == (marked and quant == "int8")


def test_a_scaled_rope_is_passed_on(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0}
    save_transformers_model(tmp_path / "model", "llama", rope_parameters=rope | {"rope_theta": 9.0})
    config = config_of(export(tmp_path, "trtllm", model="model")[0])
    assert (config["rotary_base"], config["rotary_scaling"]) == (9, rope | {"type": "linear"})


def test_a_head_finds_its_base_model_and_joins_another_only_on_request(tiny, tmp_path):
    head, other = random_head(tiny), save_tiny_model(tmp_path / "other", seed=1)
    assert "allow_other_base" in refusal(tmp_path, "trtllm", head=head, model=other)
    own = Ranks(export(tmp_path, "trtllm", head=head)[0]).embed(TOKENS[1:])
    torch.testing.assert_close(own, tiny.model.embed(TOKENS[1:].to(tiny.model.device)).cpu())
    out, _ = export(
        tmp_path, "trtllm", "allow_other_base=true", "overwrite=true", model=other, head=head
    )
    assert not torch.equal(Ranks(out).embed(TOKENS[1:]), own)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (flags(tp=3), "attention heads, 4"),
        (flags(tp=0), "trtllm.tp must be"),
        (flags(pp=2), "layers, 3"),
        (flags(pp=3), "one pipeline stage"),
        (flags(embedding_dim=2), "from 0 to 1"),
        (flags(quant="fp8"), "int8, int4 or null"),
        (flags(quant="int8"), "multiples of 64"),
        (["depth=0"], "depth must be"),
    ],
)
def test_a_layout_that_cannot_run_is_refused(tiny, tmp_path, settings, words):
    assert words in refusal(tmp_path, "trtllm", *settings, head=random_head(tiny))


def test_what_the_engine_would_run_wrongly_is_refused(tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    save_transformers_model(tmp_path / "window", "qwen2", **window)
    assert "sliding window" in refusal(tmp_path, "trtllm", model="window")
    save_cogvlm(tmp_path / "cogvlm")
    assert "no head for CogVLM" in refusal(tmp_path, "trtllm", head=redrafter(), model="cogvlm")
