import shutil

import pytest
import torch
from safetensors.torch import load_file

from drafthead import InputError
from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import chat_of, cut_short, editing_config, editing_tensors, save_tiny_model

BOS = 1


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def load(folder):
    return load_pretrained(folder, "float32", "cpu")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"rope_parameters": None, "rope_scaling": {"type": "spiral", "factor": 2.0}}, "spiral"),
        ({"model_type": "no_such_family"}, "no_such_family"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"intermediate_size": 40}, "gate_proj"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(folder, changes, named):
    with editing_config(folder) as config:
        config |= changes
    with pytest.raises(InputError) as caught:
        load(folder)
    assert named in str(caught.value).replace(str(folder), "")


def test_a_missing_tensor_is_named(folder):
    with editing_tensors(folder) as tensors:
        del tensors["model.layers.1.mlp.up_proj.weight"]
    with pytest.raises(InputError, match=r"lacks .*layers\.1\.mlp\.up_proj"):
        load(folder)


def test_an_extra_tensor_is_named(folder):
    with editing_tensors(folder) as tensors:
        tensors["model.layers.0.self_attn.q_norm.weight"] = torch.ones(8)
    with pytest.raises(InputError, match="q_norm"):
        load(folder)


def test_a_truncated_file_is_named(folder):
    cut_short(folder / "model.safetensors")
    with pytest.raises(InputError, match=r"model\.safetensors is damaged or cut short"):
        load(folder)


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(save_tiny_model(tmp_path, shard="20KB").glob("model-*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(InputError, match=f"{shard.name} is missing"):
        load(tmp_path)


def test_pickled_weights_are_refused(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="pickled weights are never loaded"):
        load(folder)


def test_the_fingerprint_follows_the_weights_and_not_their_files(tiny, tmp_path):
    sharded = save_tiny_model(tmp_path / "sharded", shard="20KB")
    other = save_tiny_model(tmp_path / "other", seed=1)
    assert len(list(sharded.glob("*.safetensors"))) > 1
    fingerprint = tiny.model.spec.fingerprint
    assert load_pretrained(sharded, "bfloat16", "cpu").model.spec.fingerprint == fingerprint
    assert load(other).model.spec.fingerprint != fingerprint


def test_generation_settings_that_are_not_applied_are_named(tmp_path, caplog):
    load(save_tiny_model(tmp_path, generation={"no_repeat_ngram_size": 3}))
    assert "no_repeat_ngram_size" in caplog.text


def test_a_template_that_changes_the_case_keeps_its_roles(tmp_path):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content | lower }}.{% endfor %}"
    chat = load_pretrained(save_tiny_model(tmp_path, template=template)).chat
    assert chat.render([{"role": "system", "content": "A"}, *chat_of("B")]) == "system:a.user:b."


def test_a_prompt_has_one_bos_with_a_template_or_without(tiny, tmp_path):
    for base in (tiny, load(save_tiny_model(tmp_path, template=None))):
        (ids,) = base.chat.encode_prompts([chat_of("hi", "hello", "more")])
        assert ids[0] == BOS
        assert ids.count(BOS) == 1


@pytest.mark.parametrize(("dtype", "device"), [("int8", "cpu"), ("float32", "abacus")])
def test_an_unknown_dtype_or_device_is_named(tiny_folder, dtype, device):
    with pytest.raises(InputError, match=r"'int8'|'abacus'"):
        load_pretrained(tiny_folder, dtype, device)
