"""What is masked and what is learned of the answers that a file holds, under any template."""

import re

import pytest

from drafthead import InputError
from drafthead.data import stats as causes
from drafthead.data.examples import ExampleBuilder
from drafthead.data.readers.conversations import Conversation
from drafthead.data.stats import DataStats
from tests.helpers import chat_of
from tests.models.chat import templates as t
from tests.models.chat.templates import UNTIDY, chat_with, said, tool_use

REASONED = "<think>\nHm.\n</think>\n\nSo."


def build(chat, messages, max_length=1000, skip_broken=False, **record):
    builder = ExampleBuilder(chat, max_length, max_length, DataStats(), skip_broken)
    conversation = Conversation(messages, None, "a.jsonl, line 7", **record)
    return list(builder.build([conversation])), builder.stats


def decoded(chat, messages, **options):
    """Each example as its masked and its learned text."""
    return [tuple(map(chat.tokenizer.decode, e)) for e in build(chat, messages, **options)[0]]


@pytest.mark.parametrize(
    ("name", "masked", "learned"),
    [
        ("PLAIN", "<s>[user]Hi</s>\n[assistant]", " Yes. </s>"),
        ("MARKED", "<s>[user]Hi</s>\n[assistant]", " Yes. </s>"),
        ("DEFAULT_SYSTEM", "<s>[system]Be kind.</s>[user]Hi</s>\n[assistant]", " Yes. </s>"),
        ("TRIMS", "<s>[user]Hi</s>\n[assistant]", "Yes.</s>"),
        ("NO_STOP", "<s>[user]Hi\n\n[assistant]", " Yes. \n\n</s>"),
        ("ALWAYS_OPENS", "<s>[user]Hi<end>[assistant]", " Yes. <end></s>"),
        ("IN_PARTS", "<s>[user]Hi</s>\n[assistant]", " Yes. </s>"),
        ("INSTRUCTIONS", "<s>[ask]Hi[/ask]", " Yes.</s>"),
        ("no template", "<s>Hi", "\n\n Yes. </s>"),
    ],
)
def test_the_answer_and_its_stop_token_are_learned(name, masked, learned):
    assert decoded(chat_with(t.ALL.get(name)), chat_of("Hi", " Yes. ")) == [(masked, learned)]


@pytest.mark.parametrize("name", ["OTHER_END", "ENDS_THE_LAST_TURN", "STOPS_BY_ASKING"])
def test_of_several_stop_tokens_the_one_that_ends_a_turn_is_learned(name):
    chat = chat_with(t.ALL[name], stops=("</s>", "<end>"))
    assert [answer for _, answer in decoded(chat, chat_of("Hi", "Yes."))] == ["Yes.<end>"]


@pytest.mark.parametrize("spaced", [False, True])
@pytest.mark.parametrize("name", [*t.ALL, "no template"])
def test_any_template_learns_each_answer_after_decodings_prompt_and_loses_no_text(name, spaced):
    chat, messages = chat_with(t.ALL.get(name), spaced=spaced), said(*UNTIDY, "a:Yes.")
    examples, stats = build(chat, messages)
    assert [prompt for prompt, _ in examples] == chat.encode_prompts([messages[:6], messages[:9]])
    for (prompt, answer), text in zip(examples, ("No.", "Yes."), strict=True):
        assert (prompt[0], (prompt + answer).count(1)) == (1, 1)  # one BOS
        assert (answer[-1], answer.count(2)) == (2, 1)
        assert chat.decode(answer).split("</think>")[-1].strip() == text
    assert all(each["content"] in chat.decode(examples[-1][0]) for each in messages[:-1])
    assert stats.skipped == {causes.BEFORE_QUESTION: 1, causes.NO_TEXT: 1}


def test_without_a_question_a_system_message_is_the_prompt():
    chat = chat_with(t.PLAIN)
    assert decoded(chat, said("s:Rhyme.", "a:Time.")) == [
        ("<s>[system]Rhyme.</s>\n[assistant]", "Time.</s>")
    ]
    assert build(chat, said("a:Time."))[1].skipped == {causes.BEFORE_QUESTION: 1}


def test_the_learned_tokens_are_those_of_a_templates_generation_marks_and_the_stop():
    chat, messages = chat_with(t.MARKED), chat_of("Hi", "Yes.", "More?", "No.")
    whole = chat.tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    mask = [0] * len(whole["input_ids"])
    for prompt, answer in build(chat, messages)[0]:
        end = len(prompt + answer)
        assert prompt + answer == whole["input_ids"][:end]
        mask[len(prompt) : end - 1] = [1] * (len(answer) - 1)
    assert mask == whole["assistant_masks"]


