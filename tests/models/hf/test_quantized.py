import pytest
import torch

from drafthead import InputError
from drafthead.eval.live.timing import Transformers
from drafthead.export.base_weights import read_checkpoint
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.models.native.model import NativeModel
from tests.helpers import DEVICE, editing_config, editing_tensors
from tests.models.families import (
    check_decoding,
    check_logits,
    check_second_turn,
    check_tree_pass,
    module_logits,
    random_module,
    with_lora,
)

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def in_blocks(key, weight):
    blocks = weight.unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    rounded = (blocks / scales).to(torch.float8_e4m3fn)
    stored = {key: rounded.view_as(weight), f"{key}_scale_inv": scales[:, 0, :, 0].clone()}
    return stored, (rounded.float() * scales).view_as(weight)


def by_row(key, weight):
    scales = weight.abs().amax(1, keepdim=True) / 448
    rounded = (weight / scales).to(torch.float8_e4m3fn)
    return {key: rounded, f"{key}_scale": scales}, rounded.float() * scales


def save_quantized(folder, family, settings=FP8, quantize=in_blocks, **changes):
    """Returns a model that has the rounded weights, unquantized."""
    module, stored = random_module(family, **changes), {}
    module.save_pretrained(folder)
    with editing_tensors(folder) as tensors:
        for key, weight in tensors.items():
            if key.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
                parts, tensors[key] = quantize(key, weight)
                stored |= parts
    rounded = type(module).from_pretrained(folder).to(DEVICE)
    rounded.load_state_dict(
        {key: t.clone() for key, t in rounded.state_dict().items()}, assign=True
    )
    with editing_tensors(folder) as tensors:
        tensors |= stored
    with editing_config(folder) as config:
        config["quantization_config"] = settings
    return rounded


def loaded(folder, dtype="float32", **options):
    return load_pretrained(folder, dtype, DEVICE, **options)


def test_fp8_runs_natively_trains_a_head_and_decodes_as_transformers_does(folder):
    rounded = save_quantized(folder, "qwen3", head_dim=16)
    base, reference = loaded(folder), module_logits(rounded)
    assert isinstance(base.model, NativeModel)
    check_second_turn(base, check_decoding(base, reference, folder), reference)
    check_logits(base.model, module_logits(Transformers(base).model))
    assert loaded(folder, "bfloat16", quant="fp8").model.spec == base.model.spec
    exported = read_checkpoint(folder, ("qwen3",))
    assert exported.fingerprint == base.model.spec.fingerprint
    torch.testing.assert_close(exported.tensors, rounded.cpu().state_dict())


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mixtral", {"num_local_experts": 4}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    ],
)
def test_fp8_experts_run_on_the_adapter_or_natively(folder, family, changes):
    rounded = save_quantized(folder, family, **changes)
    check_tree_pass(loaded(folder).model, module_logits(rounded))


def test_a_lora_merges_into_the_dequantized_weights(folder, tmp_path):
    held = with_lora(save_quantized(folder, "llama"))
    held.save_pretrained(tmp_path / "lora")
    check_logits(loaded(tmp_path / "lora").model, module_logits(held))


def test_mxfp4_experts_run_on_the_adapter(folder):
    sizes = {"intermediate_size": 32, "head_dim": 8, "num_local_experts": 4, "sliding_window": 8}
    module = random_module("gpt_oss", num_experts_per_tok=2, **sizes)
    module.save_pretrained(folder)
    with editing_tensors(folder) as tensors:
        for key, weight in module.named_parameters():
            if key.endswith("_proj"):  # [experts, in, out], stored in blocks of 32 inputs
                codes = torch.randint(16, weight.mT.shape, dtype=torch.uint8)
                scales = torch.randint(122, 125, (*codes.shape[:2], 1), dtype=torch.uint8)
                weight.data.copy_((E2M1[codes.long()] * (scales - 127.0).exp2()).mT)
                del tensors[key]
                tensors[f"{key}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4)[:, :, None]
                tensors[f"{key}_scales"] = scales
    with editing_config(folder) as config:
        config["quantization_config"] = {"quant_method": "mxfp4"}
    check_tree_pass(loaded(folder).model, module_logits(module))


def test_compressed_tensors_fp8_is_dequantized(folder):
    pytest.importorskip("compressed_tensors")
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    settings |= {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}
    settings |= {"ignore": ["lm_head"], "quantization_status": "compressed"}
    rounded = save_quantized(folder, "llama", settings, by_row)
    check_logits(loaded(folder).model, module_logits(rounded))


def test_bitsandbytes_is_dequantized_and_its_peft_model_is_refused(tiny, folder):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    module = AutoModelForCausalLM.from_pretrained(
        tiny.folder, quantization_config=settings, device_map=DEVICE
    )
    module.save_pretrained(folder)
    check_logits(loaded(folder).model, module_logits(module.dequantize(torch.float32)))
    with pytest.raises(InputError, match="pass its folder"):
        loaded(with_lora(AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE)))


@pytest.mark.parametrize(
    ("settings", "quantize", "words"),
    [
        ({"quant_method": "gptq", "bits": 4}, in_blocks, "quant_method 'gptq', and only fp8"),
        ({"bits": 4}, in_blocks, "quant_method None"),
        (FP8 | {"transform_config": {"a": 1}}, in_blocks, "transform_config"),
        (FP8 | {"config_groups": {"a": {}, "b": {}}}, in_blocks, "several config_groups"),
        (FP8 | {"weight_block_size": [32, 32]}, in_blocks, "partial block"),
        (FP8 | {"weight_block_size": 16}, in_blocks, "config .* is not valid"),
        (FP8, by_row, r"ignores .*weight_scale"),
        (FP8, lambda key, w: ({key: w.to(torch.float8_e4m3fn)}, w), "lacks the scale"),
    ],
)
def test_what_would_be_dequantized_wrongly_is_refused(folder, settings, quantize, words):
    save_quantized(folder, "llama", settings, quantize)
    with pytest.raises(InputError, match=words):
        loaded(folder)
