import itertools
import math

import pytest
import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from drafthead import Decoder
from drafthead.decoding.sampling import Sampling, penalize, truncate
from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import DEVICE, random_head, random_prompts, reference_model, save_tiny_model


def warped(logits, temperature, top_k=None, top_p=None):
    logits = TemperatureLogitsWarper(temperature)(None, logits)
    logits = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    return TopPLogitsWarper(top_p)(None, logits) if top_p else logits


@pytest.mark.parametrize("temperature", [0.5, 1.7])
@pytest.mark.parametrize("top_k", [None, 1, 7, 1000])
@pytest.mark.parametrize("top_p", [None, 1e-4, 0.5, 0.95])
def test_top_k_and_top_p_keep_what_transformers_keeps(temperature, top_k, top_p):
    logits = 2 * torch.randn(40, 48)
    kept = truncate(logits[None], Sampling(temperature, top_k, top_p))[0]
    torch.testing.assert_close(kept / temperature, warped(logits, temperature, top_k, top_p))


def test_a_token_seen_twice_is_penalized_once_as_in_transformers():
    logits, seen = torch.randn(5, 12), torch.randint(12, (5, 15))
    expected = RepetitionPenaltyLogitsProcessor(1.4)(seen, logits.clone())
    torch.testing.assert_close(penalize(logits[None], seen[None], 1.4)[0], expected)


@pytest.mark.parametrize(
    "settings", [{"temperature": 1e-30}, {"temperature": 2, "top_k": 1}], ids=str
)
def test_sampling_with_one_choice_left_is_greedy(tiny, settings):
    decoder, prompts = Decoder(tiny), random_prompts(3, 8)
    greedy = decoder.generate(prompts, max_new_tokens=12, seed=0)
    assert decoder.generate(prompts, max_new_tokens=12, seed=0, **settings) == greedy


@pytest.mark.parametrize("limits", [{}, {"top_k": 4, "top_p": 0.85}], ids=str)
@torch.no_grad()
def test_samples_drawn_with_a_bad_head_fit_the_exact_probabilities(tmp_path, limits):
    save_tiny_model(tmp_path, vocab_size=6, eos_token_id=None, num_hidden_layers=1)
    base, prompt, count = load_pretrained(tmp_path, "float32", DEVICE), [3, 4], 20_000
    answers = torch.tensor(list(itertools.product(range(6), repeat=3)), device=DEVICE)
    texts = torch.cat([answers.new_tensor(prompt).expand(len(answers), -1), answers], 1)
    logits = reference_model(base)(texts).logits[:, 1:-1]
    probabilities = warped(logits.flatten(0, 1), 0.9, **limits).softmax(-1).view_as(logits)
    expected = count * probabilities.gather(2, answers[..., None]).prod(1).flatten().cpu()

    results = Decoder(base, random_head(base), {"nodes": 4}).generate(
        [prompt] * count, max_new_tokens=3, temperature=0.9, seed=0, batch_size=4000, **limits
    )
    drawn = torch.tensor([result.token_ids for result in results])
    observed = (drawn * torch.tensor([36, 6, 1])).sum(1).bincount(minlength=216)
    assert {result.steps for result in results} == {1, 2}  # drafts were accepted, and rejected
    assert observed[expected == 0].sum() == 0
    common = expected >= 5  # Pearson's statistic does not hold for rarer answers
    statistic = ((observed - expected) ** 2 / expected)[common].sum()
    freedom = int(common.sum())
    assert freedom > 10
    assert statistic < freedom + 4 * math.sqrt(2 * freedom)
