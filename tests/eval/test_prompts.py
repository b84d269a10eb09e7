import dataclasses
import sys
from collections import Counter
from unittest.mock import Mock

import pytest

from drafthead import Decoder, InputError
from drafthead.eval.prompts import BenchSettings, QuestionSet, count_turns, load_prompts
from tests.helpers import STOP, chat_of, composed, shared, write_jsonl
from tests.models.chat.templates import AGENT, TOOLS, chat_with, tool_use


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


def test_a_category_is_chosen_before_the_limit_and_an_unknown_one_is_refused():
    assert [prompt.category for prompt in load(category="math", limit=3)] == ["math"] * 3
    with pytest.raises(InputError, match=r"category=maths; the categories are: code, .*, math"):
        load(category="maths")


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


def test_a_second_turn_follows_the_models_own_answer(tiny, tmp_path):
    records = [{"messages": chat_of("one", "theirs", "two", "theirs", "three")}, {"turns": ["x"]}]
    prompts = load(path=str(write_jsonl(tmp_path / "a.jsonl", records)), turns=2)
    question_set = QuestionSet(Decoder(tiny), prompts, seed=10)
    answer = [*tiny.chat.encode_continuations(["ours"])[0], STOP]
    (second,) = question_set.next_turn([(question, answer) for question in question_set.first_turn])
    assert second.prompt.messages == chat_of("one", "ours", "two")
    assert [question.seed for question in (*question_set.first_turn, second)] == [10, 11, 12]
    assert question_set.next_turn([(second, answer)]) == []


# Each data set's name, subset and splits, and a row with its columns
ON_THE_HUB = {
    "mt_bench": (
        ("HuggingFaceH4/mt_bench_prompts", None, ["train"]),
        {"prompt_id": 1, "category": "math", "prompt": ["a", "b"], "reference": ["1", "2"]},
        ["a", "b"],
    ),
    "gsm8k": (("openai/gsm8k", "main", ["train", "test"]), {"question": "a", "answer": "1"}, ["a"]),
    "humaneval": (
        ("openai/openai_humaneval", None, ["test"]),
        {"task_id": "0", "prompt": "a", "canonical_solution": "1", "test": "t", "entry_point": "f"},
        ["a"],
    ),
    "math500": (
        ("HuggingFaceH4/MATH-500", None, ["test"]),
        {
            "problem": "a",
            "solution": "s",
            "answer": "1",
            "subject": "x",
            "level": 2,
            "unique_id": "u",
        },
        ["a"],
    ),
    "mbpp": (
        ("google-research-datasets/mbpp", "sanitized", ["train", "prompt", "test"]),
        {"task_id": 1, "prompt": "a", "code": "1", "test_imports": [], "test_list": ["assert f()"]},
        ["a"],
    ),
    "arena_hard": (
        ("lmarena-ai/arena-hard-auto-v0.1", None, ["train"]),
        {"question_id": "q", "category": "c", "cluster": "x", "turns": [{"content": "a"}]},
        ["a"],
    ),
    "alpaca": (
        ("tatsu-lab/alpaca", None, ["train"]),
        {"instruction": "a", "input": "b", "output": "1", "text": "all of these"},
        ["a\n\nb"],
    ),
}
INSTRUCTED = {
    **dict.fromkeys(
        ["gsm8k", "math500"],
        "a\nPlease reason step by step, and put your final answer within \\boxed{}.",
    ),
    "humaneval": "Write a solution to the following problem and make sure that it passes the "
    "tests:\n```python\na\n```",
}


@pytest.mark.parametrize("bench", ON_THE_HUB)
def test_a_named_benchmark_asks_its_questions_and_shows_no_answer(bench, monkeypatch):
    (name, subset, splits), row, asked = ON_THE_HUB[bench]
    opened = Mock(return_value={split: [row] for split in splits})
    monkeypatch.setattr("drafthead.data.readers.hub.hub_revision", lambda *args: None)  # no cache
    monkeypatch.setitem(sys.modules, "datasets", Mock(load_dataset=opened))
    (prompt,) = load_prompts(BenchSettings(**composed("eval", f"bench={bench}")["bench"]))
    assert opened.call_args.args == (name, subset)
    assert prompt.place == f"{name}, split {splits[-1]}, row 1"
    assert prompt.messages == [{"role": "user", "content": text} for text in asked]
    config = composed("eval", f"bench={bench}", "bench.instruction=true")
    (prompt,) = load_prompts(BenchSettings(**config["bench"]))
    assert prompt.messages[0]["content"] == INSTRUCTED.get(bench, asked[0])


