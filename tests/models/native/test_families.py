import pytest
import torch

from drafthead import InputError
from drafthead.decoding.decoder import TreeDecoder
from drafthead.export.base_weights import read_checkpoint
from drafthead.kernels import ops
from drafthead.kernels.modes import INVARIANT
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.models.loading.weights import fingerprint
from tests.helpers import DEVICE, random_prompts, without_stops
from tests.models import families
from tests.models.families import TREE, check_decoding, check_logits, check_tree_pass, ids
from tests.models.native.variants import FAMILIES, IN_TRANSFORMERS, JAIS, WITH_IMAGES, make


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
@pytest.mark.parametrize("variant", ["qwen2", "qwen3", "qwen3_moe", "jais", "mistral"])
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
def test_the_triton_kernels_give_the_references_logits(folder, variant):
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
