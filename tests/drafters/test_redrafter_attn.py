from dataclasses import replace

import pytest
import torch

from drafthead import Decoder, InputError, load_head
from drafthead.data.packing import pack
from drafthead.decoding.trees import BestFirst
from drafthead.drafters.redrafter_attn import ReDrafterAttn
from drafthead.kernels import ops
from drafthead.training.losses import LossSettings
from drafthead.training.objective import Objective
from tests.helpers import DEVICE, random_head, roots_of, scrambled
from tests.training.runs import CORPUS, killed_after, last_checkpoint, run

BATCH = pack(CORPUS, [1, 2, 3]).to(DEVICE)


def flagship(base, **changes):
    torch.manual_seed(0)
    return scrambled(random_head(base, "redrafter_attn", **changes))


def loss_of(base, head):
    return Objective(base.model, head, LossSettings("kl", 3, 0.85))(BATCH)[0]


def test_bigram_dropout_hides_only_the_bigrams_and_only_in_training(tiny):
    whole, dropping, blind = (flagship(tiny, bigram_dropout=p).train() for p in (0, 1, 0))
    for layer in blind.recur, blind.key_value:
        layer.weight.data[:, -blind.options["ngram_width"] :] = 0
    torch.testing.assert_close(loss_of(tiny, dropping), loss_of(tiny, blind))
    assert not torch.allclose(loss_of(tiny, dropping), loss_of(tiny, whole))
    with torch.no_grad():
        assert loss_of(tiny, dropping) == loss_of(tiny, whole)
    assert loss_of(tiny, dropping.eval()) == loss_of(tiny, whole)


@pytest.mark.parametrize(("chance", "stored"), [(0.4, 0.4), (0, None)])
def test_a_head_stores_its_bigram_dropout_only_if_it_has_one(tiny, tmp_path, chance, stored):
    flagship(tiny, bigram_dropout=chance).save_pretrained(tmp_path)
    assert load_head(tmp_path).options.get("bigram_dropout") == stored


@pytest.mark.parametrize(("own", "other"), [(0, 0.4), (0.4, 0)])
def test_a_run_resumes_only_with_its_own_bigram_dropout(tiny, tmp_path, own, other):
    with killed_after(2):
        run(tiny, tmp_path, flagship(tiny, bigram_dropout=own))
    with pytest.raises(InputError, match=f"bigram_dropout={own}, not {other};"):
        run(tiny, tmp_path, flagship(tiny, bigram_dropout=other), resume=True)
    run(tiny, tmp_path, flagship(tiny, bigram_dropout=own), resume=True)
    assert last_checkpoint(tmp_path).state.step == 6


def test_bigram_dropout_without_a_table_is_refused(tiny):
    with pytest.raises(InputError, match=r"set drafter\.ngram_rows"):
        flagship(tiny, bigram_dropout=0.4, ngram_rows=0)


@pytest.mark.parametrize("chance", [-0.1, 1.5, None, "some"])
def test_a_bigram_dropout_that_is_no_chance_is_refused(tiny, chance):
    with pytest.raises(InputError, match=r"drafter\.bigram_dropout must be a number"):
        flagship(tiny, bigram_dropout=chance)


@torch.no_grad()
@pytest.mark.parametrize(("width", "launches"), [(1, 0), (3, 1)])
@pytest.mark.parametrize("ngram_rows", [0, 101])
def test_only_a_depth_that_widens_launches_a_gather(tiny, monkeypatch, width, launches, ngram_rows):
    model, tree = tiny.model, BestFirst(40, width, 5)
    head = flagship(tiny, ngram_rows=ngram_rows).for_decoding(model)
    roots, calls, gather = roots_of(head, model, [5, 6, 7, 8]), [], ops.gather_nodes
    want = tree.build(head, lambda tokens: calls.append(tokens) or model.embed(tokens), roots)
    assert len(calls) == tree.depth  # a wrapped `embed` is used
    calls.clear()
    monkeypatch.setattr(ops, "gather_nodes", lambda *args: calls.append(args) or gather(*args))
    got = tree.build(head, model.embed, roots)
    assert all(map(torch.equal, got, want))
    assert len(calls) == launches


class OwnStep(ReDrafterAttn):
    def step(self, state, embeddings, *rest, **ids):
        return super().step((2 * state[0], *state[1:]), 2 * embeddings, *rest, **ids)


class OwnSearch(ReDrafterAttn):
    def propose_candidates(self, embed, roots, search):
        s, anchor, *rest = roots.state
        super().propose_candidates(embed, replace(roots, state=(s, anchor / 2, *rest)), search)


@pytest.mark.parametrize("subclass", [OwnStep, OwnSearch])
def test_a_subclass_gets_tensors(tiny, subclass):
    head = subclass(tiny.model.spec, **flagship(tiny).options)
    ours, plain = (Decoder(tiny, h).generate("a cat", max_new_tokens=8) for h in (head, None))
    assert ours.token_ids == plain.token_ids


@torch.no_grad()
@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize("method", ["step", "propose_candidates"])
def test_a_wrapper_of_a_method_gets_tensors(tiny, monkeypatch, method, on_class):
    model, tree = tiny.model, BestFirst(40, 3, 5)
    head = flagship(tiny).for_decoding(model)
    roots, calls = roots_of(head, model, [5, 6, 7, 8]), []
    want, owner = tree.build(head, model.embed, roots), ReDrafterAttn if on_class else head
    original = getattr(owner, method)

    def wrapper(*args, **ids):
        calls.append(args := list(args))
        if method == "step":
            state, embeddings = args[-4:-2]
            args[-4:-2] = tuple(x.clone() for x in state), embeddings.clone()
        else:
            args[-2] = replace(roots, state=tuple(x.clone() for x in roots.state))
        return original(*args, **ids)

    monkeypatch.setattr(owner, method, wrapper)
    assert all(map(torch.equal, tree.build(head, model.embed, roots), want))
    assert len(calls) == (tree.depth if method == "step" else 1)