@pytest.mark.parametrize(
    ("name", "with_reasoning", "without"),
    [
        ("FORGETS_REASONING", REASONED, "So."),
        ("STRIPS_REASONING", REASONED, "So."),
        ("ADDS_REASONING", REASONED, "<think></think>So."),
        ("OPENS_REASONING", "Hm.\n</think>\n\nSo.", "\n</think>\n\nSo."),
        ("RULES_OUT_REASONING", "So.", "So."),
    ],
)
def test_reasoning_is_learned_as_the_model_would_write_it(name, with_reasoning, without):
    examples = decoded(chat_with(t.ALL[name]), chat_of("Hi", REASONED, "More?", "So."))
    assert [answer for _, answer in examples] == [f"{with_reasoning}</s>", f"{without}</s>"]


def test_a_later_prompt_has_the_earlier_turns_as_the_template_rewrites_them():
    _, (prompt, _) = decoded(
        chat_with(t.FORGETS_REASONING), chat_of("Hi", REASONED, "More?", "No.")
    )
    assert prompt == "<s>[user]Hi</s>\n[assistant]So.</s>\n[user]More?</s>\n[assistant]"
    assert decoded(chat_with(t.INSTRUCTIONS), said("s:Rule.", "u:A", "a:Bb", "u:C", "a:Dd")) == [
        ("<s>[ask]Rule. A[/ask]", " Bb</s>"),
        ("<s>[ask]A[/ask] Bb</s>[ask]Rule. C[/ask]", " Dd</s>"),
    ]


def test_a_tools_reply_is_masked_and_the_text_before_its_call_has_no_stop():
    examples = decoded(chat_with(t.NEEDS_CALLS), said("u:Rain?", "a:I look.", "t:Dry", "a:No."))
    assert [answer for _, answer in examples] == ["I look.", "No.</s>"]
    assert examples[1][0].endswith("[user]Dry</s>\n[assistant]")


@pytest.mark.parametrize(
    "template",
    [t.PICKY, t.template("m.content + (1 if 'taboo' in m.content else '')")],
    ids=["raises", "crashes"],
)
def test_a_refused_prompt_is_named_or_on_request_counted(template):
    chat, messages = chat_with(template), chat_of("Hi", "Yes.", "taboo", "No.")
    with pytest.raises(InputError, match=r"^a\.jsonl, line 7: .*refuses.*data\.skip_broken"):
        build(chat, messages)
    examples, stats = build(chat, messages, skip_broken=True)
    assert (len(examples), stats.skipped) == (1, {causes.REFUSED: 1})


def test_an_answer_gets_no_space_that_the_whole_text_would_not_have():
    chat, messages = chat_with(t.PLAIN, spaced=True), chat_of("Hi", "Yes, sure.")
    (((prompt, answer),), _), (whole,) = (
        build(chat, messages),
        chat.encode_rendered([chat.render(messages, False)]),
    )
    assert prompt + answer == whole[:-1]


def test_an_answer_never_merges_into_the_last_token_of_its_prompt():
    chat = chat_with(
        t.PLAIN.replace("]{{ m.c", "]{{ '\\n' }}{{ m.c").replace("t]'", "t]\\n'"), spaced=True
    )
    ((prompt, answer),), _ = build(chat, chat_of("Hi", "\nYes"))
    assert chat.tokenizer.convert_ids_to_tokens(prompt[-2:] + answer) == [*"]\n\nYes", "</s>"]


def test_without_a_template_a_prompt_has_one_bos_and_no_eos():
    chat = chat_with(None, added="<s> $A </s>")
    for question in ("Hi", "<s>Hi"):
        assert decoded(chat, chat_of(question, "Yes")) == [("<s>Hi", "\n\nYes</s>")]


def test_at_every_length_limit_an_answer_is_whole_or_cut_or_counted():
    chat, messages = chat_with(t.PLAIN), chat_of("Hi", "Yes.", "More?", "No.", "And?", "End.")
    whole, _ = build(chat, messages)
    for limit in range(3, sum(map(len, whole[-1])) + 2):
        examples, stats = build(chat, messages, limit)
        assert examples == [(p, a[: limit - len(p)]) for p, a in whole if len(p) + 2 <= limit]
        assert stats.skipped[causes.NO_ROOM] == len(whole) - len(examples)
        assert stats.truncated[causes.AT_LENGTH] == sum(a[-1] != 2 for _, a in examples)


