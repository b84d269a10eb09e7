import weakref
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from drafthead import Decoder, InputError
from drafthead.data.corpus import Corpus
from drafthead.decoding import early_stop
from drafthead.decoding.trees import BestFirst, make_tree
from drafthead.eval.replay.replayer import Limits, Replayer
from drafthead.kernels import ops
from tests.helpers import DEVICE, random_head, random_prompts, roots_of, without_stops

TREE = {"nodes": 24, "width": 3, "depth": 10, "min_confidence": 0.4}


def paths(tree):
    tokens, valid, mask = tree.tokens[0], tree.valid[0], tree.mask[0]
    return sorted(tuple(tokens[seen].tolist()) for seen in mask[valid])


@torch.no_grad()
def test_a_search_stops_at_the_first_check_that_finds_it_unsure(tiny, trained_head):
    model, stops = tiny.model, set()
    for text in random_prompts(*[6] * 40):
        roots = roots_of(trained_head, model, text)

        def build(*sizes, roots=roots, **more):
            return BestFirst(*sizes, **more).build(trained_head, model.embed, roots)

        def confidence(depth):
            whole = build(256, 3, depth)
            chances = whole.draft_probs[0].where(whole.mask[0], 1).prod(1)
            return chances[whole.depths[0] == depth].topk(3).values.sum()

        stop = next((depth for depth in (3, 6, 9) if confidence(depth) < 0.4), 10)
        assert paths(build(64, 3, 10, min_confidence=0.4)) == paths(build(64, 3, stop))
        stops.add(stop)
    assert len(stops) >= 3


@pytest.mark.parametrize("lookup", [False, True])
@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_steps_are_the_same_alone_and_in_a_batch(tiny, trained_head, lookup, temperature):
    base, prompts = without_stops(tiny), random_prompts(4, 9, 5, 7)
    settings = {"max_new_tokens": 30, "temperature": temperature, "seed": 3}
    decoder = Decoder(base, trained_head, TREE, lookup=lookup)
    alone, together = (decoder.generate(prompts, batch_size=n, **settings) for n in (1, 4))
    plain = Decoder(base).generate(prompts, **settings)
    assert [(r.token_ids, r.runs) for r in alone] == [(r.token_ids, r.runs) for r in together]
    assert [r.token_ids for r in alone] == [r.token_ids for r in plain]


@pytest.mark.parametrize("every_token", [False, True])
def test_replay_stops_where_decoding_does(tiny, trained_head, every_token):
    base, prompts = without_stops(tiny), random_prompts(4, 9, 5, 7)
    decoder = Decoder(base, trained_head, TREE | {"width": 6})
    results = decoder.generate(prompts, max_new_tokens=30, batch_size=1)
    corpus = Corpus.of(zip(prompts, (r.token_ids for r in results), strict=True))
    replayer = Replayer(base.model, corpus, limits=Limits(4096, 1 << 22, every_token))
    assert list(replayer.runs(decoder.head, decoder.tree).values()) == [r.runs for r in results]
    assert max(run for r in results for run in r.runs) > 4


@pytest.mark.parametrize("kind", ["redrafter_attn", "eagle3", "medusa"])
def test_a_head_that_is_never_sure_drafts_three_depths(tiny, kind):
    base, prompts = without_stops(tiny), random_prompts(5)
    decoder = Decoder(base, random_head(base, kind), TREE | {"min_confidence": 1, "nodes": 64})
    want = Decoder(base, decoder.head, {"nodes": 64, "width": 3, "depth": 3})
    ours, fixed = (d.generate(prompts, max_new_tokens=6, trace=True)[0] for d in (decoder, want))
    assert [step.tokens for step in ours.trace] == [step.tokens for step in fixed.trace]


def test_a_wide_search_gives_fewer_children_below_the_root(tiny):
    head = random_head(tiny, "redrafter_attn")
    with torch.no_grad():
        roots = roots_of(head, tiny.model, [5, 6, 7])
        tree = BestFirst(1024, 12, 3, min_confidence=0.5).build(head, tiny.model.embed, roots)
    assert tree.depths[0].bincount().tolist() == [1, 12, 12 * 8, 12 * 8]


def test_a_token_past_those_children_is_said_to_rank_too_low(tiny):
    base, tree = without_stops(tiny), {"nodes": 256, "width": 16, "min_confidence": 0.5}
    decoder = Decoder(base, random_head(base), tree)
    results = decoder.generate(random_prompts(5, 6, 7, 8), max_new_tokens=60, trace=True)
    steps = [s for r in results for s in r.trace[:-1] if s.rank in range(9, 17) and s.accepted]
    assert {step.cause for step in steps} == {"rank"}


def test_a_cpu_skips_the_depths_after_a_stop(tiny, monkeypatch):
    head, starts, grow = random_head(tiny), [], ops.grow_tree
    monkeypatch.setattr(ops, "grow_tree", lambda *args: starts.append(args[1]) or grow(*args))
    with torch.no_grad():
        roots = roots_of(head, tiny.model, [5, 6, 7])
        BestFirst(24, 3, 10, min_confidence=1).build(head, tiny.model.embed, roots)
    assert len(starts) == (3 if DEVICE.type == "cpu" else 10)


@pytest.mark.parametrize("kind", ["redrafter", "redrafter_attn", "eagle3"])
def test_a_branch_frees_no_tensor_that_was_made_before_it(tiny, monkeypatch, kind):
    head, made, freed = random_head(tiny, kind), [], []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            tensors = (x for x in tree_leaves(out) if isinstance(x, torch.Tensor))
            made.extend(weakref.ref(x.untyped_storage()) for x in tensors)
            return out

    @contextmanager
    def branch(flags):
        before = [storage for storage in made if storage() is not None]
        yield True
        freed.append(sum(storage() is None for storage in before))

    monkeypatch.setattr(early_stop, "needed_if_any", branch)
    with torch.no_grad():
        roots = roots_of(head, tiny.model, [5, 6, 7])
        with Recording():
            BestFirst(24, 3, 10, min_confidence=0.1).build(head, tiny.model.embed, roots)
    assert freed == [0, 0, 0]


def test_a_stopping_tree_is_deep_by_default_and_says_that_it_stops(tiny, caplog):
    settings = {"nodes": 64, "min_confidence": 0.4}
    tree = make_tree(settings, DEVICE, random_head(tiny))
    assert tree.describe() == {"kind": "best_first", "width": 16, "depth": 15, **settings}
    assert make_tree(settings | {"nodes": 8}, DEVICE).depth == 7
    assert "min_confidence" not in make_tree({"nodes": 64}, DEVICE).describe()
    block = random_head(tiny, "dflash")
    assert make_tree(settings, DEVICE, block) == make_tree({"nodes": 64}, DEVICE, block)
    assert "min_confidence is left out" in caplog.text


@pytest.mark.parametrize("value", [-0.1, 1.5, "high", float("nan")])
def test_a_confidence_that_is_no_probability_is_refused(value):
    with pytest.raises(InputError, match="min_confidence must be a number"):
        make_tree({"min_confidence": value}, DEVICE)


def test_rejection_sampling_refuses_to_stop_early(tiny, trained_head):
    with pytest.raises(InputError, match=r"leave out tree\.min_confidence"):
        Decoder(tiny, trained_head, TREE, verifier="rejection")
