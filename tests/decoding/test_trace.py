import pickle
from html.parser import HTMLParser

import pytest

from drafthead import Decoder
from drafthead.decoding.notebook_html import _layout
from drafthead.decoding.result import Result, Step
from tests.helpers import random_prompts, with_stops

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
