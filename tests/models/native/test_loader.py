import json

import pytest

from drafthead import Decoder, InputError
from drafthead.kernels.quantization import Quantized, quantize
from drafthead.models.loading.pretrained import load_pretrained
from tests.commands.running import EVAL, assert_one_sentence, command, evaluate, train
from tests.helpers import DEVICE, random_prompts
from tests.models import families
from tests.models.families import BRIEFLY, check_logits, check_tree_pass
from tests.models.native.variants import make


@pytest.mark.parametrize(("quant", "most"), [("int8", 0.03), ("fp8", 0.15), ("int4", 0.45)])
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "jais"])
def test_quantized_layers_stay_near_and_keep_the_models_identity(folder, family, quant, most):
    base, reference = make(folder, family, quant=quant)
    layer = base.model.layers[0]
    linears = layer.mixer.qkv, layer.mixer.out, layer.feed_forward.gate_up, layer.feed_forward.down
    assert all(isinstance(linear.weight, Quantized) for linear in linears)
    (text,) = random_prompts(40)
    error = families.packed_logits(base.model, text) - reference(text)
    assert 1e-4 < error.norm() / reference(text).norm() < most
    check_tree_pass(base.model, lambda tokens: families.packed_logits(base.model, tokens))
    assert base.model.spec == load_pretrained(folder).model.spec


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "jais"])
def test_w8a8_rounds_more_than_the_weights_and_stays_near(folder, family):
    base, reference = make(folder, family, quant="w8a8")
    weights_only = load_pretrained(folder, "float32", DEVICE, quant="fp8").model
    (text,) = random_prompts(40)
    logits, want = families.packed_logits(base.model, text), reference(text)
    assert (logits - want).norm() < 0.2 * want.norm()
    assert (logits - families.packed_logits(weights_only, text)).norm() > 0.01 * want.norm()


def test_an_evaluation_after_training_inherits_quant_unless_it_says_null(tiny_folder, tmp_path):
    words = " ".join(EVAL)
    evals = f"+evals.same='{words}'", f"+evals.whole='{words} ++model.quant=NULL'"
    train(tmp_path, tiny_folder, *BRIEFLY, "model.quant=w8a8", "output_dir=run", *evals)
    results = (tmp_path / "run" / name / "results.json" for name in ("same", "whole"))
    assert [json.loads(path.read_bytes())["quant"] for path in results] == ["w8a8", None]


def test_w8a8_cannot_be_invariant_and_training_says_so_at_once(tiny_folder, tmp_path):
    with pytest.raises(InputError, match="cannot be invariant"):
        Decoder.from_pretrained(tiny_folder, quant="w8a8", invariant=True)
    settings = f"model.name={tiny_folder}", "model.quant=w8a8", "+evals.a='invariant=true'"
    assert_one_sentence(command(tmp_path, "train", *settings), "model.quant=null")
    assert not (tmp_path / "outputs").exists()


def test_int4_rounds_the_checkpoints_own_matrices_without_the_norms_gains(folder):
    module = families.random_module("llama")
    module.save_pretrained(folder)
    for name, weight in module.named_parameters():
        if name.endswith("_proj.weight"):
            weight.data = quantize(weight, "int4").dequantize()
    model = load_pretrained(folder, "float32", DEVICE, quant="int4").model
    check_logits(model, families.module_logits(module))


def test_the_commands_take_quant_and_do_not_share_its_token_cache(tiny_folder, tmp_path):
    train(tmp_path, tiny_folder, *BRIEFLY)
    train(tmp_path, tiny_folder, *BRIEFLY, "model.quant=int4")
    assert len(list(tmp_path.glob("outputs/cache/*.safetensors"))) == 2
    results, _ = evaluate(tmp_path, "model.quant=int4")
    assert (results["equal_to_plain"], results["config"]["model"]["quant"]) == (2, "int4")
    assert_one_sentence(command(tmp_path, "eval", "head=none", "model.quant=int3"), "int3")
