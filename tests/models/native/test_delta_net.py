"""Qwen3.5 and Qwen3-Next, and what a recurrent state asks of decoding."""

from importlib import import_module

import pytest
import torch

from drafthead import Decoder, InputError
from drafthead.data.distill.generator import TextGenerator
from drafthead.decoding.prefill import prefiller
from drafthead.decoding.runner import Runner
from drafthead.kernels import ops
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.models.workload import Workload
from tests.helpers import (
    DEVICE,
    editing_config,
    editing_tensors,
    random_head,
    random_prompts,
    without_stops,
)
from tests.models import families
from tests.models.families import CLOSE, TREE, check_logits, check_tree_pass, ids
from tests.models.hf.test_quantized import FP8, in_blocks
from tests.models.native.hybrids import HYBRID, VARIANTS, random_hybrid, with_long_memory

WIDE = {"nodes": 80, "width": 24, "depth": 4}  # with 48 tokens, even a random head's is accepted


def loaded(module, folder, **options):
    module.save_pretrained(folder)
    return load_pretrained(folder, "float32", DEVICE, **options), families.module_logits(module)


@pytest.fixture(scope="module")
def dense(tmp_path_factory, tiny_folder):
    """The model, its reference, and a head."""
    torch.manual_seed(0)
    folder = families.with_tokenizer(tmp_path_factory.mktemp("dense") / "model", tiny_folder)
    base, reference = loaded(random_hybrid("qwen3_5_text"), folder)
    return without_stops(base), reference, random_head(base, "mtp")


def assert_greedy(reference, prompts, results):
    for prompt, answer in zip(prompts, ids(results), strict=True):
        assert reference(prompt + answer[:-1])[len(prompt) - 1 :].argmax(-1).tolist() == answer


@pytest.mark.parametrize("family", VARIANTS)
def test_a_family_gives_transformers_logits_trains_a_head_and_decodes(folder, family):
    base, reference = loaded(random_hybrid(family), folder)
    check_logits(base.model, reference, random_prompts(70, 1, 2, 13))
    check_tree_pass(base.model, reference)
    check_tree_pass(base.model, reference, [5])
    families.check_second_turn(base, families.check_decoding(base, reference, folder), reference)


@pytest.mark.parametrize(
    "changes",
    [{"attention_bias": True, "linear_conv_kernel_dim": 2}, {"tie_word_embeddings": True}],
)
def test_a_configs_options_are_heeded(folder, changes):
    base, reference = loaded(random_hybrid("qwen3_5_text", **changes), folder)
    check_tree_pass(base.model, reference)


def vision_model(kind, tied=False, **changes):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = families.SIZES | HYBRID | VARIANTS[f"{kind}_text"] | changes
    text = {key: value for key, value in text.items() if value is not ...}
    tower = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
    config = AutoConfig.for_model(
        kind, text_config=text, vision_config=tower, tie_word_embeddings=tied
    )
    return with_long_memory(AutoModelForImageTextToText.from_config(config)).eval().to(DEVICE)


