import pickle
from html.parser import HTMLParser

import pytest
import torch

from drafthead import Decoder, Drafter
from drafthead.decoding.result import Result, Step
from drafthead.decoding.sampling import Sampling
from drafthead.decoding.tracing.causes import CAUSES
from drafthead.decoding.tracing.notebook_html import _layout
from drafthead.eval.live.exactness import reference_probs
from tests.helpers import DEVICE, random_prompts, with_stops, without_stops

TREES = [{"nodes": 16}, {"kind": "beam", "width": 4, "depth": 3}, {"nodes": 1}]


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("tree", TREES, ids=["best first", "beam", "plain"])
@pytest.mark.parametrize("temperature", [0, 0.6])
def test_a_trace_holds_the_trees_that_gave_the_answer(tiny, trained_head, tree, temperature):
    decoder, prompts = (
        Decoder(with_stops(tiny, [7]), trained_head, tree),
        random_prompts(4, 9, 4, 1, 4),
    )
    settings = {"max_new_tokens": 20, "seed": 0, "batch_size": 2, "temperature": temperature}
    traced = decoder.generate(prompts, trace=True, **settings)
    untraced = decoder.generate(prompts, **settings)
    assert traced == untraced
    assert untraced[0].trace is None
    for result in traced:
        at = 0  # the root's place in the answer
        for step, run in zip(result.trace, result.runs, strict=True):
            path = [0, *step.accepted]
            assert [step.tokens[n] for n in path] == result.token_ids[at : at + len(path)]
            assert [step.parents[n] for n in step.accepted] == path[:-1]
            assert len(step.accepted) == run - 1 or step is result.trace[-1]
            assert (
                len(set(zip(step.parents[1:], step.tokens[1:], strict=True)))
                == len(step.tokens) - 1
            )
            assert len(step.tokens) <= decoder.tree.nodes
            assert step.text == tiny.chat.decode(
                [t for t in result.token_ids[at + 1 : at + run + 1] if t != 7]
            )
            at += run
    assert any(s.accepted for r in traced for s in r.trace) == (decoder.tree.nodes > 1)
    assert pickle.loads(pickle.dumps(traced[0])).trace == traced[0].trace


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7, top_p=0.9, repetition_penalty=1.2)])
def test_a_trace_has_the_base_models_probability_of_each_node(tiny, trained_head, sampling):
    decoder, prompt = Decoder(without_stops(tiny), trained_head, TREES[0]), [5, 6, 7]
    (result,) = decoder.generate([prompt], max_new_tokens=9, seed=0, trace=True, **vars(sampling))
    step, paths = result.trace[0], [result.token_ids[:1]]
    assert step.base_probs[0] == step.draft_probs[0] == 1
    for node, token in enumerate(step.tokens[1:], 1):
        paths.append([*paths[step.parents[node]], token])
        how = Sampling(1.0) if sampling.greedy else sampling
        probs = reference_probs(tiny.model, prompt, paths[-1], how)[1]
        assert step.base_probs[node] == pytest.approx(float(probs[-1, token]), abs=1e-4)
    assert step.base_token == result.token_ids[result.runs[0]]


class ByHand(Drafter):
    """Whatever the text, it ranks `tokens[d]` at depth d, with falling probabilities."""

    is_stored = False

    def __init__(self, base, vocabulary, tokens):
        super().__init__(base, draft_vocab_size=len(vocabulary))
        self.token_ids.copy_(torch.tensor(vocabulary))
        logits = torch.full((len(tokens), len(vocabulary), base.hidden_size), -20.0)
        for own, ranked in zip(logits, tokens, strict=True):
            own[[vocabulary.index(t) for t in ranked], 0] = -torch.arange(float(len(ranked)))
        self.register_buffer("logits", logits)  # in the first column, which a state picks out
        self.register_buffer("first", torch.tensor([0]))

    def begin(self, features, next_embeddings, positions, cache):
        return (torch.zeros_like(features).index_fill(2, self.first, 1),), None

    def step(self, state, embeddings, depth, context):
        return state, state[0]

    def output(self, depth):
        return self.logits[depth]


@pytest.mark.parametrize(
    ("second", "cause", "rank", "accepted"),
    [
        ("xy", "vocabulary", None, 1),
        ("xyb", "rank", 3, 1),  # past the width of 2
        ("xb", "budget", 2, 1),  # the four nodes are the root, a, x under a, and the other child
        ("bx", "depth", None, 2),
    ],
)
def test_each_cause_on_a_tree_built_by_hand(tiny, second, cause, rank, accepted):
    """The base model writes the root, then a, b and c. It never writes x or y."""
    base = without_stops(tiny)
    text = Decoder(base).generate([[5, 6, 7]], max_new_tokens=6)[0].token_ids
    ids = dict(zip("abcxy", [*text[1:4], *sorted(set(range(48)) - set(text))], strict=False))
    assert ids["b"] != ids["a"]
    ranked = [[ids[name] for name in names] for names in ("ax", second)]
    known = [ids["c"]] * (accepted == 2)
    head = ByHand(base.model.spec, sorted({*ranked[0], *ranked[1], *known}), ranked).to(DEVICE)
    decoder = Decoder(base, head, {"nodes": 4, "width": 2, "depth": 2})
    (result,) = decoder.generate([[5, 6, 7]], max_new_tokens=6, trace=True)
    step = result.trace[0]
    assert (step.cause, step.rank, len(step.accepted)) == (cause, rank, accepted)
    assert (step.base_token, result.trace[-1].cause) == (text[accepted + 1], "end")
    assert CAUSES[cause].setting in Page(result).texts


def test_an_answer_with_no_step_has_an_empty_trace(tiny):
    for tokens in (0, 1):
        result = Decoder(tiny).generate("why?", max_new_tokens=tokens, trace=True)
        assert result.trace == []
        assert "Steps: 0." in Page(result).texts[0]


def test_a_result_draws_its_text_and_every_node(tiny, trained_head):
    result = Decoder(tiny, trained_head, TREES[0]).generate("why?", max_new_tokens=20, trace=True)
    page = Page(result)
    assert result.text in "".join(page.texts)
    assert page.tags.count("svg") == result.steps > 0
    assert page.tags.count("rect") == sum(len(step.tokens) for step in result.trace)


def test_markup_in_a_text_stays_text():
    markup = ["<img>", "</svg><i>", '"&amp;', "<!--"]
    step = Step("".join(markup), [1], [5, 6, 7, 8], markup, [0, 0, 0, 1])
    for trace in ([step], None):
        page = Page(Result("<u>" + step.text, [5, 6, 9], 1, 0, "stop_token", [2], trace))
        assert not {"img", "i", "u"} & set(page.tags)
        assert "<u>" + step.text in "".join(page.texts)
    assert Page(step).texts == markup


def test_no_two_nodes_are_drawn_in_one_place():
    depths, rows = _layout([0, 0, 0, 1, 2, 1, 3, 3])
    assert depths == [0, 1, 1, 2, 2, 2, 3, 3]
    assert rows == [0, 0, 3, 0, 3, 2, 0, 1]
