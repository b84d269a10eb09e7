from collections import Counter

import pytest

from drafthead import InputError
from drafthead.eval.prompts import BenchSettings, load_prompts
from tests.helpers import chat_of, composed, shared, write_jsonl


def load(**changes):
    return load_prompts(BenchSettings(**composed("eval")["bench"] | changes))


def test_the_built_in_prompts_cover_six_kinds_of_task():
    prompts = load(built_in_limit=None)
    assert len({prompt.messages[0]["content"] for prompt in prompts}) == len(prompts) >= 48
    kinds = Counter(prompt.category for prompt in prompts)
    assert len(kinds) == 6
    assert min(kinds.values()) >= 8


def test_a_cpus_short_run_still_has_every_kind_and_a_limit_overrides_it():
    assert len({prompt.category for prompt in load()}) == 6
    assert len(load(limit=30)) == 30


def test_the_first_80_prompts_of_spec_bench_are_mt_bench():
    path = str(shared("spec_bench/question.jsonl"))
    prompts = load(path=path, limit=80)
    assert list(Counter(prompt.category for prompt in prompts).values()) == [10] * 8
    assert all([m["role"] for m in prompt.messages] == ["user"] for prompt in prompts)
    assert len(load(path=path)) == 480


def test_a_prompt_ends_at_the_first_user_message(tmp_path):
    messages = [{"role": "system", "content": "be kind"}, *chat_of("hi", "hello", "more")]
    (prompt,) = load(path=str(write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}])))
    assert prompt.messages == messages[:2]


def test_a_conversation_with_no_question_is_refused_with_its_place(tmp_path):
    records = [{"messages": chat_of("hi")}, {"messages": chat_of("hi", "hello")[1:]}]
    with pytest.raises(InputError, match="line 2"):
        load(path=str(write_jsonl(tmp_path / "a.jsonl", records)))
