import pytest
import torch

from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import DEVICE, editing_config, reference_model, save_tiny_model

# Another reduction order moves fp32 logits of size 1 by about 1e-5; a fault moves them by 1e-2.
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
ORIGINAL = {"original_max_position_embeddings": 96}
ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 4.0, **ORIGINAL},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
}
VARIANTS = {
    "grouped queries": {},
    "a key for each query": {"num_key_value_heads": 4},
    "tied embeddings": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "wide heads": {"head_dim": 16},
    "shards": {"shard": "20KB"},
    **{
        f"{kind} rope": {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **rope}}
        for kind, rope in ROPES.items()
    },
}


def random_tokens(*shape):
    return torch.randint(48, shape).to(DEVICE)


def run(model, tokens, **options):
    positions = torch.arange(tokens.shape[1], device=DEVICE).expand_as(tokens)
    hidden, features = model.forward(tokens, positions, **options)
    return model.output(hidden), features


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_logits_and_features_equal_transformers(tmp_path, variant):
    base = load_pretrained(save_tiny_model(tmp_path, **VARIANTS[variant]), "float32", DEVICE)
    tokens = random_tokens(2, 120)
    expected = reference_model(base)(tokens, output_hidden_states=True)
    logits, features = run(base.model, tokens, layers=(0, 1, 2))
    torch.testing.assert_close(logits, expected.logits, **CLOSE)
    # The residual stream grows to about 30, and its rounding with it.
    torch.testing.assert_close(features, torch.cat(expected.hidden_states, -1), atol=1e-3, rtol=0)


def test_features_come_in_the_order_asked_for(tiny):
    tokens = random_tokens(2, 120)
    first, _, third, final = run(tiny.model, tokens, layers=(0, 1, 2))[1].chunk(4, -1)
    asked = run(tiny.model, tokens, layers=(2, 0))[1]
    torch.testing.assert_close(asked, torch.cat([third, first, final], -1))
    torch.testing.assert_close(run(tiny.model, tokens)[1], final)


@pytest.mark.parametrize(
    ("kind", "key"), [("default", None), ("linear", "type"), ("llama3", "rope_type")]
)
def test_the_older_spelling_of_rope_gives_the_same_logits(tiny, tmp_path, kind, key):
    rope, tokens = ROPES.get(kind, {}), random_tokens(2, 120)
    save_tiny_model(tmp_path, rope_parameters={"rope_type": kind, "rope_theta": 500.0, **rope})
    expected = run(load_pretrained(tmp_path, "float32", DEVICE).model, tokens)[0]
    with editing_config(tmp_path) as config:
        del config["rope_parameters"]
        config |= {"rope_theta": 500.0, "rope_scaling": key and {key: kind, **rope}}
    logits = run(load_pretrained(tmp_path, "float32", DEVICE).model, tokens)[0]
    torch.testing.assert_close(logits, expected)
    assert (logits - run(tiny.model, tokens)[0]).abs().max() > 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_near_float32(tiny, tiny_folder, dtype):
    tokens = random_tokens(2, 120)
    expected = run(tiny.model, tokens)[0]
    logits = run(load_pretrained(tiny_folder, dtype, DEVICE).model, tokens)[0]
    assert logits.dtype == dtype
    assert (logits - expected).norm() / expected.norm() < 6 * torch.finfo(dtype).eps


@torch.no_grad()
def test_the_real_models_logits_equal_transformers(real):
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    tokens = torch.tensor(real.chat.encode_prompts([messages]), device=DEVICE)
    expected = reference_model(real)(tokens).logits
    torch.testing.assert_close(run(real.model, tokens)[0], expected, atol=2e-3, rtol=0)


def test_a_tree_pass_equals_each_path_alone_and_decoding_continues_from_a_committed_path(tiny):
    model, prompt, tokens = tiny.model, random_tokens(1, 9), random_tokens(1, 6)
    paths = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [0, 2, 4, 5]]
    mask = torch.tensor([[[j in path for j in range(6)] for path in paths]], device=DEVICE)
    positions = torch.tensor([[8 + len(path) for path in paths]], device=DEVICE)
    cache = model.new_cache(1, 32)
    run(model, prompt, cache=cache)
    cache.lengths.fill_(9)
    logits = model.output(model.forward(tokens, positions, cache, mask)[0])
    for node, path in enumerate(paths):
        alone = run(model, torch.cat([prompt, tokens[:, path]], 1))[0]
        torch.testing.assert_close(logits[:, node], alone[:, -1], **CLOSE)

    cache.commit(torch.tensor([paths[-1]], device=DEVICE))
    cache.lengths.add_(4)
    root = random_tokens(1, 1)
    hidden, _ = model.forward(root, cache.lengths[:, None], cache, mask[:, :1, :1])
    alone = run(model, torch.cat([prompt, tokens[:, paths[-1]], root], 1))[0]
    torch.testing.assert_close(model.output(hidden), alone[:, -1:], **CLOSE)


def test_packed_sequences_equal_separate_ones(tiny):
    parts = [random_tokens(1, length) for length in (7, 1, 70, 12)]
    positions = torch.cat([torch.arange(part.shape[1], device=DEVICE) for part in parts])
    hidden, _ = tiny.model.forward(torch.cat(parts, 1), positions[None])
    separate = torch.cat([run(tiny.model, part)[0] for part in parts], 1)
    torch.testing.assert_close(tiny.model.output(hidden), separate, **CLOSE)
