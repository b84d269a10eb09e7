import pytest

from drafthead import InputError
from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import chat_of, editing_config, save_tiny_model

BOS = 1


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
def test_a_config_that_cannot_run_is_refused_by_name(checkpoint, changes, named):
    with editing_config(checkpoint) as config:
        config |= changes
    with pytest.raises(InputError) as caught:
        load(checkpoint)
    assert named in str(caught.value).replace(str(checkpoint), "")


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
