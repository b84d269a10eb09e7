import pytest
import torch

import drafthead
from drafthead import Decoder, InputError
from drafthead.decoding.decoder import TreeDecoder
from drafthead.models.hf import adapter
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.models.loading.resolve import UnavailableError
from tests.commands.running import evaluate, train
from tests.helpers import (
    DEVICE,
    REAL_MODEL,
    ROOT,
    editing_config,
    editing_tensors,
    random_head,
    random_prompts,
    reference_model,
    without_stops,
)
from tests.models import families
from tests.models.families import (
    TREE,
    check_decoding,
    check_logits,
    check_tree_pass,
    ids,
    module_logits,
    random_module,
)
from tests.training.runs import run

GEMMA = {"sliding_window": 8, "head_dim": 16, "query_pre_attn_scalar": 12}
GEMMA |= {"tie_word_embeddings": False}
NO_GROUPS = {"num_key_value_heads": ...}
TRAINED = {
    "gpt2": NO_GROUPS,
    "gemma2": GEMMA | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.5},
    "gemma3_text": GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"sliding_window": 8},
    "mixtral": {"num_local_experts": 4},
    "jais2": {},
}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
OTHERS = {
    "phi": {},  # a bias in the output
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.16, **NO_GROUPS},
    "gpt_neox": NO_GROUPS,
    "deepseek_v3": LATENT | {"v_head_dim": 6, "num_key_value_heads": 4},  # keys wider than values
}


def saved(folder, family, **changes):
    module = random_module(family, **(TRAINED | OTHERS).get(family, {}) | changes)
    module.save_pretrained(folder)
    return module


@pytest.mark.parametrize("family", TRAINED | OTHERS)
@torch.no_grad()
def test_texts_trees_and_features_equal_transformers(folder, family, monkeypatch):
    module = saved(folder, family)
    model = load_pretrained(folder, "float32", DEVICE).model
    monkeypatch.setattr(adapter, "CHUNK", 16)
    check_logits(model, module_logits(module))
    check_tree_pass(model, module_logits(module))
    families.check_chunked_prefill(model, module_logits(module))
    tokens = torch.tensor(random_prompts(20, 20), device=DEVICE)
    positions = torch.arange(20, device=DEVICE).expand_as(tokens)
    expected = torch.cat(module(tokens, output_hidden_states=True).hidden_states, -1)
    features = model.forward(tokens, positions, layers=(0, 1))[1]
    torch.testing.assert_close(features, expected, atol=1e-3, rtol=0)
    assert load_pretrained(folder, "bfloat16", DEVICE).model.spec == model.spec


@pytest.mark.parametrize("family", TRAINED)
def test_a_head_trains_and_decodes_as_plain_decoding_does(folder, family):
    reference = module_logits(saved(folder, family))
    kind = {"gpt2": "eagle3", "gemma2": "redrafter_attn"}.get(family, "redrafter")
    check_decoding(load_pretrained(folder, "float32", DEVICE), reference, folder, kind=kind)


