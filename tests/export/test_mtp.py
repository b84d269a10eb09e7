"""A checkpoint's MTP layer. transformers has none, but has the decoder layer that it is made of."""

import json

import pytest
import torch
from safetensors.torch import load_file

from drafthead import Decoder, InputError, load_head
from drafthead.drafters import mtp
from drafthead.drafters.mtp import MTP
from drafthead.models.loading.pretrained import load_pretrained
from tests.commands.running import CHATS, EVAL, succeed
from tests.export.exporting import draft_logits
from tests.helpers import DEVICE, editing_tensors, random_prompts, write_jsonl
from tests.models.families import CLOSE, TREE, ids, with_tokenizer
from tests.models.native.hybrids import VARIANTS, random_hybrid


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return with_tokenizer(tmp_path / "model", tiny_folder)


def save_with_mtp(folder, family):
    """Returns the logits at three depths after a text, as a function of its tokens."""
    model = random_hybrid(family).cpu()
    body = random_hybrid(family, num_hidden_layers=1, layer_types=["full_attention"]).cpu()
    model.save_pretrained(folder)
    body.save_pretrained(folder.parent / "body")
    fc, (embedding_gain, hidden_gain) = 0.16 * torch.randn(32, 64), 0.3 * torch.randn(2, 32)
    with editing_tensors(folder) as tensors:
        for key, tensor in load_file(folder.parent / "body/model.safetensors").items():
            if "embed_tokens" not in key and "lm_head" not in key:
                tensors["mtp." + key.removeprefix("model.").removeprefix("language_model.")] = (
                    tensor
                )
        tensors["mtp.fc.weight"] = fc
        tensors["mtp.pre_fc_norm_embedding.weight"] = embedding_gain.clone()
        tensors["mtp.pre_fc_norm_hidden.weight"] = hidden_gain.clone()

    def normed(x, gain):
        return torch.rms_norm(x, (32,), 1 + gain, 1e-6)

    @torch.no_grad()
    def logits(tokens):
        """Each depth appends a position, as in vLLM."""
        states = model.model(tokens[None, :-3], use_cache=False).last_hidden_state
        for _ in range(3):
            embeddings = model.model.embed_tokens(tokens[None, 1 : states.shape[1] + 1])
            x = torch.cat([normed(embeddings, embedding_gain), normed(states, hidden_gain)], 2)
            out = body.model(inputs_embeds=x @ fc.T, use_cache=False).last_hidden_state
            states = torch.cat([states, out[:, -1:]], 1)
        return model.lm_head(states[0, -3:])

    return logits


@pytest.mark.parametrize("family", VARIANTS)
def test_the_layer_gives_the_references_logits_stored_or_frozen(folder, family, monkeypatch):
    monkeypatch.setattr(mtp, "TRAINING_CHANNELS", 48)  # several groups of experts
    reference, tokens = save_with_mtp(folder, family), torch.tensor(random_prompts(12)[0])
    load_head(folder).save_pretrained(folder.parent / "head")
    head, model = load_head(folder.parent / "head"), load_pretrained(folder, "float32", "cpu").model
    head.attach(model)
    features = model.forward(tokens[None, :9], torch.arange(9)[None])[1][0]
    for each in (head, head.for_decoding(model)):
        found = draft_logits(each, features, model.embed(tokens[1:]))[:, -1]
        torch.testing.assert_close(found, reference(tokens), **CLOSE)

    base, prompts = load_pretrained(folder, "float32", DEVICE), random_prompts(7, 2)
    ours, plain = Decoder(base, load_head(folder), TREE), Decoder(base)
    assert ids(ours.generate(prompts, max_new_tokens=12)) == ids(
        plain.generate(prompts, max_new_tokens=12)
    )


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_fine_tuning_starts_from_the_layer_and_moves_every_weight(folder, tmp_path, family):
    save_with_mtp(folder, family)
    write_jsonl(tmp_path / "chats.jsonl", CHATS)
    budget = "data.path=chats.jsonl", "data.regenerate=false", "train.max_steps=3"
    settings = "model=of_head", f"init_head={folder}", "train.batch_tokens=128", "optimizer.lr=1e-4"
    succeed(tmp_path, "train", "output_dir=run", *settings, *budget)
    before, after = load_head(folder), load_head(tmp_path / "run")
    assert type(after) is MTP
    trained = load_file(max((tmp_path / "run/checkpoints").iterdir()))
    for name, weight in before.state_dict().items():
        assert 0 < (trained[f"head/{name}"] - weight).abs().max() < 0.01, name
    succeed(
        tmp_path, "eval", "output_dir=eval", f"head={folder}", *EVAL, "bench.transformers_prompts=1"
    )
    results = json.loads((tmp_path / "eval/results.json").read_bytes())
    assert results["equal_to_plain"] == results["prompts"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: [t.pop(key) for key in list(t) if key.startswith("mtp.")], "has no MTP layer"),
        (lambda t: t.pop("mtp.norm.weight"), "lacks the tensor mtp.norm.weight"),
        (lambda t: t.update({"mtp.layers.1.input_layernorm.weight": torch.ones(32)}), "layers.1"),
        (lambda t: t.update({"mtp.fc.weight": torch.ones(32, 64).char()}), "is quantized"),
    ],
)
def test_a_layer_that_cannot_be_read_is_refused_and_its_model_loads(folder, damage, message):
    save_with_mtp(folder, "qwen3_5_text")
    with editing_tensors(folder) as tensors:
        damage(tensors)
    with pytest.raises(InputError, match=message):
        load_head(folder)
    assert load_pretrained(folder, "float32", DEVICE).model.spec.num_layers == 3
