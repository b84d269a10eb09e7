"""tests/export/test_block_heads.py compares DSpark's and DFlash2's losses with their makers'."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from drafthead import InputError
from drafthead.commands.common.config import settings_of
from drafthead.data.corpus import Corpus
from drafthead.data.packing import pack
from drafthead.kernels import ops
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.training.block_losses import DSpineLoss
from drafthead.training.losses import Loss, LossSettings
from drafthead.training.objective import Objective, unroll_inputs
from tests.helpers import DEVICE, composed, random_head, random_prompts, scrambled

KINDS = ["dflash", "dspark", "dflash2", "dspine"]
SETTINGS = {kind: composed("train", f"drafter={kind}")["loss"] for kind in KINDS}


def objective_of(base, kind, loss=None, **options):
    head = scrambled(random_head(base, kind, **options))
    return Objective(base.model, head, LossSettings(**SETTINGS[loss or kind]))


def row(answer=12):
    return pack(Corpus.of([random_prompts(4, answer)]), [0]).to(DEVICE)


def ce_and_l1(logits, teacher_logits, labels):
    l1 = (logits.softmax(-1) - teacher_logits.softmax(-1)).abs().sum(-1)
    return F.cross_entropy(logits, labels, reduction="none"), l1


class PlainDSpark(Loss):
    def __call__(self, drafts):
        for draft in drafts:
            ce, l1 = draft.map_chunks(lambda c: ce_and_l1(c.logits, c.teacher_logits, c.labels))
            logit, accepted = (
                draft.head.confidence(draft.vectors)[:, 0].float(),
                1 - l1.detach() / 2,
            )
            error = F.binary_cross_entropy_with_logits(logit, accepted, reduction="none")
            yield draft.mean(0.1 * ce + 0.9 * l1 + error)


class PlainDFlash2(Loss):
    def unroll(self, head, embed, roots, tokens):
        slots = head.slots(embed, roots, tokens.shape[2])
        queries = head.queries(slots, tokens[..., None])
        return zip(slots[0].unbind(2), queries[0].unbind(1), strict=True)

    def __call__(self, drafts):
        return [d.mean(d.map_chunks(partial(self.terms, d.head), d.extras)) for d in drafts]

    def terms(self, head, chunk, queries):
        target = chunk.teacher_logits.log_softmax(-1)
        kl = F.kl_div(chunk.logits.log_softmax(-1), target, reduction="none", log_target=True)
        best, candidates = target.argmax(-1, keepdim=True), chunk.logits.topk(head.top_k).indices
        found = (candidates == best).any(-1, keepdim=True)
        candidates = torch.cat([candidates[:, :-1], candidates[:, -1:].where(found, best)], dim=1)
        scores = chunk.logits.gather(1, candidates) + head.gains(queries, candidates)[:, 0]
        place = (candidates == best).byte().argmax(-1)
        return kl.sum(-1) + F.cross_entropy(scores, place, reduction="none")


class PlainDSpine(Loss):
    """Past the warm-up and the curriculum."""

    def unroll(self, head, embed, roots, tokens):
        layers = list(head.run_layers(embed, roots, tokens.shape[2]))
        features = torch.stack([head.readouts[i](x[0]) for i, x in enumerate(layers)], dim=3)
        states = head.norm(layers[-1][0])
        queries = head.queries((states, *layers[-1][1:]), tokens[..., None])
        extras = zip(queries[0].unbind(1), features[0].unbind(1), strict=True)
        return zip(states.unbind(2), extras, strict=True)

    def __call__(self, drafts):
        parts, total, count = [], 0, 0
        for draft in drafts:
            head, (queries, features) = draft.head, draft.extras
            ce, loss = draft.map_chunks(partial(self.terms, head), queries)
            labels = draft.labels.clamp(min=0)
            codes = head.code(labels if head.token_ids is None else head.token_ids[labels])
            distance = 1 - F.cosine_similarity(features.float(), codes[:, None], dim=-1)
            parts.append((draft.mean(loss), draft.mean(distance.sum(1) * (draft.labels >= 0))))
            total += ce.detach()[draft.mask].sum() * math.exp(-draft.depth / 7)
            count += draft.mask.sum() * math.exp(-draft.depth / 7)
        return [loss + 0.5 * total / count * alignment for loss, alignment in parts]

    def terms(self, head, chunk, queries):
        ce, l1 = ce_and_l1(chunk.logits, chunk.teacher_logits, chunk.labels)
        candidates = chunk.logits.topk(head.top_k).indices
        found, place = (candidates == chunk.labels[:, None]).byte().max(-1)
        teacher = chunk.teacher_logits.log_softmax(-1).gather(1, candidates)
        scores = chunk.logits.gather(1, candidates) + head.gains(queries, candidates)[:, 0]
        again_ce, again_l1 = ce_and_l1(scores, teacher, place.where(found > 0, -100))
        again_l1 = again_l1 * (teacher.exp().sum(-1) > DSpineLoss.LEAST_MASS)
        return ce, 0.1 * (ce + again_ce) + 0.9 * (l1 + again_l1)


PLAIN = {"dspark": PlainDSpark, "dflash2": PlainDFlash2, "dspine": PlainDSpine}


def losses_and_gradients(objective, batch, backend="auto"):
    objective.zero_grad()
    with ops.using(backend):
        loss, by_depth = objective(batch)
        loss.backward()
    return {"losses": by_depth} | {name: x.grad for name, x in objective.named_parameters()}


@pytest.mark.parametrize("draft_vocab_size", [None, 30])
@pytest.mark.parametrize("kind", PLAIN)
def test_a_fused_loss_has_its_plain_formulas_values_and_gradients(
    tiny, kind, draft_vocab_size, monkeypatch
):
    monkeypatch.setattr("drafthead.kernels.twins.loss.CHUNK_LOGITS", 200)
    monkeypatch.setattr(DSpineLoss, "LEAST_MASS", 0.3)  # which some rows' candidates lack
    objective, batch = objective_of(tiny, kind, draft_vocab_size=draft_vocab_size), row()
    objective.loss.progress.fill_(0.5)
    got = losses_and_gradients(objective, batch)
    objective.loss = PLAIN[kind]()
    for name, want in losses_and_gradients(objective, batch).items():
        assert (got[name] - want).norm() <= 1e-4 * want.norm(), name


@pytest.mark.parametrize("kind", PLAIN)
def test_the_kernels_give_the_plain_formulas_too(tiny, kind):
    pytest.importorskip("triton")
    objective, batch = objective_of(tiny, kind, num_layers=1, block_size=3), row(4)
    batch = batch._replace(starts=batch.starts[:, :4], remaining=batch.remaining[:, :4])
    objective.loss.progress.fill_(0.5)
    got = losses_and_gradients(objective, batch, "triton")
    objective.loss = PLAIN[kind]()
    for name, want in losses_and_gradients(objective, batch, "twins").items():
        assert (got[name] - want).norm() <= 1e-3 * want.norm(), name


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
        objective_of(tiny, "dflash", "dspine")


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