@pytest.mark.parametrize(("kind", "tied"), [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_the_language_model_is_read_from_inside_a_vision_model(folder, kind, tied):
    base, reference = loaded(vision_model(kind, tied), folder)
    check_tree_pass(base.model, reference)


@pytest.mark.parametrize("auto", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
def test_a_lora_of_the_language_model_or_of_the_vision_model_is_merged(folder, tmp_path, auto):
    pytest.importorskip("peft")
    vision_model("qwen3_5").save_pretrained(folder)
    module = getattr(import_module("transformers"), auto).from_pretrained(folder).to(DEVICE)
    tuned = families.with_lora(module, target_modules=["in_proj_qkv", "q_proj"])
    base, reference = loaded(tuned, tmp_path / "lora")
    check_tree_pass(base.model, reference)


def test_an_fp8_checkpoint_with_an_mtp_layer_is_dequantized(folder):
    module, stored = vision_model("qwen3_5", linear_value_head_dim=8), {}
    module.save_pretrained(folder)
    with editing_tensors(folder) as tensors, editing_config(folder) as config:
        for key, weight in tensors.items():
            if "language_model" in key and key.endswith(("_proj.weight", "in_proj_qkv.weight")):
                parts, rounded = in_blocks(key, weight)
                module.get_parameter(key).data.copy_(rounded)
                stored |= parts
        tensors |= stored | in_blocks("mtp.layers.0.mlp.up_proj.weight", torch.ones(48, 32))[0]
        config["quantization_config"] = FP8
    model = load_pretrained(folder, "float32", DEVICE).model
    check_tree_pass(model, families.module_logits(module))


@torch.no_grad()
def test_the_triton_kernels_prefill_verify_and_commit(folder):
    pytest.importorskip("triton")
    small = {
        "num_hidden_layers": 1,
        "layer_types": ["linear_attention"],
        "linear_num_value_heads": 2,
    }
    base, reference = loaded(random_hybrid("qwen3_5_text", **small), folder)
    (text,), cache = random_prompts(5), base.model.new_cache(1, 8)
    order, chain = torch.arange(5, device=DEVICE)[None], torch.ones(1, 2, 2, device=DEVICE).tril()
    tokens = torch.tensor([text], device=DEVICE)
    with ops.using("triton"):
        base.model.forward(tokens[:, :2], order[:, :2], cache)
        cache.lengths.add_(2)
        base.model.forward(tokens[:, 2:4], order[:, 2:4], cache, chain.bool())
        cache.commit(order[:, :2])
        cache.lengths.add_(2)
        cache.settle()
        hidden, _ = base.model.forward(tokens[:, 4:], order[:, 4:], cache)
    torch.testing.assert_close(base.model.output(hidden)[0].cpu(), reference(text)[4:], **CLOSE)


@pytest.mark.parametrize("chunk", [5, 512])
def test_ragged_prompts_refill_a_batch_under_a_wide_tree(dense, monkeypatch, chunk):
    (base, reference, head), prompts = dense, random_prompts(31, 1, 26, 25, 2, 30, 3)
    monkeypatch.setattr(base.model, "prefill_chunk", chunk)
    monkeypatch.setattr(prefiller, "MAX_CAPTURED_PROMPTS", 0)  # so that they share a prefill
    asked = {"max_new_tokens": 14, "batch_size": 4, "stop_token_ids": [7, 11]}
    results = Decoder(base, head, WIDE).generate(prompts, **asked)
    assert_greedy(reference, prompts, results)
    assert len({len(answer) for answer in ids(results)}) > 1
    assert any(result.tokens_per_step > 1.2 for result in results)


@pytest.fixture
def offsets(monkeypatch):
    """Where each prompt's prefill began."""
    found, write = [], Runner.write_requests
    monkeypatch.setattr(Runner, "write_requests", lambda *a: found.extend(a[3]) or write(*a))
    return found


def test_a_second_turn_continues_a_state_that_ended_in_mid_path_or_early(dense, offsets):
    (base, reference, head), prompts = dense, random_prompts(9, 12, 20, 5)
    decoder, asked = Decoder(base, head, WIDE), {"max_new_tokens": 14, "logprobs": True}
    first = ids(decoder.generate(prompts, stop_token_ids=list(range(3, 48, 6)), **asked))
    assert len({len(answer) for answer in first}) > 1
    turns = [prompt + answer + [7] for prompt, answer in zip(prompts, first, strict=True)]
    offsets.clear()
    results = decoder.generate(turns, **asked)
    assert sorted(offsets) == sorted(len(turn) - 2 for turn in turns)
    for ours, fresh in zip(results, Decoder(base).generate(turns, **asked), strict=True):
        assert ours.logprobs == pytest.approx(fresh.logprobs, abs=1e-4)
    assert_greedy(reference, turns, results)


def test_a_prompt_that_shares_only_part_of_the_last_text_starts_anew(dense, offsets):
    (base, reference, _), (prompt,) = dense, random_prompts(20)
    decoder = Decoder(base)
    for text in (prompt, prompt, prompt[:12] + [0] * 3):
        assert_greedy(reference, [text], decoder.generate([text], max_new_tokens=4))
    assert offsets == [0, 0, 0]


@pytest.mark.parametrize("length", [20, 340])
def test_a_bucket_pads_a_prefill_and_never_moves_its_start(dense, monkeypatch, offsets, length):
    """The second leaves no room for a bucket's padding before the context ends."""
    (base, reference, head), prompts = dense, random_prompts(length)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(prefiller, "uses_graphs", lambda *_: True)
        monkeypatch.setattr("drafthead.decoding.scheduler.capture_missing", lambda *_: None)
    decoder = Decoder(base, head, TREE)
    turns = [prompts[0] + decoder.generate(prompts, max_new_tokens=5)[0].token_ids + [7]]
    assert_greedy(reference, turns, decoder.generate(turns, max_new_tokens=5))
    assert offsets == [0, length + 4]


def test_the_recurrent_state_does_not_grow_with_the_text(dense):
    recurrent, per_token = 2 * (4 * 8 * 12 + 4 * 80), 2 * 2 * 16
    assert dense[0].model.new_cache(1, 100).nbytes == 4 * (recurrent + 100 * per_token)


def test_writing_data_leaves_room_for_the_recurrent_states_of_a_prefill(dense):
    model, room = dense[0].model, 1 << 20
    size = TextGenerator(dense[0], 0)._batch_size(20, room)
    assert room / 2 < model.new_cache(size, 20).nbytes + model.new_cache(size, 0).nbytes <= room


def test_invariance_and_the_adapter_are_refused(dense):
    with pytest.raises(InputError, match="when named, without device_map"):
        load_pretrained(dense[0].folder, device_map="auto")
    with pytest.raises(InputError, match="recurrent state"):
        Decoder(dense[0], invariant=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear_conv_kernel_dim": 9}, "linear_conv_kernel_dim"),
        ({"linear_num_key_heads": 0}, "linear_num_key_heads"),
        ({"linear_num_key_heads": 3}, "no multiple"),
        ({"head_dim": 4}, "no pairs to rotate"),
        ({"linear_key_head_dim": 4}, "in_proj_qkv"),
    ],
)
def test_a_bad_config_is_refused_by_name(folder, changes, message):
    random_hybrid("qwen3_5_text").save_pretrained(folder)
    with editing_config(folder) as config:
        config |= changes
    with pytest.raises(InputError, match=message):
        load_pretrained(folder, "float32", DEVICE)


def test_the_cost_model_tells_the_state_from_the_kv_cache(dense, tiny):
    windows, matrices = 4 * (2 * 2 * 8 + 4 * 12), 4 * 8 * 12
    assert Workload.of(dense[0].model).state == 2 * (windows + matrices) * 4  # two layers, fp32
    assert Workload.of(tiny.model).state == 0
