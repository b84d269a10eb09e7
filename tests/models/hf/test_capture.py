import pytest
import torch

from drafthead.decoding.decoder import TreeDecoder
from drafthead.kernels import ops
from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import DEVICE, random_prompts
from tests.models.families import LLAMA4, TREE, check_tree_pass, module_logits, random_module

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}


def held(tiny, family="llama", attention="sdpa", **changes):
    module = random_module(family, **changes)
    module.config._attn_implementation = attention
    return module, lambda: load_pretrained(module, tokenizer=tiny.chat.tokenizer)


@pytest.mark.parametrize(
    ("family", "attention", "changes", "uses_kernel"),
    [
        ("granite", "sdpa", {"attention_multiplier": 0.7}, True),
        ("phi3", "sdpa", {"sliding_window": 8}, True),
        ("llama", "eager", {}, False),
        ("llama4_text", "sdpa", LLAMA4 | {"moe_layers": []}, False),
    ],
)
def test_a_pass_of_static_shapes_gives_transformers_logits(
    tiny, family, attention, changes, uses_kernel
):
    module, load = held(tiny, family, attention, **changes)
    model = load().model
    assert (model.why_not_captured, model.can_capture_step) == (None, True)
    assert model.uses_kernel == model.can_capture_prefill == uses_kernel
    model.reads_whole_cache = True  # as on a GPU
    with ops.using("triton" if family == "phi3" else "auto"):
        check_tree_pass(model, module_logits(module))
    assert module.config._attn_implementation == attention


def test_a_model_that_edits_its_mask_keeps_its_own_attention(tiny):
    module, load = held(tiny)

    def edit(_, args, given):
        mask = given["attention_mask"]
        return args, given | {"attention_mask": None if mask is None else mask.clone()}

    module.model.layers[1].register_forward_pre_hook(edit, with_kwargs=True)
    model = load().model
    assert (model.uses_kernel, model.can_capture_step) == (False, True)
    check_tree_pass(model, module_logits(module))


SYNCS = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist() if x.shape[1] == 1 else None,
    "where": lambda x: torch.where(x > 0),
    "tensor": lambda x: torch.tensor([1.0], device=x.device),
    "__getitem__": lambda x: x[:, [0]],
}


@pytest.mark.parametrize("call", SYNCS)
def test_a_model_that_syncs_is_not_captured_and_says_why(tiny, call):
    module, load = held(tiny)

    def hook(_, args, out):
        SYNCS[call](out)

    module.model.norm.register_forward_hook(hook)
    model = load().model
    assert model.can_capture_step is model.can_capture_prefill is False
    assert f"syncs with the host ({call} in <lambda>" in model.why_not_captured


@pytest.mark.skipif(DEVICE.type != "cuda", reason="only a GPU has a sync debug mode")
def test_a_sync_inside_an_op_is_found(tiny):
    module, load = held(tiny)

    def hook(_, args, out):
        torch.repeat_interleave(out.new_ones(3, dtype=torch.int64))

    module.model.norm.register_forward_hook(hook)
    assert "synchronizing" in load().model.why_not_captured
    assert torch.cuda.get_sync_debug_mode() == 0


@pytest.mark.parametrize(
    ("attention", "changes"), [("sdpa", {}), ("eager", {}), ("sdpa", {"rope_parameters": DYNAMIC})]
)
def test_it_decodes_as_transformers_does_in_a_graph_or_not(tiny, attention, changes):
    module, load = held(tiny, attention=attention, **changes)
    decoder, prompts = TreeDecoder(load(), None, TREE, lookup=True), random_prompts(4, 9)
    results = decoder.generate(prompts, max_new_tokens=12)
    for prompt, result in zip(prompts, results, strict=True):
        logits = module_logits(module)(prompt + result.token_ids[:-1])
        assert result.token_ids == logits[len(prompt) - 1 :].argmax(-1).tolist()
    has_graphs = any(static.captured for static in decoder.scheduler.pool.idle)
    assert has_graphs == (DEVICE.type == "cuda" and not changes)
