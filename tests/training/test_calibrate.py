import copy

import pytest
import torch

from drafthead.data.corpus import Corpus
from drafthead.training.calibrate import calibrate, fit
from tests.helpers import greedy_examples, random_head, random_prompts, without_stops


@pytest.mark.parametrize("weights", [(0.3, 2.0), (3.0, 0.5)])
def test_the_fit_finds_the_weights_that_made_the_targets(weights):
    terms = list(torch.randn(2, 6000, 20))
    targets = (weights[0] * terms[0] + weights[1] * terms[1]).softmax(-1).multinomial(1)[:, 0]
    targets[::7] = -1
    assert fit(terms, targets) == pytest.approx(weights, abs=0.1)  # three standard errors


def test_with_no_text_to_judge_by_a_head_is_taken_at_its_word():
    assert fit([torch.randn(2, 5)], torch.tensor([-1, -1])) == pytest.approx([1])


def test_calibration_undoes_logits_that_are_too_flat(tiny, trained_head):
    text = Corpus.of(greedy_examples(without_stops(tiny), random_prompts(*[4] * 24), 36))
    flat = copy.deepcopy(trained_head)
    flat.lm_head.weight.data /= 3
    fitted = (calibrate(tiny.model, head, text, 2) for head in (trained_head, flat))
    for right, wrong in zip(*fitted, strict=True):
        want = (3 * right.greedy, 3 * right.sampled, right.noise)
        assert (wrong.greedy, wrong.sampled, wrong.noise) == pytest.approx(want, rel=0.05)


def test_calibration_is_fitted_to_the_rescored_logits(tiny):
    text = Corpus.of(greedy_examples(without_stops(tiny), random_prompts(*[4] * 8), 24))
    head = random_head(tiny, "dflash2", selector_top_k=48)
    head.norm.weight.data *= 1e-3  # logits that say nothing, which the fit would leave at 1
    head.selector.weight.data *= 1e7  # and gains that are large and wrong
    assert calibrate(tiny.model, head, text, 1)[0].greedy < 0.2
