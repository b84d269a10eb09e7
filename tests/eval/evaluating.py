"""Small evaluations on the tiny model, without the command."""

from drafthead.data.readers.conversations import Conversation
from drafthead.decoding.sampling import Sampling
from drafthead.eval.evaluator import Workload
from drafthead.eval.prompts import BenchSettings
from tests.helpers import composed


def asking(*turns, category=None):
    return Conversation([{"role": "user", "content": text} for text in turns], category, turns[0])


PROMPTS = [asking("one", "more", category="a"), asking("two", category="a"), asking("three")]


def task(sampling=None, prompts=PROMPTS, seed=0, **bench):
    settings = composed("eval")["bench"] | {"transformers_prompts": 0} | bench
    return Workload(prompts, BenchSettings(**settings), sampling or Sampling(), 16, seed)


def column(results, key):
    return [answer[key] for answer in results["answers"]]
