import itertools
from collections import Counter

import pytest
import torch

from drafthead import Decoder, InputError, Verifier, load_head, select_tree
from drafthead.decoding.batch import Request, sampling_mode
from drafthead.decoding.prefill.prefiller import prefilled
from drafthead.decoding.sampling import Sampling, SamplingMode
from drafthead.decoding.verification.scored_tree import Samples, ScoredTree
from drafthead.decoding.verification.verifiers import Rejection, Typical, make_verifier
from drafthead.eval.live.exactness import reference_probs
from drafthead.kernels import ops
from drafthead.kernels.host_syncs import HostSyncs
from drafthead.kernels.structs import Candidates, Noise
from drafthead.models.base import Projection
from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import (
    DEVICE,
    editing_tensors,
    random_head,
    random_prompts,
    save_tiny_model,
    without_stops,
)

TREE = {"nodes": 5, "width": 3, "depth": 3}
WARM = {"max_new_tokens": 12, "temperature": 1.0, "seed": 0}


def scored_tree(tokens, parents, probs):
    """A tree worked by hand, at a temperature of 1. `probs` are the base model's at each node."""
    scores = -torch.arange(len(tokens), dtype=torch.float32)[None]
    tree = select_tree(
        Candidates(torch.tensor([tokens]), torch.tensor([parents]), scores), len(tokens), 3
    )
    logits, one = torch.tensor([probs]).log().clamp(min=-1e4), torch.ones(1)
    output, noise = Projection(torch.eye(logits.shape[-1])), Noise(one, one.long(), tree.depths)
    return ScoredTree(tree, logits, output, SamplingMode(samples=True), one[None], noise, None)


@pytest.mark.parametrize("children", [0, 1, 2, 3])
@pytest.mark.parametrize(
    "q",
    [[0.1, 0.2, 0.3, 0.4], [0.5, 0.3, 0.2, 0], [1 - 3e-7, 1e-7, 1e-7, 1e-7], [0.4, 0, 0.3, 0.3]],
)
def test_rejection_gives_the_base_distribution_when_summed_over_all_draws(q, children):
    p, q, law = [0.5, 0.3, 0.2, 0], torch.tensor(q, dtype=torch.float64), 0
    for draws in itertools.permutations(q.nonzero()[:, 0].tolist(), 3):
        chance, left = 1, q.clone()
        for token in draws:
            chance, left[token] = chance * left[token] / left.sum(), 0
        scored = scored_tree([0], [0], [p])
        is_kept = torch.arange(3) < children
        samples = Samples(*(x[None, None] for x in (q.float(), torch.tensor(draws), is_kept)))
        scored.samples, scored.sample = samples, lambda weights: weights
        weights = Rejection().choose(scored)[0, 0]
        if children:  # the first child is accepted as often as the papers' rule has it
            assert weights[draws[0]] == pytest.approx(
                min(1, p[draws[0]] / float(q[draws[0]])), abs=1e-5
            )
        law += chance * weights / weights.sum()
    assert law.tolist() == pytest.approx(p, abs=1e-5)


def test_whole_answers_of_rejection_sampling_have_the_base_distribution(tmp_path):
    """Few nodes, so that they compete for the tree. Scoring them by their tokens fails this."""
    base, near = (save_tiny_model(tmp_path / name, num_hidden_layers=1) for name in "ab")
    with editing_tensors(near) as tensors:
        tensors["lm_head.weight"] += 0.06 * torch.randn_like(tensors["lm_head.weight"])
    base, count = without_stops(load_pretrained(base, "float32", DEVICE)), 3072
    decoder, sampling = Decoder(base, load_head(near), TREE, verifier="rejection"), Sampling(1.5, 3)
    asked = {"max_new_tokens": 4, "seed": 0, "batch_size": 512, **vars(sampling)}
    results, chi_square = decoder.generate([[5]] * count, **asked), -count
    for answer, seen in Counter(tuple(result.token_ids) for result in results).items():
        probs = reference_probs(base.model, [5], list(answer), sampling)[1]
        chi_square += seen**2 / (count * float(probs[range(4), list(answer)].prod()))
    assert chi_square < 125  # p = 0.001, for 81 answers
    assert sum(result.steps for result in results) < 2.3 * count


