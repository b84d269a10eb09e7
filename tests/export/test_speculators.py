import pytest
import torch
from safetensors.torch import load_file

from drafthead import Decoder, InputError, load_head
from tests.export.exporting import config_of, draft_logits, export, refusal
from tests.helpers import editing_config, random_head, save_tiny_model

LAYERS = "eagle_aux_hidden_state_layer_ids"
YARN = {"rope_type": "yarn", "factor": 6.0, "original_max_position_embeddings": 64}
VARIANTS = [
    {},
    {"norm_before_residual": True, "eps": 0.01},
    {"feature_norms": 1, "norm_before_residual": True, "norm_output": True},
    {"feature_norms": 3, "norm_output": True},
    {"windows": [3, None], "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    {"windows": [None, 3], "qk_norm": True, "rope_scaling": YARN},
]


def eagle(tiny, **options):
    head = random_head(tiny, "eagle3", **{"layers": [0, 1, 2], "draft_vocab_size": 20} | options)
    for name, tensor in head.state_dict().items():
        if name.endswith(("norm.weight", ".scale")):
            tensor.uniform_(0.5, 1.5)
    if head.token_ids is not None:
        head.token_ids.copy_(head.token_ids.flip(0))
    return head


def our_logits(head, states, embeddings):
    """`states` are the inputs of each of the base model's layers."""
    return draft_logits(head, torch.cat([*states[head.layers], states[0]], dim=-1), embeddings)


@pytest.fixture
def exported(tiny, tmp_path):
    return export(tmp_path, "speculators", "depth=4", head=eagle(tiny))[0]


@pytest.mark.parametrize(
    "options", [*VARIANTS, {"layers": [2, 0, 2]}, {"layers": [1], "draft_vocab_size": None}]
)
def test_an_export_imports_with_the_same_logits(tiny, tmp_path, options):
    head, inputs = eagle(tiny, **options), (torch.randn(3, 6, 32), torch.randn(8, 32))
    out, _ = export(tmp_path, "speculators", head=head)
    assert config_of(out)[LAYERS] == sorted(set(head.layers))
    torch.testing.assert_close(our_logits(load_head(out), *inputs), our_logits(head, *inputs))


def test_it_has_what_vllm_reads(tiny, exported, tmp_path):
    config, tensors = config_of(exported), load_file(exported / "model.safetensors")
    assert config["speculators_config"]["proposal_methods"][0]["speculative_tokens"] == 4
    verifier = {"name_or_path": str(tiny.folder), "architectures": ["LlamaForCausalLM"]}
    assert config["speculators_config"]["verifier"] == verifier
    assert (config["draft_vocab_size"], config["norm_before_residual"]) == (20, False)
    assert torch.equal(
        tensors["embed_tokens.weight"],
        tiny.model.embed(torch.arange(48, device=tiny.model.device)).cpu(),
    )
    drafted = sorted(load_head(tmp_path / "head").token_ids.tolist())
    assert (tensors["d2t"] + torch.arange(20)).tolist() == drafted
    assert tensors["t2d"].nonzero().flatten().tolist() == drafted


def test_a_base_model_of_other_sizes_is_refused(tiny, tmp_path):
    other = save_tiny_model(tmp_path / "other", num_hidden_layers=4)
    assert "num_hidden_layers 3" in refusal(tmp_path, "speculators", head=eagle(tiny), model=other)


def test_an_import_decodes_and_takes_the_default_layers_from_its_base_model(tiny, exported):
    with editing_config(exported) as config:
        del config[LAYERS]
    decoders = Decoder(tiny, load_head(exported), {"nodes": 16}), Decoder(tiny)
    ours, plain = (decoder.generate("hello", max_new_tokens=12) for decoder in decoders)
    assert (ours.token_ids, decoders[0].head.layers) == (plain.token_ids, [2, 1, 0])


def test_a_layer_that_the_base_model_lacks_is_refused(tiny, exported):
    with editing_config(exported) as config:
        config[LAYERS] = [0, 1, 7]
    with pytest.raises(InputError, match="from 0 to 2, not 7"):
        Decoder(tiny, load_head(exported))


@pytest.mark.parametrize(
    ("change", "layer_change", "words"),
    [
        ({"speculators_model_type": "mtp"}, {}, "'mtp'"),
        ({"target_hidden_size": 64}, {}, "target_hidden_size 64"),
        ({"fc_norm": True, "norm_before_fc": True}, {}, "cannot both"),
        ({"draft_vocab_size": 21}, {}, "has the shape"),
        ({"norm_before_fc": True}, {}, "lacks the tensor input_norm.weight"),
        ({"speculators_config": {}}, {}, "lacks the key 'verifier'"),
        ({LAYERS: "2,3"}, {}, "whole number"),
        ({}, {"model_type": "gemma"}, "'gemma'"),
        ({}, {"rms_norm_eps": "small"}, "rms_norm_eps.*'small'"),
        ({}, {"num_hidden_layers": 2}, "lacks the tensor layers.1"),
        ({}, {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
    ],
)
def test_what_our_head_does_not_compute_is_refused(exported, change, layer_change, words):
    with editing_config(exported) as config:
        config |= change
        config["transformer_layer_config"] |= layer_change
    with pytest.raises(InputError, match=words):
        load_head(exported)


def test_only_a_head_trained_here_has_our_window(exported):
    assert load_head(exported).windows == [2048]
    with editing_config(exported) as config:
        config["speculators_version"] = "0.9.0"
    assert load_head(exported).options["windows"] == [None]


def test_windows_of_two_sizes_are_refused(tiny, tmp_path):
    head = eagle(tiny, windows=[4, 8])
    assert "one sliding window" in refusal(tmp_path, "speculators", head=head)


@pytest.mark.parametrize("options", [*VARIANTS, {"layers": [2, 0, 2], "draft_vocab_size": None}])
def test_speculators_gives_our_logits_and_saves_a_head_that_we_load(tiny, tmp_path, options):
    speculators = pytest.importorskip("speculators")
    head = eagle(tiny, **options)
    out, _ = export(tmp_path, "speculators", head=head)
    config = speculators.SpeculatorModelConfig.from_pretrained(out)
    config.transformer_layer_config._attn_implementation = "eager"
    theirs = speculators.SpeculatorModel.from_pretrained(out, config=config)

    states, tokens, found = torch.randn(3, 8, 32), torch.randint(48, (8,)), []
    theirs.lm_head.register_forward_hook(lambda _, __, logits: found.append(logits[0, :6]))
    features = torch.cat(list(states[theirs.target_layer_ids]), dim=-1)
    with torch.no_grad():
        theirs(features[None], tokens[None], torch.zeros_like(tokens)[None], ttt_steps=3)
    drafted = slice(None) if theirs.d2t is None else theirs.d2t + torch.arange(20)

    theirs.save_pretrained(tmp_path / "saved")
    inputs = states[:, :6], tiny.model.embed(tokens.to(tiny.model.device)).cpu()
    for ours in (head, load_head(tmp_path / "saved")):
        torch.testing.assert_close(our_logits(ours, *inputs)[..., drafted], torch.stack(found))
