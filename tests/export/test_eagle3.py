"""Imported EAGLE-3 heads, against what their makers' code gave: see eagle3_heads/record.py."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from drafthead import Decoder, InputError, check_drafter, load_head
from drafthead.drafters.base import call_begin, call_step
from drafthead.drafters.eagle3 import Eagle3
from drafthead.export.speculators import LAYERS_KEY, write_head
from drafthead.kernels import ops
from drafthead.testing.conformance import CHECKS
from tests.commands.running import train
from tests.export.exporting import config_of
from tests.formats.released import FOLDER, TOKENS, base
from tests.helpers import DEVICE, editing_config, editing_tensors

MADE = Path(__file__).parent / "eagle3_heads"
RECORDED = load_file(MADE / "recorded.safetensors")
HEADS = sorted(RECORDED.keys() - {"features", "tokens"})
OWN_EMBEDDING = {"speculators_qwen3", "speculators_everything", "specforge_yarn"}
EVERYTHING = "speculators_everything"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "high_freq_factor": 4.0}


@torch.no_grad()
def assert_recorded_logits(head, name, device="cpu"):
    features, tokens = (RECORDED[key][None].to(device) for key in ("features", "tokens"))
    embed, length = base(device).model.embed, features.shape[1]
    positions, first = torch.arange(length, device=device)[None], tokens[:, :length]
    state, context = call_begin(head, embed, features, first, first, positions)
    for depth, recorded in enumerate(RECORDED[name]):
        following = tokens[:, depth : depth + length]
        state, vectors = call_step(head, embed, state, following, depth, context)
        logits = vectors[0] @ head.output(depth).T
        torch.testing.assert_close(logits.cpu(), recorded, atol=1e-4, rtol=1e-4)


def copy_of(name, tmp_path, **settings):
    folder = shutil.copytree(MADE / name, tmp_path / "copy")
    with editing_config(folder) as config:
        config |= settings
    return folder


@pytest.mark.parametrize("name", HEADS)
def test_a_head_gives_its_makers_logits_when_loaded_frozen_saved_or_exported(name, tmp_path):
    head = load_head(MADE / name)
    head.save_pretrained(tmp_path / "saved")
    write_head(head, tmp_path, None, str(FOLDER / "model"), 3)
    frozen = head.for_decoding(base().model)
    for each in (head, frozen, load_head(tmp_path / "saved"), load_head(tmp_path)):
        assert_recorded_logits(each, name)
        if head.token_ids is not None:
            drafted = load_file(MADE / name / "model.safetensors")["t2d"].nonzero().flatten()
            assert torch.equal(each.token_ids, drafted)
    assert (frozen.embedding is not None) == frozen.uses_token_ids == (name in OWN_EMBEDDING)


@pytest.mark.parametrize("name", [name for name in HEADS if name.startswith("speculators")])
@pytest.mark.parametrize("prefix", ["midlayer.", "layers.0."])
def test_the_flat_layout_holds_the_same_heads(name, prefix, tmp_path):
    with editing_config(folder := copy_of(name, tmp_path)) as config:
        config |= config.pop("transformer_layer_config") | {"architectures": ["LlamaEagle3"]}
        del config["speculators_model_type"]
    with editing_tensors(folder) as tensors:
        tensors |= {key.replace("layers.0.", prefix): tensors.pop(key) for key in list(tensors)}
    assert_recorded_logits(load_head(folder), name)


@pytest.mark.parametrize("name", ["speculators_qwen3", "speculators_linear_two_layers"])
def test_the_kernels_give_the_makers_logits(name):
    pytest.importorskip("triton")
    head = load_head(MADE / name).for_decoding(base(DEVICE).model)
    with ops.using("triton"):
        assert_recorded_logits(head, name, DEVICE)


def test_a_head_with_every_option_passes_every_check():
    options = load_head(MADE / EVERYTHING).options | {"draft_vocab_size": 40, "windows": [4, None]}
    assert len(check_drafter(Eagle3, options)) == len(CHECKS)


@pytest.mark.parametrize("name", ["eagle", "specforge_yarn"])
def test_a_head_with_no_base_model_of_its_own_decodes(name):
    decoders = Decoder(base(), load_head(MADE / name), {"nodes": 6}), Decoder(base())
    ours, plain = (decoder.generate([TOKENS], max_new_tokens=6)[0] for decoder in decoders)
    assert (ours.token_ids, decoders[0].head.layers) == (plain.token_ids, [2, 1, 0])


def test_scaled_frequencies_keep_their_precision_in_a_half_head():
    head, x = load_head(MADE / "speculators_llama3"), torch.randn(1, 1, 2, 8)
    before = head.rope(x, far := torch.tensor([[9000]]))
    assert torch.equal(head.bfloat16().rope(x, far), before)


@pytest.mark.parametrize("change", [torch.Tensor.bfloat16, lambda table: table * torch.nan])
def test_a_rounded_or_unset_copy_of_the_embedding_is_not_kept(change, tmp_path):
    with editing_tensors(folder := copy_of("speculators_llama3", tmp_path)) as tensors:
        tensors["embed_tokens.weight"] = change(tensors["embed_tokens.weight"])
    assert load_head(folder).for_decoding(base().model).embedding is None


@pytest.mark.parametrize("name", ["speculators_llama3", EVERYTHING])
def test_fine_tuning_keeps_the_heads_sizes_rope_and_embedding_and_resumes(name, tmp_path):
    settings = f"init_head={MADE / name}", "optimizer.lr=1e-9", "resume=true"
    train(tmp_path, FOLDER / "model", *settings, "train.max_steps=1")
    train(tmp_path, FOLDER / "model", *settings, "train.max_steps=2")
    assert_recorded_logits(head := load_head(tmp_path / "run"), name)
    assert (head.embedding is not None) == (name in OWN_EMBEDDING)


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ({"eagle_config": {LAYERS_KEY: [1, 17, 33], "use_aux_hidden_state": True}}, [2, 18, 34]),
        ({"eagle_config": {LAYERS_KEY: [1, 17, 33]}, LAYERS_KEY: [3, 9, 20]}, [3, 9, 20]),
    ],
)
def test_specforge_names_the_outputs_of_layers_and_vllm_the_inputs(settings, layers, tmp_path):
    assert load_head(copy_of("eagle", tmp_path, **settings)).layers == layers


def test_a_list_of_any_length_in_eagle_config_names_outputs(tmp_path):
    folder = copy_of("eagle", tmp_path, eagle_config={LAYERS_KEY: [1, 2]})
    with editing_tensors(folder) as tensors:
        tensors["fc.weight"] = tensors["fc.weight"][:, :32].clone()
    assert load_head(folder).layers == [2, 3]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"logit_scale": 0.5}, "logit_scale 0.5"),
        ({"target_hidden_size": 32}, "target_hidden_size 32"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ({"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}, "'mrope'"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "freq_factor"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": -1.0}}, "low_freq_factor must be"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": True}}, "is not valid"),
        ({"layer_types": ["chunked_attention"]}, "'chunked_attention'"),
        ({"layer_types": ["sliding_attention"], "sliding_window": 0}, "sliding_window"),
        ({"use_sliding_window": True, "sliding_window": 4}, "no layer_types"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state False"),
        ({"eagle_config": {"parallel_draft_step": 2}}, "'parallel_draft_step'"),
        ({"eagle_config": {LAYERS_KEY: [0, 1, "2"]}}, "whole number"),
        ({"embed_requires_grad": True}, "lacks the tensor embed_tokens.weight"),
        ({"num_key_value_heads": 2}, "tensor midlayer.self_attn.k_proj.weight"),
    ],
)
def test_what_our_head_does_not_compute_is_refused_by_name(settings, words, tmp_path):
    with pytest.raises(InputError, match=words):
        load_head(copy_of("eagle", tmp_path, **settings))


def test_a_bias_is_refused_by_name(tmp_path):
    with editing_tensors(folder := copy_of("eagle", tmp_path, attention_bias=True)) as tensors:
        tensors["midlayer.self_attn.q_proj.bias"] = torch.ones(16)
    with pytest.raises(InputError, match=r"q_proj\.bias"):
        load_head(folder)


def test_a_head_trained_here_stores_no_option_that_the_first_release_lacks(tmp_path):
    load_head(released := FOLDER / "head_v1/eagle3_norms").save_pretrained(tmp_path)
    assert config_of(tmp_path)["options"] == config_of(released)["options"]
