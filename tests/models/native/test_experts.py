from dataclasses import replace

import pytest
import torch

from drafthead import InputError
from drafthead.kernels import ops
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.models.native.experts import ExpertsSpec
from drafthead.models.native.families import FAMILIES
from drafthead.models.native.model import NativeModel
from tests.helpers import DEVICE, editing_config, editing_tensors, random_head, random_prompts
from tests.models import families
from tests.models.families import check_tree_pass, module_logits, random_module
from tests.models.native.variants import EXPERTS, make


@pytest.mark.parametrize("stacked", [True, False])
@torch.no_grad()
def test_either_layout_has_the_identity_and_features_that_the_adapter_gives_it(folder, stacked):
    """Released heads and token caches for it were made through the adapter."""
    module = random_module("qwen3_moe", **EXPERTS, decoder_sparse_step=2)
    module.save_pretrained(folder, save_original_format=not stacked)
    with editing_tensors(folder) as tensors:
        assert ("model.layers.1.mlp.experts.down_proj" in tensors) == stacked
    native, adapted = (
        load_pretrained(folder, "float32", DEVICE, device_map=each) for each in (None, "auto")
    )
    assert isinstance(native.model, NativeModel)
    assert native.model.spec == adapted.model.spec
    dense, expert = 2 * 32 * 96 + 3 * 32 * 48 + 6 * 32, 3 * 32 * 24
    for weights in (native.model.layer_weights, adapted.model.layer_weights):
        assert [weights.read(1), weights.read(2)] == pytest.approx(
            [dense + 2 * expert, dense + (2 + 4 / 3) * expert]
        )
    assert native.chat.fingerprint() == adapted.chat.fingerprint()
    tokens = torch.tensor(random_prompts(20), device=DEVICE)
    inputs = tokens, torch.arange(20, device=DEVICE)[None], None, None, (0, 1)
    torch.testing.assert_close(
        native.model.forward(*inputs), adapted.model.forward(*inputs), **families.CLOSE
    )


def test_a_shared_expert_may_be_wider_than_the_others(folder, monkeypatch):
    family = replace(FAMILIES["qwen2"], feed_forward=ExpertsSpec(shared_expert=True))
    monkeypatch.setitem(FAMILIES, "qwen2_moe", family)
    module = random_module("qwen2_moe", **EXPERTS, shared_expert_intermediate_size=40)
    module.save_pretrained(folder)
    model = load_pretrained(folder, "float32", DEVICE).model
    assert model.layers[0].feed_forward.experts.shared == 2
    check_tree_pass(model, module_logits(module))


def test_a_second_turn_and_a_lora_give_transformers_output(folder, tmp_path):
    base, reference = make(folder, "qwen3_moe")
    families.check_second_turn(base, random_head(base), reference)
    pytest.importorskip("peft")
    module = load_pretrained(folder, "float32", DEVICE, device_map="auto").model.module
    held = families.with_lora(module, target_modules=["q_proj"])
    held.save_pretrained(tmp_path / "lora")
    merged = load_pretrained(tmp_path / "lora", "float32", DEVICE).model
    families.check_logits(merged, module_logits(held))


def test_the_twin_is_never_captured(folder):
    with ops.using("twins"):
        model = make(folder, "qwen3_moe")[0].model
    assert model.can_capture_step is model.can_capture_prefill is False
    assert "experts are chosen on the host" in model.why_not_captured


def test_what_cannot_load_is_refused_by_name(folder):
    make(folder, "qwen3_moe")
    with pytest.raises(InputError, match="quant does not work on a mixture of experts"):
        load_pretrained(folder, quant="int8")
    with pytest.raises(InputError, match="qwen3, qwen3_5_text, smollm3"):  # and none with experts
        load_pretrained(folder, quant="int8", device_map="auto")
    with editing_tensors(folder) as tensors:
        del tensors["model.layers.1.mlp.experts.4.up_proj.weight"]
    with pytest.raises(InputError, match=r"lacks the tensor .*experts\.4\.up_proj"):
        load_pretrained(folder)
    for key, value in (("num_experts_per_tok", 7), ("decoder_sparse_step", 0)):
        with editing_config(folder) as config:
            config[key] = value
        with pytest.raises(InputError, match=key):
            load_pretrained(folder)