def test_real_gpt2_decodes_as_transformers_does():
    try:
        base = load_pretrained("gpt2", "float32", DEVICE)
    except UnavailableError as error:
        pytest.skip(str(error))
    decoder = TreeDecoder(base, None, TREE, lookup=True)
    prompt = decoder.encode("One, two, three. One, two, three. One,")
    (result,) = decoder.generate([prompt], max_new_tokens=12)
    logits = module_logits(base.model.module)(prompt + result.token_ids[:-1])
    assert result.token_ids == logits[-12:].argmax(-1).tolist()
    assert result.tokens_per_step > 1


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"max_position_embeddings": 32}),
        ("phi3", {"original_max_position_embeddings": 32, "rope_parameters": LONG_ROPE}),
    ],
)
def test_a_tree_may_reach_past_the_context(folder, family, changes):
    reference = module_logits(saved(folder, family, **changes))
    base, prompt = without_stops(load_pretrained(folder, "float32", DEVICE)), list(range(3, 32))
    (result,) = TreeDecoder(base, random_head(base), TREE).generate([prompt])
    assert (len(result.token_ids), result.stop_reason) == (3, "context_length")
    assert reference(prompt + result.token_ids[:-1])[-3:].argmax(-1).tolist() == result.token_ids


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("mpt", {}, "positions from the order"),
        ("bloom", {}, "positions from the order"),
        ("falcon", {"alibi": True}, "positions from the order"),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}, "local attention"),
        ("mamba", {}, "recurrent state|type linear_attention"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "recurrent state|type conv"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused_with_the_reason(folder, family, changes, reason):
    saved(folder, family, **changes)
    with pytest.raises(InputError, match=f"cannot verify a tree: .*({reason})"):
        load_pretrained(folder, "float32", DEVICE)


def test_a_checkpoint_never_gets_random_weights(folder):
    saved(folder, "gpt2")
    with editing_config(folder) as config:
        config["n_inner"] = 40
    with pytest.raises(InputError, match=r"mlp\.c_fc.* shape"):
        load_pretrained(folder)
    with editing_tensors(folder) as tensors:
        del tensors["transformer.h.1.ln_2.bias"]
    with pytest.raises(InputError, match=r"lacks .*h\.1\.ln_2\.bias"):
        load_pretrained(folder)


def test_a_held_model_takes_the_head_of_its_checkpoint_until_its_weights_change(tiny, trained_head):
    module, prompts = reference_model(tiny), random_prompts(4, 9)
    results = Decoder.from_pretrained(module, head=trained_head, tree=TREE).generate(
        prompts, max_new_tokens=20
    )
    native = TreeDecoder(tiny, trained_head, TREE).generate(prompts, max_new_tokens=20)
    assert [(r.text, r.runs) for r in results] == [(r.text, r.runs) for r in native]
    module.model.norm.weight.data += 0.1
    with pytest.raises(InputError, match="allow_other_base"):
        Decoder.from_pretrained(module, head=trained_head)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"dtype": "bfloat16"}, "leave out dtype"),
        ({"quant": "int8"}, "need a checkpoint"),
        ({"invariant": True}, "cannot be invariant"),
        ({"tokenizer": None}, "no tokenizer"),
    ],
)
def test_what_a_held_model_cannot_do_is_refused(tiny, options, named):
    with pytest.raises(InputError, match=named):
        Decoder.from_pretrained(random_module("llama"), **{"tokenizer": tiny.folder} | options)


def test_a_bug_in_a_held_models_own_code_is_not_hidden(tiny):
    module = random_module("llama")
    module.model.norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Decoder.from_pretrained(module, tokenizer=tiny.chat.tokenizer)


def test_attention_that_takes_no_mask_is_refused(tiny):
    module = reference_model(tiny)
    module.config._attn_implementation = "flash_attention_2"
    with pytest.raises(InputError, match="flash_attention_2 takes no tree mask"):
        Decoder.from_pretrained(module)


@pytest.mark.parametrize("ends", ["disk", "cpu"])
def test_a_model_sharded_by_accelerate_decodes_and_trains(tiny, trained_head, tmp_path, ends):
    from transformers import AutoModelForCausalLM

    here = DEVICE.index if DEVICE.type == "cuda" else "cpu"
    places = {f"model.layers.{i}": place for i, place in enumerate([here, "disk", "cpu"])}
    places |= {"model.norm": here, "model.rotary_emb": here}
    places |= {"model.embed_tokens": ends, "lm_head": ends}
    module = AutoModelForCausalLM.from_pretrained(
        tiny.folder, device_map=places, offload_folder=tmp_path / "offloaded"
    )
    assert any(weight.is_meta for weight in module.parameters())
    base, prompts = load_pretrained(module), random_prompts(4, 9)
    decoders = (TreeDecoder(model, trained_head, TREE) for model in (base, tiny))
    sharded, whole = (ids(decoder.generate(prompts, max_new_tokens=12)) for decoder in decoders)
    assert sharded == whole
    best = run(base, tmp_path / "sharded", "eagle3", max_steps=2, capture=True)
    same = run(tiny, tmp_path / "whole", "eagle3", max_steps=2)
    assert best["loss"] == pytest.approx(same["loss"], rel=1e-3)


def test_the_commands_run_a_model_through_the_adapter(folder, tmp_path):
    saved(folder, "gemma2")
    train(tmp_path, folder, *families.BRIEFLY)
    results, _ = evaluate(tmp_path, "bench.transformers_prompts=1")
    assert results["equal_to_plain"] == 2
    with pytest.raises(InputError, match="quant works"):
        load_pretrained(folder, quant="int8")


def test_device_map_sends_a_native_family_through_the_adapter(tiny):
    model = load_pretrained(tiny.folder, "float32", DEVICE, device_map="auto").model
    assert isinstance(model, adapter.Adapter)
    assert model.spec == tiny.model.spec
    check_tree_pass(model, module_logits(reference_model(tiny)))


@pytest.mark.usefixtures("real")
def test_the_manuals_example_of_a_held_model_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    code = (ROOT / "docs/models.md").read_text().split("```python\n")[1].split("```")[0]
    names = {"drafthead": drafthead}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", REAL_MODEL), names)
    assert names["result"].tokens_per_step > 1
