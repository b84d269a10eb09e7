import pytest

from drafthead import InputError
from drafthead.decoding.decoder import TreeDecoder
from tests.helpers import random_head, random_prompts, without_stops


@pytest.fixture
def repeating(tiny):
    """Prompts that end with the model's own text, which by then goes round in circles."""
    prompts = random_prompts(2, 5, 9)
    answers = TreeDecoder(without_stops(tiny)).generate(prompts, max_new_tokens=150)
    return [prompt + answer.token_ids for prompt, answer in zip(prompts, answers, strict=True)]


def steps(results):
    return sum(result.steps for result in results)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.3, "seed": 1}])
def test_lookup_alone_writes_plain_decodings_text_in_fewer_steps(tiny, repeating, sampling):
    base = without_stops(tiny)
    plain = TreeDecoder(base).generate(repeating, max_new_tokens=40, **sampling)
    looked_up = TreeDecoder(base, lookup=True).generate(repeating, max_new_tokens=40, **sampling)
    assert [r.token_ids for r in looked_up] == [r.token_ids for r in plain]
    assert steps(looked_up) < steps(plain)


def test_lookup_shares_a_heads_node_budget_and_may_go_deeper_than_the_head(tiny, repeating):
    base, head, tree = without_stops(tiny), random_head(tiny), {"nodes": 8, "depth": 2}
    alone = TreeDecoder(base, head, tree).generate(repeating, max_new_tokens=40)
    both = TreeDecoder(base, head, tree, lookup=True).generate(repeating, max_new_tokens=40)
    assert steps(both) < steps(alone)
    assert 3 < max(run for result in both for run in result.runs) <= 8


def test_a_beam_has_no_budget_for_lookup_to_compete_in(tiny):
    with pytest.raises(InputError, match="best_first"):
        TreeDecoder(tiny, random_head(tiny), {"kind": "beam"}, lookup=True)