def test_the_turns_past_the_length_limit_are_not_rendered(monkeypatch):
    chat, sizes = chat_with(t.PLAIN), []
    render = chat.render
    monkeypatch.setattr(chat, "render", lambda m, *rest: sizes.append(len(m)) or render(m, *rest))
    examples, stats = build(chat, chat_of(*["Hi", "Yes."] * 5000), 100)
    assert (len(examples), stats.skipped) == (3, {causes.NO_ROOM: 4997})
    assert max(sizes) == 7


@pytest.mark.parametrize(("text", "cut"), [("Old</s>", 0), ("Old</s> and new", 1)])
def test_an_answer_ends_at_a_stop_token_in_its_text_and_lost_text_is_counted(text, cut):
    chat = chat_with(t.PLAIN)
    assert decoded(chat, chat_of("Hi", text))[0][1] == "Old</s>"
    assert build(chat, chat_of("Hi", text))[1].truncated[causes.AT_STOP] == cut


def test_the_real_models_examples_are_the_start_of_the_whole_conversation(real):
    messages, tokenizer = chat_of("Hi", "Hello there.", "Café?", "Oui ☕"), real.chat.tokenizer
    whole = tokenizer.apply_chat_template(messages, return_dict=False)
    examples, _ = build(real.chat, messages)
    assert all(p + a == whole[: len(p + a)] for p, a in examples)
    assert [tokenizer.decode(a) for _, a in examples] == [
        "Hello there.<|im_end|>",
        "Oui ☕<|im_end|>",
    ]


def learned(chat, messages, **record):
    return [answer for _, answer in decoded(chat, messages, **record)]


CALL = '{"name": "look", "arguments": {"at": 1}}'
HERMES_CALL = f"<tool_call>\n{CALL}\n</tool_call>"


@pytest.mark.parametrize(
    ("template", "call", "answer"),
    [
        (t.AGENT, f"<think>Hm.</think><call>{CALL}</s>", "<think></think>No.</s>"),
        (t.DESCRIBES, f"<think>\nHm.\n</think>\n\n{HERMES_CALL}</s>", "No.</s>"),
        (t.CHANNELS, "<plan>Hm.<end>[assistant]look<call>", "<final>No.</s>"),
        (t.ONE_CALL, "look</s>", "No.</s>"),
    ],
    ids=["fields", "described", "channels", "no reasoning"],
)
def test_a_tool_call_is_learned_after_the_prompt_of_apply_chat_template(template, call, answer):
    chat = chat_with(
        template, stops=("</s>", "<call>")[: 1 + (template == t.CHANNELS)], markers=["<call>"]
    )
    messages = tool_use(reasoning_content="Hm.")
    examples, stats = build(chat, messages, tools=t.TOOLS)
    assert [chat.tokenizer.decode(ids) for _, ids in examples] == [call, answer]
    assert stats.lost_reasoning == (template == t.ONE_CALL)
    messages[1]["thinking"] = "Hm."
    assert [prompt for prompt, _ in examples] == [
        chat.tokenizer.apply_chat_template(
            messages[:turn], tools=t.TOOLS, add_generation_prompt=True, return_dict=False
        )
        for turn in (1, 3)
    ]


@pytest.mark.parametrize("ids", [("a", "b"), (None, None)], ids=["by id", "in order"])
@pytest.mark.parametrize("template", [t.ONE_CALL, t.CHANNELS], ids=["refuses", "drops"])
def test_parallel_calls_are_learned_in_turn_if_the_template_writes_one(template, ids):
    question, calling, *results, answer = said("u:Rain?", "a:", "t:Seen", "t:Heard", "a:No.")
    calling["tool_calls"] = [
        {"id": key, "function": {"name": name, "arguments": {}}}
        for key, name in zip(ids, ("look", "listen"), strict=True)
    ]
    if ids[0]:
        results = [each | {"tool_call_id": key} for each, key in zip(results, ids, strict=True)]
        results.reverse()
    examples = decoded(chat_with(template), [question, calling, *results, answer])
    calls = [re.findall("look|listen", text) for _, text in examples]
    assert calls == [["look"], ["listen"], []]
    history = re.findall("look|listen|Seen|Heard", examples[2][0])
    assert history == ["look", "Seen", "listen", "Heard"]


def test_a_call_that_the_template_cannot_write_is_counted():
    chat = chat_with(t.PLAIN)
    assert learned(chat, tool_use("I look.")) == ["I look.", "No.</s>"]
    assert build(chat, tool_use("I look."))[1].truncated == {causes.AT_CALL: 1}
    assert build(chat, tool_use())[1].skipped == {causes.UNSUPPORTED_CALL: 1}


