"""Block drafters in other projects' layouts.

block_heads/ has random heads for tests/formats/model, each made and saved by the code that its name
begins with: dflash 0.1.0 (z-lab), DeepSpec and speculators 0.9.0. The two DSpines hold one head,
vLLM 0.35's DSpine modules around z-lab's layers, with the keys of Tencent's and SpecForge's source.
recorded.safetensors has what that code computed for each of ROOTS: the `logits` along TEXT, before
any rescoring, and the greedy `chains` after a prompt that ends there.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from drafthead import Decoder, InputError, load_head
from drafthead.data.corpus import Corpus
from drafthead.data.packing import pack
from drafthead.export.block_writer import write_head
from drafthead.training.losses import LossSettings
from drafthead.training.objective import Objective, unroll_inputs
from tests.export.exporting import config_of, export
from tests.formats.released import base
from tests.helpers import composed, editing_config, editing_tensors, random_head, scrambled

FOLDER = Path(__file__).parent / "block_heads"
RECORDED = load_file(FOLDER / "recorded.safetensors")
HEADS = sorted({key.partition("/")[0] for key in RECORDED})
TEXT, ROOTS = [1, 9, 4, 30, 17, 17, 41, 6, 22, 35, 8, 13, 44, 27, 5, 19], range(5, 12)
WHOLE = pack(Corpus.of([(TEXT[:5], TEXT[5:])]), [0])
BATCH = WHOLE._replace(
    starts=WHOLE.starts[:, : len(ROOTS)], remaining=WHOLE.remaining[:, : len(ROOTS)]
)
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@torch.no_grad()
def logits_of(head, rescored=False):
    """[roots, depth, V], with the draft vocabulary in the order of its tokens."""
    head.attach(model := base().model)
    _, features = model.forward(BATCH.tokens, BATCH.positions, layers=head.layers)
    inputs = unroll_inputs(model, head, BATCH, features, head.max_depth)
    logits = [x @ head.output(0).T for x in head.unroll_for_training(*inputs)]
    logits = torch.stack(list(head.drafted_logits(*inputs)) if rescored else logits, dim=2)[0]
    return logits if head.token_ids is None else logits[..., head.token_ids.argsort()]


def written(head, folder):
    write_head(head, folder, None, str(base().folder))
    return folder


@pytest.mark.parametrize("name", HEADS)
def test_a_published_head_gives_its_makers_logits_and_chains(name):
    head = load_head(FOLDER / name)
    assert type(head).__name__.lower() == name.split("_")[1]
    torch.testing.assert_close(logits_of(head), RECORDED[f"{name}/logits"], **CLOSE)
    decoder = Decoder(base(), head, {"kind": "beam", "width": 1, "depth": head.max_depth})
    results = decoder.generate(
        [TEXT[:p] for p in ROOTS], max_new_tokens=2, trace=True, batch_size=7
    )
    assert [r.trace[0].tokens for r in results] == RECORDED[f"{name}/chains"].tolist()


@pytest.mark.parametrize("name", ["deepspec_dspark", "speculators_dflash2"])
def test_a_drafters_own_loss_is_its_makers(name):
    head = load_head(FOLDER / name)
    head.attach(base().model)
    settings = LossSettings(**composed("train", f"drafter={name.split('_')[1]}")["loss"])
    loss, _ = Objective(base().model, head, settings)(BATCH)
    torch.testing.assert_close(loss, RECORDED[f"{name}/loss"], **CLOSE)


@pytest.mark.parametrize("name", HEADS)
def test_a_published_head_can_be_saved_and_exported(name, tmp_path):
    head = load_head(FOLDER / name)
    head.save_pretrained(tmp_path / "ours")
    expected = logits_of(head, True)
    assert torch.equal(logits_of(load_head(tmp_path / "ours"), True), expected)
    exported = load_head(written(head, tmp_path))  # whose layers are sorted, which reorders a sum
    torch.testing.assert_close(logits_of(exported, True), expected, **CLOSE)


@pytest.mark.parametrize(("name", "kept"), [("deepspec_dspark", False), ("deepspec_dflash", True)])
def test_a_mere_copy_of_the_base_models_matrices_is_dropped(name, kept):
    head = load_head(FOLDER / name)
    head.attach(base().model)
    assert [key in head.state_dict() for key in ("embedding", "lm_head")] == [kept] * 2


def test_an_export_has_the_rows_and_layers_in_vllms_order(tmp_path):
    head = scrambled(random_head(base(), "dspark", layers=[2, 0, 2], draft_vocab_size=20, window=9))
    head.token_ids.copy_(head.token_ids.flip(0))
    out, _ = export(tmp_path, "speculators", head=head.cpu())
    config = config_of(out)
    assert config["aux_hidden_state_layer_ids"] == [0, 2]
    assert config["speculators_config"]["proposal_methods"][0]["speculative_tokens"] == 4
    assert config["transformer_layer_config"]["is_causal"] is False  # or vLLM's DSpark would be
    torch.testing.assert_close(logits_of(load_head(out)), logits_of(head), **CLOSE)


@pytest.mark.parametrize("kind", ["dflash", "dspark", "dflash2"])
def test_speculators_loads_an_export_with_our_logits(kind, tmp_path, monkeypatch):
    speculators = pytest.importorskip("speculators")
    vocabulary = None if kind == "dflash2" else 20
    head = scrambled(random_head(base(), kind, layers=[1, 2], draft_vocab_size=vocabulary))
    config = speculators.SpeculatorModelConfig.from_pretrained(written(head, tmp_path))
    config.transformer_layer_config._attn_implementation = "eager"
    theirs = speculators.SpeculatorModel.from_pretrained(tmp_path, config=config)
    anchors = torch.tensor(ROOTS), torch.ones(len(ROOTS), dtype=torch.bool)
    monkeypatch.setattr("speculators.models.dflash.core.select_anchors", lambda *_: anchors)
    tokens = BATCH.tokens
    hidden, features = base().model.forward(tokens, BATCH.positions, layers=head.layers)
    inputs = features[..., :32], tokens, tokens * 0 + 1, hidden, tokens * 0
    logits = theirs._backbone_forward(*inputs, max_anchors=len(ROOTS))[1].view(len(ROOTS), 4, -1)
    if kind == "dspark":
        previous = tokens[0, anchors[0][:, None] + torch.arange(4)]
        logits = logits + theirs.markov_head.block_bias(prev_token_ids=previous, hidden_states=None)
    torch.testing.assert_close(logits[:, head.first_slot :], logits_of(head), **CLOSE)


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("dspine", {"draft_vocab_size": 20}, "draft vocabulary"),
        ("dflash", {"causal": True}, "causal"),
    ],
)
def test_what_the_format_cannot_say_is_not_exported(tmp_path, kind, options, cause):
    with pytest.raises(InputError, match=cause):
        written(random_head(base(), kind, **options), tmp_path)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("zlab_dflash", "dflash_config.final_logit_softcapping", 30.0),
        ("zlab_dflash", "dflash_config.attention_value_scale", 0.7),
        ("zlab_dflash", "dflash_config.projector_type", "domino"),
        ("zlab_dflash", "dflash_config.mask_token_id", None),
        ("zlab_dflash", "dflash_config.target_layer_ids", [0.5, 1]),
        ("zlab_dflash", "input_embedding_scale", 4),
        ("zlab_dflash", "hidden_act", "gelu"),
        ("zlab_dflash", "num_hidden_layers", 10**9),
        ("zlab_dflash", "block_size", 64),
        ("zlab_dflash_window_yarn", "use_sliding_window", False),
        ("deepspec_dspark", "markov_head_type", "rnn"),
        ("speculators_dspark", "sample_from_anchor", None),
        ("speculators_dflash", "target_hidden_size", 32),
        ("speculators_dflash", "transformer_layer_config.attention_bias", True),
        ("tencent_dspine", "dflash_config.selected_prefix_terminal", True),
        ("tencent_dspine", "dflash_config.selected_prefix_feature_layers", [2]),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(tmp_path, name, key, value):
    folder, (group, _, key) = shutil.copytree(FOLDER / name, tmp_path / "head"), key.rpartition(".")
    with editing_config(folder) as config:
        (config[group] if group else config)[key] = value
    with pytest.raises(InputError, match=key):
        load_head(folder)


def test_a_tensor_that_is_not_applied_is_refused_by_name(tmp_path):
    folder = shutil.copytree(FOLDER / "tencent_dspine", tmp_path / "head")
    with editing_tensors(folder) as tensors:
        tensors["selected_prefix_bridge.out.weight"] += 1
    with pytest.raises(InputError, match=r"out\.weight must be zero"):
        load_head(folder)


def test_specforges_dspark_has_deepspecs_keys_in_a_dflash_config(tmp_path):
    folder = shutil.copytree(FOLDER / "deepspec_dspark", tmp_path / "head")
    with editing_config(folder) as config:
        moved = [key for key in config if key.startswith(("markov", "mask", "target_layer"))]
        config["dflash_config"] = {key: config.pop(key) for key in moved}
        config["dflash_config"] |= {"projector_type": "dspark", "attention_mode": "gqa"}
        config["architectures"] = ["DSparkDraftModel"]
    torch.testing.assert_close(
        logits_of(load_head(folder)), RECORDED["deepspec_dspark/logits"], **CLOSE
    )
