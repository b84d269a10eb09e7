from dataclasses import replace

import pytest

from drafthead import Decoder
from drafthead.eval.live.benchmark import Trial
from drafthead.eval.live.cost import cost
from drafthead.eval.live.timing import Timed
from drafthead.eval.prompts import QuestionSet, load_prompts
from tests.eval.evaluating import task
from tests.helpers import write_jsonl

RECORDS = [
    {"question": "one", "answer": "so\n#### 7"},
    {"turns": ["two"], "reference": ["#### 8"]},
    {"question": "three", "answer": "it depends"},
    {"prompt": "four", "reference": 7},
]


def test_the_cost_is_the_likelihood_and_the_accuracy_beside_plain_decodings(tiny, tmp_path):
    decoder, path = Decoder(tiny), write_jsonl(tmp_path / "asked.jsonl", RECORDS)
    questions = QuestionSet(decoder, load_prompts(task(path=path).bench), 0).first_turn
    ours = decoder.generate([q.ids for q in questions], max_new_tokens=3, logprobs=True)
    right = [tiny.chat.tokenizer.encode(f"it is {n}.") for n in (7, 9, 7, 7)]
    trials = [
        Trial(q, "", Timed(result.token_ids, [], 0, 0), Timed(ids, [], 0, 0))
        for q, result, ids in zip(questions, ours, right, strict=True)
    ]
    found, logprobs = cost(trials, tiny), [x for result in ours for x in result.logprobs]
    assert found["log_likelihood"] == pytest.approx(sum(logprobs) / len(logprobs), abs=1e-4)
    assert found["plain_log_likelihood"] < found["log_likelihood"]
    assert (found["graded_answers"], found["accuracy"], found["plain_accuracy"]) == (3, 0, 2 / 3)
    later = [replace(trial, question=replace(trial.question, turn=2)) for trial in trials]
    assert cost(later, tiny)["accuracy"] is None