def test_a_call_that_is_written_out_in_the_content_has_its_stop_token():
    messages = said("u:Rain?", f"a:{HERMES_CALL}", "t:Dry")
    assert learned(chat_with(t.DESCRIBES), messages) == [f"{HERMES_CALL}</s>"]


@pytest.mark.parametrize("inline", [False, True], ids=["field", "inline"])
@pytest.mark.parametrize(
    ("template", "text"),
    [
        (t.DESCRIBES, REASONED),
        (t.OPENS_REASONING, "Hm.\n</think>\n\nSo."),
        (t.CHANNELS, "<plan>Hm.<end>[assistant]<final>So."),
    ],
    ids=["described", "opened", "channels"],
)
def test_reasoning_in_either_form_is_learned_in_the_models_markers(template, text, inline):
    messages = chat_of("Hi", REASONED if inline else "So.")
    messages[1] |= {} if inline else {"reasoning_content": "Hm."}
    assert learned(chat_with(template), messages) == [f"{text}</s>"]


def test_a_records_thinking_mode_wins_and_reasoning_that_it_rules_out_is_counted():
    chat = chat_with(t.AGENT).with_options(None, {"enable_thinking": False})
    messages = chat_of("Hi", "So.")
    messages[1]["reasoning_content"] = "Hm."
    assert decoded(chat, messages) == [("[user]Hi</s>[assistant]<think></think>", "So.</s>")]
    assert build(chat, messages)[1].lost_reasoning == 1
    assert decoded(chat, messages, chat_template_kwargs={"enable_thinking": True}) == [
        ("[user]Hi</s>[assistant]", "<think>Hm.</think>So.</s>")
    ]


def test_only_a_conversation_with_reasoning_gets_the_longer_limit():
    builder = ExampleBuilder(chat_with(t.DESCRIBES), 100, 300, DataStats())
    records = [Conversation(chat_of("Hi", text + "o" * 500), None, "") for text in ("", REASONED)]
    assert [len(prompt + answer) for prompt, answer in builder.build(records)] == [100, 300]


@pytest.mark.parametrize("name", ["PLAIN", "DEFAULT_SYSTEM", "INSTRUCTIONS"])
def test_text_that_is_already_in_the_template_is_refused_by_name(name):
    chat = chat_with(t.ALL[name])
    messages = chat_of(chat.render(chat_of("Hi", "Yes."), False), "No.")
    with pytest.raises(InputError, match=r"^a\.jsonl, line 7: the text is already in the model's"):
        build(chat, messages)
    assert build(chat, messages, skip_broken=True)[1].skipped == {causes.UNUSABLE: 1}
    assert len(build(chat, chat_of("What do [user], [/ask] and </s> mean?", "Roles."))[0]) == 1


def test_each_run_of_a_loss_mask_is_learned_after_all_that_precedes_it():
    chat, ids = chat_with(t.PLAIN), list(range(10, 22))
    record = {"input_ids": ids, "loss_mask": [1, 1, 1, 0, 1, 0, 1, 1, 1, 0, 1, 1]}
    examples, stats = build(chat, [], **record)
    assert examples == [(ids[:1], ids[1:3]), (ids[:6], ids[6:9]), (ids[:10], ids[10:])]
    assert stats.skipped == {causes.TOO_SHORT: 1}
    examples, stats = build(chat, [], 8, **record)
    assert examples[-1] == (ids[:6], ids[6:8])
    assert (stats.truncated, stats.skipped[causes.NO_ROOM]) == ({causes.AT_LENGTH: 1}, 1)
    with pytest.raises(InputError, match="line 7: the token id 999 is not in"):
        build(chat, [], input_ids=[1, 999, 2], loss_mask=[0, 1, 1])


@pytest.mark.parametrize("long", [0, 1], ids=["prompt", "answer"])
def test_little_of_a_huge_record_is_tokenized(monkeypatch, long):
    chat, sizes, texts = chat_with(t.PLAIN), [], ["Hi", "Yes."]
    texts[long] = "word " * 200_000
    tokenize = chat._tokenize
    monkeypatch.setattr(chat, "_tokenize", lambda x: sizes.extend(map(len, x)) or tokenize(x))
    examples, _ = build(chat, chat_of(*texts), 100)
    assert [chat.decode(answer) for _, answer in examples] == [texts[1][:78]] * long
    assert max(sizes) < 5000
