from dataclasses import replace

import pytest
import torch

from drafthead import Decoder, Verifier
from drafthead.decoding import runner
from drafthead.decoding.sampling import Sampling
from drafthead.eval.live.exactness import (
    ExactnessChecker,
    VerifySettings,
    reference_probs,
    uniformity,
)
from drafthead.eval.prompts import QuestionSet
from tests.eval.evaluating import PROMPTS
from tests.helpers import DEVICE, reference_model

SETTINGS = VerifySettings(samples=48, sample_tokens=24, significance=0.001)
WARM, CUT = Sampling(1.0), Sampling(0.8, top_k=10, top_p=0.9, repetition_penalty=1.3, min_p=0.2)


class NearMisses(Verifier):
    """A lenient rule, which says that it is exact: it accepts what is nearly the best token."""

    lossless = replayable = True

    def __init__(self, slack=1.0):
        self.slack = slack

    def choose(self, scored):
        near = scored.logits > scored.logits.amax(-1, keepdim=True) - self.slack
        return scored.longest_path(scored.of_nodes(near), scored.sample())


@pytest.fixture
def checker_of(tiny, trained_head):
    def make(verifier=None, tree=None):
        decoder = Decoder(tiny, trained_head, tree or {"nodes": 16}, verifier=verifier)
        return ExactnessChecker(decoder, QuestionSet(decoder, PROMPTS, 0).first_turn, batch_size=48)

    return make


@pytest.fixture
def checker(checker_of):
    return checker_of()


@pytest.mark.parametrize("sampling", [WARM, CUT], ids=["plain", "truncated"])
def test_the_real_rule_passes(checker, sampling):
    equality, fit = checker.equality(sampling, 16), checker.fit(sampling, SETTINGS, 0)
    assert (equality["passed"], equality["equal"], fit["passed"]) == (True, 3, True)
    assert fit["tokens"] > 500
    assert fit["tokens_per_step"] > 1.2


@pytest.mark.parametrize(
    ("tree", "sampling"),
    [({"kind": "beam", "width": 1, "depth": 3}, WARM), ({"nodes": 16}, WARM), ({"nodes": 16}, CUT)],
    ids=["chain", "tree", "truncated tree"],
)
def test_rejection_sampling_fits(checker_of, tree, sampling):
    fit = checker_of("rejection", tree).fit(sampling, SETTINGS, 0)
    assert fit["passed"]
    assert fit["tokens"] > 500
    assert fit["tokens_per_step"] > 1.15


def test_typical_acceptance_does_not_fit(checker_of):
    assert checker_of("typical").fit(WARM, SETTINGS, 0)["p_value"] < 1e-9


def test_a_rule_that_accepts_near_misses_fails_all_three_tests(checker_of):
    checker = checker_of(NearMisses())
    greedy = checker.equality(Sampling(), 24)
    assert not greedy["passed"]
    assert all(0.001 < found["logit_margin"] < 1 for found in greedy["differences"])
    assert not checker.equality(WARM, 24)["passed"]
    assert checker.fit(WARM, SETTINGS, 0)["p_value"] < 1e-9


def test_only_the_fit_sees_a_bias_that_plain_decoding_shares(checker, monkeypatch):
    def colder(*given, original=runner._noise):
        noise = original(*given)
        return noise._replace(temperature=0.75 * noise.temperature)

    monkeypatch.setattr(runner, "_noise", colder)
    assert checker.equality(WARM, 16)["passed"]
    assert not checker.fit(WARM, SETTINGS, 0)["passed"]


def test_a_token_that_top_k_rules_out_fails_the_fit(checker, monkeypatch):
    monkeypatch.setattr(
        "drafthead.decoding.verification.scored_tree.truncate", lambda logits, _: logits
    )
    fit = checker.fit(Sampling(1.0, top_k=20), replace(SETTINGS, significance=1e-300), 0)
    assert fit["impossible_tokens"] > 0
    assert not fit["passed"]


def test_a_near_tie_is_reported_and_forgiven(checker_of):
    checker = checker_of(NearMisses(slack=0.5))
    checker.rounding = 0.5
    found = checker.equality(Sampling(), 24)
    assert found["passed"]
    assert found["equal"] < found["prompts"]


def test_the_reference_probabilities_are_those_that_transformers_samples_from(tiny):
    prompt = torch.tensor([[5, 6, 7]], device=DEVICE)
    settings = {"do_sample": True, "output_scores": True, "return_dict_in_generate": True}
    out = reference_model(tiny).generate(prompt, max_new_tokens=5, **settings, **CUT.recorded())
    _, probs = reference_probs(tiny.model, [5, 6, 7], out.sequences[0, 3:].tolist(), CUT)
    torch.testing.assert_close(probs.float(), torch.cat(out.scores).softmax(-1), atol=1e-4, rtol=0)


def test_the_p_value_is_that_of_pearsons_test():
    points = torch.tensor([0.1] * 16 + [0.9] * 4)  # (6 ** 2 + 6 ** 2) / 10, in two bins
    assert uniformity(points) == (pytest.approx(7.2), 2, pytest.approx(0.00729, abs=1e-5))