@pytest.mark.parametrize("kind", ["medusa", "redrafter_attn", "dspark"])
def test_each_node_draws_its_own_children_from_the_draft_vocabulary(tiny, kind):
    head, prompts = random_head(tiny, kind, draft_vocab_size=20), random_prompts(4, 7)
    decoder = Decoder(tiny, head, {"nodes": 13, "width": 3, "depth": 2}, verifier="rejection")
    results = decoder.generate(prompts, trace=True, top_k=30, **WARM)
    assert decoder.generate(prompts, batch_size=1, top_k=30, **WARM) == results
    steps = [step for result in results for step in result.trace]
    for step in steps:
        assert set(step.tokens[1:]) <= set(head.token_ids.tolist())
        assert len(set(zip(step.parents[1:], step.tokens[1:], strict=True))) == 12
    firsts = [{s.tokens[s.parents.index(n)] for n in set(s.parents) - {0}} for s in steps]
    assert any(len(tokens) > 1 for tokens in firsts)


def test_a_head_that_overflows_leaves_rejection_sampling_plain(tiny):
    head, prompts = random_head(tiny, "medusa"), random_prompts(4)
    for weight in head.parameters():
        weight.data.fill_(torch.nan)
    ours = Decoder(tiny, head, TREE, verifier="rejection").generate(prompts, **WARM)
    assert ours == Decoder(tiny).generate(prompts, **WARM)


@pytest.mark.parametrize("verifier", ["rejection", "typical"])
def test_greedy_and_plain_decoding_stay_as_they_are(tiny, trained_head, verifier):
    prompts = random_prompts(4, 7)
    for head, settings in ((trained_head, {"max_new_tokens": 12, "seed": 0}), (None, WARM)):
        ours, exact = (Decoder(tiny, head, TREE, verifier=rule) for rule in (verifier, None))
        assert ours.generate(prompts, **settings) == exact.generate(prompts, **settings)


@pytest.mark.parametrize("verifier", ["rejection", "typical"])
@torch.no_grad()
def test_a_step_reads_nothing_on_the_host(tiny, verifier):
    head = random_head(tiny, "medusa", draft_vocab_size=20)
    runner = Decoder(tiny, head, TREE, verifier=verifier).scheduler.runner
    request = Request([5, 6], 8, sampling=Sampling(0.8, repetition_penalty=1.2))
    batch = prefilled(runner, request)
    with ops.using("twins"), HostSyncs(DEVICE) as syncs:
        runner.step(batch, sampling_mode([request]))
    assert not syncs.found


def test_rejection_sampling_refuses_what_it_cannot_sample(tiny, trained_head):
    with pytest.raises(InputError, match="rejection needs samples of the head, but a beam"):
        Decoder(tiny, trained_head, {"kind": "beam"}, verifier="rejection")
    with pytest.raises(InputError, match="leave out lookup"):
        Decoder.from_pretrained("not loaded", lookup=True, verifier="rejection")
    with pytest.raises(InputError, match="DFlash2 ranks its candidates itself"):
        Decoder(tiny, random_head(tiny, "dflash2"), TREE, verifier="rejection").generate(
            "a", **WARM
        )


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"threshold": 0.15, "alpha": 9}, [2, 0, 1]),  # the longest path, not the likeliest child
        ({"threshold": 0.25, "alpha": 9}, [0, 2]),  # of two as long, the base model's likelier
        ({"threshold": 1, "alpha": 0.55}, [2, 0, 1]),  # exp(-H) is 0.357 at the root
        ({"threshold": 1, "alpha": 0.57}, [0, 2]),
        ({"threshold": 0.6, "alpha": 9}, [0, 2]),  # the likeliest token follows, and was drafted
    ],
)
def test_typical_acceptance_on_a_tree_worked_by_hand(options, tokens):
    root, one, two = [0.5, 0.3, 0.2], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]
    scored = scored_tree([0, 1, 0, 2, 0], [0, 0, 0, 0, 3], [root, one, two, [0.9, 0.1, 0], one])
    _, found, depth = ops.accept_path(scored.tree, Typical(**options).choose(scored), 3)
    assert found[0, : depth + 1].tolist() == tokens


class Wrong(Verifier):
    def __init__(self, drafts="coupled", replayable=False):
        self.drafts, self.replayable = drafts, replayable

    def choose(self, scored):
        return scored.base_probs > 0.1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("medusa", "exact, rejection or typical, not 'medusa'"),
        ({"kind": "typical", "treshold": 1}, "treshold"),
        ({"kind": "typical", "threshold": 2}, "verifier.threshold must be"),
        ({"_target_": "torch.Tensor"}, "is not a verifier"),
        (Verifier, "it lacks choose"),
        (3, "must be a Verifier"),
        (Wrong("best"), "coupled, greedy or sampled"),
        (Wrong(replayable=True), "must be lossless too"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(InputError, match=words):
        make_verifier(settings)


def test_a_rule_that_returns_no_tokens_is_named(tiny, trained_head):
    with pytest.raises(InputError, match=r"Wrong must return a token for each node.*\[1, 5\]"):
        Decoder(tiny, trained_head, TREE, verifier=Wrong()).generate("why?")
