"""tests/export/test_block_heads.py compares DSpark's and DFlash2's losses with their makers'."""

import math

import pytest
import torch
import torch.nn.functional as F

from drafthead import InputError
from drafthead.commands.common.config import settings_of
from drafthead.data.corpus import Corpus
from drafthead.data.packing import pack
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.training.losses import LossSettings
from drafthead.training.objective import Objective, unroll_inputs
from tests.helpers import DEVICE, composed, random_head, random_prompts, scrambled

KINDS = ["dflash", "dspark", "dflash2", "dspine"]
SETTINGS = {kind: composed("train", f"drafter={kind}")["loss"] for kind in KINDS}


def objective_of(base, kind, loss=None, **options):
    head = scrambled(random_head(base, kind, **options))
    return Objective(base.model, head, LossSettings(**SETTINGS[loss or kind]))


def row(answer=12):
    return pack(Corpus.of([random_prompts(4, answer)]), [0]).to(DEVICE)


def test_a_drafter_brings_its_loss_unless_another_is_named():
    assert SETTINGS["dflash"]["kind"] == "ce"
    for kind, gamma in zip(KINDS, (7, 4, 4, 7), strict=True):
        assert SETTINGS[kind]["depth_decay"] == pytest.approx(math.exp(-1 / gamma), abs=1e-4)
    assert composed("train", "drafter=dspine", "loss=kl")["loss"] == composed("train")["loss"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("kind", KINDS)
def test_its_own_loss_reaches_every_weight_of_a_drafter(tiny_folder, kind, dtype):
    objective = objective_of(load_pretrained(tiny_folder, dtype, DEVICE), kind, draft_vocab_size=30)
    objective.mixed = dtype == "bfloat16"  # a GPU with only float16 has no autocast
    objective(row())[0].backward()
    for name, weight in objective.named_parameters():
        assert 0 < weight.grad.norm() < math.inf, name


def test_dsparks_loss_never_joins_its_two_output_matrices(tiny, monkeypatch):
    objective = objective_of(tiny, "dspark")
    monkeypatch.setattr(objective.head, "output", None)
    assert objective(row())[0].isfinite()


def test_a_loss_names_the_drafter_that_it_needs(tiny):
    with pytest.raises(InputError, match="loss=dspine trains only drafter=dspine, not dflash"):
        objective_of(tiny, "dflash", "dspine")(row())


@torch.no_grad()
def test_dspines_loss_is_its_three_terms(tiny):
    objective, model = objective_of(tiny, "dspine", num_layers=2, transition_top_k=12), tiny.model
    head, batch = objective.head, row()
    batch = batch._replace(starts=batch.starts[:, :9], remaining=batch.remaining[:, :9])
    objective.loss.progress.fill_(0.5)  # past the warm-up and the curriculum
    hidden, features = model.forward(batch.tokens, batch.positions, layers=head.layers)
    embed, roots, tokens = unroll_inputs(model, head, batch, features, 3)
    slots = batch.starts[0, :, None] + torch.arange(1, 4, device=DEVICE)
    labels, p = batch.tokens[0, slots + 1], model.output(hidden[0, slots]).softmax(-1)
    q = (head.run_block(embed, roots, 3)[0] @ head.lm_head.T).softmax(-1)
    rescored = torch.cat(list(head.drafted_logits(embed, roots, tokens))).transpose(0, 1).exp()
    among = torch.zeros_like(q).scatter(-1, q.topk(12).indices, 1)
    p_among, q_among = (F.normalize(x * among, p=1, dim=-1) for x in (p, rescored))
    ce, ce_among = (-x.gather(-1, labels[..., None])[..., 0].log() for x in (q, q_among))
    l1 = (p - q).abs().sum(-1) + (p_among - q_among).abs().sum(-1)
    distance = sum(
        1 - F.cosine_similarity(head.readouts[i](x[0]), head.codes[labels], dim=-1)
        for i, (x, _, _) in enumerate(head.run_layers(embed, roots, 3))
    )
    weights = F.normalize(torch.exp(-torch.arange(3, device=DEVICE) / 7), p=1, dim=0)
    terms = 0.1 * (ce + ce_among.nan_to_num(posinf=0)) + 0.9 * l1
    terms += 0.5 * (ce.mean(0) @ weights) * distance
    assert 0 < ce_among.isinf().sum() < ce.numel()  # some labels are candidates, and some are not
    torch.testing.assert_close(objective(batch)[1], terms.mean(0), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_dspines_curriculum_fades_out_in_the_first_third(tiny):
    objective, batch = objective_of(tiny, "dspine"), row(300)
    _, features = tiny.model.forward(batch.tokens, batch.positions, layers=objective.head.layers)
    inputs = unroll_inputs(tiny.model, objective.head, batch, features, 3)
    *_, plain = objective.head.unroll_for_training(*inputs)
    for progress, share in ((0, 0.5), (1 / 6, 0.5), (1 / 4, 0.25), (1 / 3, 0), (1, 0)):
        objective.loss.progress.fill_(progress)
        *_, (vectors, _) = objective.loss.unroll(objective.head, *inputs)
        changed = ((vectors - plain).abs().amax(-1) > 1e-4).float().mean()
        assert changed.item() == pytest.approx(share, abs=share / 3)


def test_a_kind_beside_a_block_drafters_loss_is_refused():
    with pytest.raises(InputError, match="set loss=ce"):
        settings_of(LossSettings, composed("train", "drafter=dspark", "loss.kind=ce"), "loss")
