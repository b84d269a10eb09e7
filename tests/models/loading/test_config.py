"""A config.json in any spelling gives transformers' logits or a refusal, and never a default."""

from importlib.metadata import version

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from drafthead import Decoder, InputError
from drafthead.models.hf.adapter import Adapter
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.models.native.model import NativeModel
from tests.helpers import DEVICE, editing_config, random_head, without_stops
from tests.models import families
from tests.models.families import TREE, check_logits, check_tree_pass, module_logits, random_module
from tests.models.native.test_model import ORIGINAL, ROPES

# transformers 5.17 fails on that config itself, before any check of ours.
NESTED_THETA = "not valid" if version("transformers").startswith("5.17.") else "rope_theta"
EVERY_ROPE = ROPES | {
    "default": {},
    "longrope": {"short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [9.0] * 4, **ORIGINAL},
    "proportional": {"factor": 2.0},
}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}


@pytest.fixture
def saved(tiny_folder, tmp_path):
    def saved(family, changes, **sizes):
        folder = families.with_tokenizer(tmp_path / "model", tiny_folder)
        random_module(family, head_dim=8, **sizes).save_pretrained(folder)
        with editing_config(folder) as config:
            config.pop("rope_parameters", None)
            config |= changes
        return folder

    return saved


def load(folder, path):
    device_map = "auto" if path is Adapter else None
    model = load_pretrained(folder, "float32", DEVICE, device_map=device_map).model
    assert isinstance(model, path)
    return model


def check_against_transformers(folder, *paths):
    module = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").to(DEVICE)
    for path in paths:
        check_logits(model := load(folder, path), module_logits(module))
        check_tree_pass(model, module_logits(module))


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50.0, **more}}


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("kind", sorted(EVERY_ROPE.keys() & {"default", *ROPE_INIT_FUNCTIONS}))
def test_every_rope_type_in_either_spelling_gives_transformers_logits(saved, kind, spelling):
    older = {"rope_theta": 50, "rope_scaling": {"type": kind, **EVERY_ROPE[kind]}}
    folder = saved("llama", older if spelling == "rope_scaling" else rope(kind, **EVERY_ROPE[kind]))
    if kind in ("longrope", "proportional"):
        with pytest.raises(InputError, match=f"rope type '{kind}' is not supported"):
            load(folder, NativeModel)
        check_against_transformers(folder, Adapter)
    else:
        check_against_transformers(folder, NativeModel, Adapter)


@pytest.mark.parametrize(
    ("family", "changes", "paths"),
    [
        ("llama", {"rope_theta": 50.0, "partial_rotary_factor": 0.5}, (NativeModel, Adapter)),
        ("llama", {"attn_implementation": "flash_attention_2"}, (NativeModel, Adapter)),
        ("mistral", ALTERNATING, (NativeModel, Adapter)),  # as Ministral is published
        ("phi", {"rope_theta": 50.0, "partial_rotary_factor": 0.25}, (Adapter,)),
        ("phi", rope("linear", factor=2.0, partial_rotary_factor=0.5), (Adapter,)),
        ("gpt_neox", {"rotary_emb_base": 50, "rotary_pct": 0.5}, (Adapter,)),
    ],
)
def test_an_unusual_config_gives_transformers_logits(saved, family, changes, paths):
    check_against_transformers(saved(family, changes), *paths)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", rope("spiral"), "spiral"),
        ("llama", rope("linear", factor=2.0, partial_rotary_factor=0.25), "partial_rotary_factor"),
        ("llama", rope("dynamic", factor=2.0, partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("llama", rope("linear", factor=0), "rope's factor"),
        ("llama", {"rope_theta": 0}, "rope_theta"),
        ("llama", {"rope_theta": "500"}, "rope_theta"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 50.0}}}, NESTED_THETA),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("qwen2", ALTERNATING | {"use_sliding_window": False}, "sliding_window"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused_on_both_paths(saved, family, changes, named):
    folder = saved(family, changes)
    with pytest.raises(InputError) as caught:
        load(folder, NativeModel)
    assert named in str(caught.value).replace(str(folder), "")
    with pytest.raises(InputError):
        load(folder, Adapter)


def test_a_model_that_drops_keys_from_a_long_text_stops_before_it_would(saved):
    try:
        base = load_pretrained(saved("doge", {}, keep_window_size=16), "float32", DEVICE)
    except InputError as error:
        if "cannot verify a tree" not in str(error):
            raise
        pytest.skip("this version of transformers' Doge takes no tree mask, and is refused")
    (result,) = Decoder(without_stops(base), None, TREE, lookup=True).generate([[5, 6, 7] * 3])
    logits = module_logits(base.model.module)([5, 6, 7] * 3 + result.token_ids[:-1])
    assert result.token_ids == logits[-7:].argmax(-1).tolist()
    assert result.stop_reason == "context_length"


def test_layers_with_several_hidden_states_are_refused_to_a_head_that_reads_them(saved):
    sizes = {"vocab_size_per_layer_input": 48, "hidden_size_per_layer_input": 8}
    folder = saved("gemma3n_text", {}, num_kv_shared_layers=0, **sizes, **ALTERNATING)
    base = load_pretrained(folder, "float32", DEVICE)
    with pytest.raises(InputError, match="more than one hidden state"), torch.no_grad():
        Decoder(base, random_head(base, "eagle3")).generate([[5, 6]], max_new_tokens=2)