def test_an_instruction_goes_around_the_first_turn_and_other_braces_stay_text(tmp_path):
    path = str(write_jsonl(tmp_path / "a.jsonl", [{"system": "s", "turns": ["{prompt} a", "b"]}]))
    (prompt,) = load(path=path, turns=2, instruction="{x} {prompt} {}")
    assert [each["content"] for each in prompt.messages] == ["s", "{x} {prompt} a {}", "b"]
    for wrong in ("be brief", "", 1):
        with pytest.raises(InputError, match=r"bench\.instruction must be"):
            load(instruction=wrong)
    write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2], "loss_mask": [0, 1]}])
    with pytest.raises(InputError, match="pre-tokenized"):
        load(path=path, instruction="{prompt}!")


def test_a_records_tools_and_thinking_mode_reach_every_turn_with_a_clients_history(tiny, tmp_path):
    chat = chat_with(AGENT, markers=["<think>", "</think>"])
    decoder = Mock(base=dataclasses.replace(tiny, chat=chat), encode=lambda ids, name: ids)
    record = {"messages": chat_of("one", "theirs", "two"), "tools": TOOLS}
    records = [record, record | {"chat_template_kwargs": {"enable_thinking": False}}]
    prompts = load(path=str(write_jsonl(tmp_path / "a.jsonl", records)), turns=2)
    question_set = QuestionSet(decoder, prompts, seed=0)
    answers = chat.encode_continuations(["<think>hm</think>ours</s>", "ours</s>"])
    second = question_set.next_turn(list(zip(question_set.first_turn, answers, strict=True)))
    text = "[tool]look[user]one</s>[assistant]ours</s>[user]two</s>[assistant]"
    assert [chat.tokenizer.decode(q.ids) for q in second] == [text, f"{text}<think></think>"]


def test_tool_results_are_a_turn_that_follows_the_recorded_call(tiny, tmp_path):
    question, calling, result, _ = tool_use(calls=2)
    messages = [question, calling, result, result, *chat_of("", "theirs", "more")[1:]]
    path = str(write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}]))
    assert [len(load(path=path, turns=n)[0].messages) for n in (1, 2, 3, 4)] == [1, 4, 5, 5]

    chat, prompts = chat_with(AGENT), load(path=path, turns=3)
    decoder = Mock(base=dataclasses.replace(tiny, chat=chat), encode=lambda ids, name: ids)
    question_set, (answer,) = QuestionSet(decoder, prompts, 0), chat.encode_continuations(["ours"])
    (second,) = question_set.next_turn([(question_set.first_turn[0], answer)])
    (third,) = question_set.next_turn([(second, answer)])
    assert second.prompt.messages == messages[:4]
    assert third.prompt.messages == [*messages[:4], *chat_of("", "ours", "more")[1:]]
    assert (count_turns(prompts), question_set.next_turn([(third, answer)])) == (3, [])


def test_a_prompt_that_fills_the_context_is_skipped_and_the_others_keep_their_seeds(
    tiny, tmp_path, caplog
):
    records = [{"prompt": text} for text in ("a", "b" * 400, "c")]
    prompts = load(path=str(write_jsonl(tmp_path / "a.jsonl", records)))
    assert [q.seed for q in QuestionSet(Decoder(tiny), prompts, seed=10).first_turn] == [10, 12]
    assert "line 2 fills the model's context" in caplog.text
    with pytest.raises(InputError, match="line 2 leaves no room"):
        QuestionSet(Decoder(tiny), prompts[1:2], seed=0)


def test_a_pre_tokenized_prompt_is_asked_as_it_is_and_templated_text_is_refused(tiny, tmp_path):
    records = [{"input_ids": [1, 5, 6, 7], "loss_mask": [0, 0, 1, 1]}, {"text": "<s>u:hi</s>\na:"}]
    prompts = load(path=str(write_jsonl(tmp_path / "a.jsonl", records)))
    assert [q.ids for q in QuestionSet(Decoder(tiny), prompts[:1], seed=0).first_turn] == [[1, 5]]
    with pytest.raises(InputError, match="line 2: the text is already in"):
        QuestionSet(Decoder(tiny), prompts, seed=0)
