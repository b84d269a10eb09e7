import json

import pytest
import torch
from safetensors.torch import save_file

from drafthead import Decoder, InputError
from drafthead.data.corpus import Corpus
from drafthead.decoding.decoder import TreeDecoder
from drafthead.export.checkpoint import read_checkpoint
from drafthead.kernels import ops
from drafthead.kernels.modes import INVARIANT
from drafthead.kernels.quantization import Quantized, quantize
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.models.loading.weights import fingerprint
from drafthead.models.native.model import NativeModel
from tests.commands.running import assert_one_sentence, command, evaluate, train
from tests.helpers import DEVICE, random_prompts, without_stops, write_jsonl
from tests.models import families
from tests.models.families import BRIEFLY, TREE, check_decoding, check_logits, check_tree_pass, ids

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
IN_TRANSFORMERS = {
    "mistral": {"sliding_window": 8},
    "mistral, short window": {"sliding_window": 3},
    "mistral, no window": {"sliding_window": None, "head_dim": 16},
    "qwen2": {"tie_word_embeddings": True},
    "qwen2, one layer slides": {
        "use_sliding_window": True,
        "sliding_window": 8,
        "max_window_layers": 1,
    },
    "qwen2, unused window": {"use_sliding_window": False, "sliding_window": 8},
    "qwen3": {"head_dim": 16},
    "qwen3, yarn and biases": {
        "head_dim": 8,
        "attention_bias": True,
        "rope_parameters": {**YARN, "original_max_position_embeddings": 96},
    },
    "smollm3": {"no_rope_layer_interval": 2},
    "smollm3, the layer without rope slides": {
        "no_rope_layers": [0, 1],
        "use_sliding_window": True,
        "sliding_window": 8,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "smollm3, yarn": {
        "no_rope_layer_interval": 2,
        "rope_parameters": {**YARN, "original_max_position_embeddings": 96},
    },
}
JAIS = {
    "jais": {
        "scales": (3.0, 1 / 8, 0.6),
        "mup_embeddings_scale": 3.0,
        "mup_scale_qk_dot_by_d": True,
        "mup_output_alpha": 2.0,
        "mup_width_scale": 0.3,
        "tie_word_embeddings": False,
    },
    "jais, older keys": {
        "scales": (2.0, 1 / 8, 0.5),
        "embeddings_scale": 2.0,
        "scale_qk_dot_by_d": True,
        "width_scale": 0.5,
    },
    "jais, own slopes": {"scales": (1, 8**-0.5, 1), "slopes": torch.linspace(0.01, 0.8, 6)},
}
FAMILIES = ["mistral", "qwen2", "qwen3", "smollm3", "jais", "cogvlm"]
IMAGES = {
    name: torch.randn(rows, 32, generator=torch.Generator().manual_seed(rows))
    for name, rows in (("cat", 7), ("dog.png", 12))
}
CAT, DOG = [48] * 7, [49] * 12
WITH_IMAGES = [[1, *CAT, 5, 6], [1, 9, 9], [*DOG, 7, *CAT], [1, *CAT, 4, *CAT, 8]]


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return families.with_tokenizer(tmp_path / "model", tiny_folder)


def make(folder, variant, dtype="float32", **options):
    """The loaded model, and its reference."""
    if variant in JAIS:
        reference = families.save_jais(folder, **JAIS[variant])
    elif variant.startswith("cogvlm"):
        of_items, options["images"] = families.save_cogvlm(folder, variant == "cogvlm2"), IMAGES

        def reference(tokens):
            items, features = [], list(IMAGES.values())
            while tokens:
                image = features[tokens[0] - 48] if tokens[0] >= 48 else None
                items.append(tokens[0] if image is None else image)
                tokens = tokens[1 if image is None else len(image) :]
            return of_items(items)

    else:
        module = families.random_module(variant.partition(",")[0], **IN_TRANSFORMERS[variant])
        module.save_pretrained(folder)
        reference = families.module_logits(module)
    base = load_pretrained(folder, dtype, DEVICE, **options)
    assert isinstance(base.model, NativeModel)
    return base, reference


@pytest.mark.parametrize("variant", [*IN_TRANSFORMERS, *JAIS, "cogvlm", "cogvlm2"])
def test_texts_and_trees_give_the_references_logits(folder, variant):
    base, reference = make(folder, variant)
    check_logits(base.model, reference)
    check_tree_pass(base.model, reference)
    check_tree_pass(base.model, reference, [5])
    if base.model.image_count:
        check_logits(base.model, reference, [[*text, 2] for text in WITH_IMAGES])
        check_tree_pass(base.model, reference, WITH_IMAGES[2])
        assert base.model.prefill_chunk is None
        base = load_pretrained(folder, "float32", DEVICE)
    families.check_chunked_prefill(base.model, reference)


@pytest.mark.parametrize("tied", [True, False])
def test_smollm3_has_the_identity_that_the_adapter_gives_it(folder, tied):
    """Released heads and token caches for it were made through the adapter."""
    families.random_module("smollm3", tie_word_embeddings=tied).save_pretrained(folder)
    native, adapted = (load_pretrained(folder, device_map=each) for each in (None, "auto"))
    assert (native.model.module, type(adapted.model).__name__) == (None, "Adapter")
    assert native.model.spec == adapted.model.spec
    assert native.model.context_length == adapted.model.context_length
    assert native.chat.fingerprint() == adapted.chat.fingerprint()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("variant", ["qwen2", "qwen3", "jais", "mistral"])
@torch.no_grad()
def test_an_invariant_prefill_equals_decode_steps_bit_for_bit(folder, variant, dtype):
    model = make(folder, variant, dtype)[0].model
    if model.why_not_invariant:
        pytest.skip(model.why_not_invariant)
    tokens = torch.tensor(random_prompts(45), device=DEVICE)

    def run(sizes, tree_mask=None):
        cache, states = model.new_cache(1, 64), []
        for chunk in tokens.split(sizes, dim=1):
            positions = cache.lengths[:, None] + torch.arange(chunk.shape[1], device=DEVICE)
            states.append(model.forward(chunk, positions, cache, tree_mask, layers=(1,))[1])
            cache.lengths.add_(chunk.shape[1])
        return torch.cat(states, 1), cache.data

    with INVARIANT.on():
        decoded = run(1, torch.ones(1, 1, 1, dtype=torch.bool, device=DEVICE))
        assert all(map(torch.equal, run([7, 1, 37]), decoded))


@pytest.mark.parametrize("variant", ["mistral, short window", "qwen3", "smollm3", "jais"])
def test_the_kernels_give_them_too(folder, variant):
    pytest.importorskip("triton")
    base, reference = make(folder, variant)
    with ops.using("triton"):
        check_tree_pass(base.model, reference)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_head_trains_and_decodes_as_plain_decoding_does(folder, family):
    base, reference = make(folder, family)
    prompts, loss = (WITH_IMAGES, "ce") if family == "cogvlm" else (None, "kl")
    check_decoding(base, reference, folder, prompts, loss=loss)
    checkpoint = read_checkpoint(folder, (family,))  # what an export checks a head against
    assert fingerprint(checkpoint.tensors) == base.model.spec.fingerprint


@pytest.mark.parametrize("family", FAMILIES)
def test_invariant_decoding_is_exact_in_half_precision_or_refused(folder, family):
    base = without_stops(make(folder, family, "bfloat16")[0])
    if family == "mistral" and ops.uses_triton(DEVICE):
        with pytest.raises(InputError, match="sliding window"):
            TreeDecoder(base, invariant=True)
        return
    prompts = WITH_IMAGES[2:] if family == "cogvlm" else [[5, 6] * 6, list(range(3, 40))]
    asked = {"max_new_tokens": 16, "repetition_penalty": 0.7}  # which gives lookup its repeats
    plain = TreeDecoder(base, invariant=True).generate(prompts, batch_size=1, **asked)
    drafted = TreeDecoder(base, None, TREE, lookup=True, invariant=True).generate(prompts, **asked)
    assert ids(drafted) == ids(plain)
    assert any(result.tokens_per_step > 1 for result in drafted)


@pytest.mark.parametrize(("dtype", "most"), [("float32", 1e-4), ("fp16", 4e-3), ("bf16", 0.03)])
def test_alibi_keeps_its_precision_far_into_a_text(folder, dtype, most):
    base, reference = make(folder, "jais, own slopes", dtype)
    (text,) = random_prompts(800)
    expected = reference(text)[-300:]
    found = families.packed_logits(base.model, text)[-300:]
    assert (found - expected).norm() / expected.norm() < most


@pytest.mark.parametrize(
    "changes", [{"alibi_scaling": {"factor": 2}}, {"activation_function": "gelu"}]
)
def test_a_jais_that_would_run_wrongly_is_refused(folder, changes):
    families.save_jais(folder, (1, 1, 1), **changes)
    with pytest.raises(InputError, match=r"has alibi_scaling|activation 'gelu'"):
        load_pretrained(folder)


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


def test_a_head_is_trained_and_measured_on_text_that_follows_an_image(folder, tmp_path):
    families.save_cogvlm(folder)
    save_file(IMAGES, tmp_path / "images.safetensors")
    asked = [{"prompt": f"<image:{name}>what is {i}?"} for i in range(4) for name in IMAGES]
    write_jsonl(tmp_path / "asked.jsonl", asked)
    images, evals = "model.images=images.safetensors", "max_new_tokens=12 bench.limit=2"
    train(
        tmp_path,
        folder,
        images,
        *BRIEFLY,
        "data.path=asked.jsonl",
        "questions=asked.jsonl",
        f"+evals.after='{evals}'",
    )
    (cache,) = tmp_path.glob("outputs/cache/*.safetensors")
    assert {48, 49} <= set(Corpus.load(cache).tokens.tolist())
    assert json.loads((tmp_path / "run/after/results.json").read_bytes())["equal_to_plain"] == 2
    outcome = command(tmp_path, "eval", "bench.path=asked.jsonl")
    assert "<image:cat>" in outcome.err


def test_images_take_their_places_in_a_prompt_and_in_the_token_caches_key(folder, tiny):
    base, _ = make(folder, "cogvlm")
    assert base.chat.encode_rendered(["<s><image:dog.png>a<image:cat>"]) == [[1, *DOG, 3, *CAT]]
    other = load_pretrained(folder, images=IMAGES | {"cat": IMAGES["cat"][None] + 1})
    assert other.chat.fingerprint() != base.chat.fingerprint()
    with pytest.raises(InputError, match="only a part of the image"):
        TreeDecoder(base).generate([[1, *CAT[1:]]])
    with pytest.raises(InputError, match=r"'cat' must be .* \[rows, 32\]"):
        Decoder.from_pretrained(folder, images={"cat": torch.zeros(5, 31)})
    with pytest.raises(InputError, match="Only CogVLM"):
        Decoder.from_pretrained(tiny.folder, images=IMAGES)


def test_a_checkpoint_without_a_tokenizer_takes_another(tmp_path, tiny):
    families.save_cogvlm(tmp_path)
    with pytest.raises(InputError, match="no tokenizer"):
        Decoder.from_pretrained(tmp_path)
    decoder = Decoder.from_pretrained(tmp_path, tokenizer=tiny.folder)
    assert decoder.encode("hello") == TreeDecoder(tiny).encode("hello")
