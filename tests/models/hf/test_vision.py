import json

import pytest
import torch
from safetensors.torch import load_file

from drafthead import InputError, load_head
from drafthead.export.base_weights import read_checkpoint
from drafthead.models.loading.pretrained import load_chat, load_pretrained
from drafthead.models.native.families import VISION_MODELS
from drafthead.models.native.model import NativeModel
from tests.export.exporting import config_of, export, refusal
from tests.helpers import DEVICE, chat_of, random_head, save_tiny_model
from tests.models.families import (
    LLAMA4,
    SIZES,
    check_decoding,
    check_logits,
    check_second_turn,
    check_tree_pass,
    module_logits,
    with_lora,
)

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
TOWER |= {"num_attention_heads": 2, "num_heads": 2, "embed_dim": 16, "out_hidden_size": 32}
TOWER |= {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
TOWER |= {"num_global_layers": 1, "deepstack_visual_indexes": [0]}
M_ROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [2, 1, 1]}
}
TEXT = dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl"), M_ROPE) | {
    "gemma3": {"sliding_window": 8},
    "llama4": LLAMA4,
    "mllama": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
}
ON_BOTH_PATHS = [kind for kind in VISION_MODELS if not kind.startswith("qwen3_5")]


def saved(folder, kind, **changes):
    from transformers import AutoConfig, AutoModelForImageTextToText

    usual = AutoConfig.for_model(kind)
    text = {"model_type": usual.text_config.model_type, "head_dim": 8, **SIZES}
    tower = {key: size for key, size in TOWER.items() if key in usual.vision_config.to_dict()}
    config = AutoConfig.for_model(
        kind,
        text_config=text | TEXT.get(kind, {}) | changes,
        vision_config={"model_type": usual.vision_config.model_type, **tower},
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return AutoModelForImageTextToText.from_pretrained(folder).to(DEVICE)


def loaded(source):
    return load_pretrained(source, "float32", DEVICE)


@pytest.mark.parametrize("kind", [*ON_BOTH_PATHS, "gemma3", "llama4", "mllama"])
def test_text_gives_transformers_logits_and_a_head_exports(folder, tmp_path, kind):
    if kind == "mllama":
        from transformers.models.mllama import modeling_mllama

        if not hasattr(modeling_mllama, "_has_cached_cross_attention_states"):
            pytest.skip("this transformers takes a cached text for a cached image")
    module = saved(folder, kind)
    base, held = loaded(folder), loaded(module).model
    assert isinstance(base.model, NativeModel) == (kind in VISION_MODELS)
    assert base.model.spec == held.spec
    assert load_chat(folder)[1] == base.model.context_length == 384
    for model in (base.model, held):
        check_tree_pass(model, module_logits(module))
    module.get_decoder().get_input_embeddings().weight.data += 0.1
    assert loaded(module).model.spec.fingerprint != held.spec.fingerprint
    if kind == "mllama":  # vLLM would count its layers otherwise
        head = random_head(base, "eagle3")
        assert "num_hidden_layers 2" in refusal(tmp_path, "speculators", head=head)
    elif kind in ("gemma3", "smolvlm", "qwen3_vl"):  # each names its embedding differently
        out, _ = export(tmp_path, "speculators", head=random_head(base, "eagle3"))
        embedding = load_file(out / "model.safetensors")["embed_tokens.weight"]
        torch.testing.assert_close(embedding + 0.1, module.get_input_embeddings().weight.cpu())
        config = config_of(out)
        assert config["speculators_config"]["verifier"]["architectures"] == [type(module).__name__]
        assert config["transformer_layer_config"]["max_position_embeddings"] == 384
        load_head(out).to(DEVICE).attach(base.model)


def test_a_head_trains_decodes_and_is_exported_with_the_language_model(folder, tmp_path):
    module = saved(folder, "llava")
    base, reference = loaded(folder), module_logits(module)
    head = check_decoding(base, reference, tmp_path)
    check_second_turn(base, head, reference)
    out, _ = export(tmp_path, "trtllm", head=head)
    assert config_of(out)["hidden_size"] == 32
    tensors = read_checkpoint(folder, ("llama",)).tensors
    assert torch.equal(tensors["lm_head.weight"], module.lm_head.weight.cpu())


def test_a_head_is_not_exported_for_a_language_model_of_other_sizes(folder, tiny, tmp_path):
    saved(folder, "llava")
    head = random_head(tiny, "eagle3")
    assert "num_hidden_layers 3" in refusal(tmp_path, "speculators", head=head, model=folder)


def test_a_lora_merges_into_the_language_model_and_its_tower(folder, tmp_path):
    held = with_lora(saved(folder, "llava"))
    held.save_pretrained(tmp_path / "lora")
    check_logits(loaded(tmp_path / "lora").model, module_logits(held))


def test_a_prompt_that_is_not_causal_is_refused(folder):
    saved(folder, "paligemma")
    with pytest.raises(InputError, match="cannot verify a tree"):
        loaded(folder)


def test_the_processors_chat_template_is_used(tmp_path):
    template = {"chat_template": "q {{ messages[0].content[0].text }}"}
    (save_tiny_model(tmp_path, template=None) / "chat_template.json").write_text(
        json.dumps(template)
    )
    assert load_chat(tmp_path)[0].render(chat_of("hi")) == "q hi"
