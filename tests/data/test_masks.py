"""What is masked and what is learned of the answers that a file holds, under any template."""

import pytest

from drafthead import InputError
from drafthead.data import examples as answers
from drafthead.data.examples import Examples, Tally
from drafthead.data.readers.conversations import Conversation
from tests.data import templates as t
from tests.data.templates import chat_with
from tests.helpers import chat_of

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
REASONED = "<think>\nHm.\n</think>\n\nSo."
UNTIDY = ("s:Rule.", "a:Hello.", "u:One", "u:Two", "a:", "t:Dry", "a:No.", "s:Later.", "u:Three")


def said(*texts):
    return [{"role": ROLES[text[0]], "content": text[2:]} for text in texts]


def kept(chat, messages, max_length=1000, **options):
    examples = Examples(chat, max_length, Tally(), **options)
    return list(examples.kept([Conversation(messages, None, "a.jsonl, line 7")])), examples.tally


def spelt(chat, messages, **options):
    """Each example as its masked and its learned text."""
    return [tuple(map(chat.tokenizer.decode, e)) for e in kept(chat, messages, **options)[0]]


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
    assert spelt(chat_with(t.ALL.get(name)), chat_of("Hi", " Yes. ")) == [(masked, learned)]


@pytest.mark.parametrize("name", ["OTHER_END", "ENDS_THE_LAST_TURN", "STOPS_BY_ASKING"])
def test_of_several_stop_tokens_the_one_that_ends_a_turn_is_learned(name):
    chat = chat_with(t.ALL[name], stops=("</s>", "<end>"))
    assert [answer for _, answer in spelt(chat, chat_of("Hi", "Yes."))] == ["Yes.<end>"]


@pytest.mark.parametrize("spaced", [False, True])
@pytest.mark.parametrize("name", [*t.ALL, "no template"])
def test_any_template_learns_each_answer_after_decodings_prompt_and_loses_no_text(name, spaced):
    chat, messages = chat_with(t.ALL.get(name), spaced=spaced), said(*UNTIDY, "a:Yes.")
    examples, tally = kept(chat, messages)
    assert [prompt for prompt, _ in examples] == chat.encode_prompts([messages[:6], messages[:9]])
    for (prompt, answer), text in zip(examples, ("No.", "Yes."), strict=True):
        assert (prompt[0], (prompt + answer).count(1)) == (1, 1)  # one BOS
        assert (answer[-1], answer.count(2)) == (2, 1)
        assert chat.decode(answer).split("</think>")[-1].strip() == text
    assert all(each["content"] in chat.decode(examples[-1][0]) for each in messages[:-1])
    assert tally.skipped == {answers.UNASKED: 1, answers.NO_TEXT: 1}


def test_without_a_question_a_system_message_is_the_prompt():
    chat = chat_with(t.PLAIN)
    assert spelt(chat, said("s:Rhyme.", "a:Time.")) == [
        ("<s>[system]Rhyme.</s>\n[assistant]", "Time.</s>")
    ]
    assert kept(chat, said("a:Time."))[1].skipped == {answers.UNASKED: 1}


def test_the_learned_tokens_are_those_of_a_templates_generation_marks_and_the_stop():
    chat, messages = chat_with(t.MARKED), chat_of("Hi", "Yes.", "More?", "No.")
    whole = chat.tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    mask = [0] * len(whole["input_ids"])
    for prompt, answer in kept(chat, messages)[0]:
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
    examples = spelt(chat_with(t.ALL[name]), chat_of("Hi", REASONED, "More?", "So."))
    assert [answer for _, answer in examples] == [f"{with_reasoning}</s>", f"{without}</s>"]


def test_a_later_prompt_has_the_earlier_turns_as_the_template_rewrites_them():
    _, (prompt, _) = spelt(chat_with(t.FORGETS_REASONING), chat_of("Hi", REASONED, "More?", "No."))
    assert prompt == "<s>[user]Hi</s>\n[assistant]So.</s>\n[user]More?</s>\n[assistant]"
    assert spelt(chat_with(t.INSTRUCTIONS), said("s:Rule.", "u:A", "a:Bb", "u:C", "a:Dd")) == [
        ("<s>[ask]Rule. A[/ask]", " Bb</s>"),
        ("<s>[ask]A[/ask] Bb</s>[ask]Rule. C[/ask]", " Dd</s>"),
    ]


@pytest.mark.parametrize("name", ["NO_SYSTEM", "TAKES_TURNS", "DROPS_ROLES"])
def test_a_system_message_without_a_place_opens_the_users(name, caplog):
    chat = chat_with(t.ALL[name])
    for _ in range(2):
        assert chat.render(said("s:Rule.", "u:Hi")) == "<s>[user]Rule.\n\nHi</s>\n[assistant]"
    (warning,) = caplog.messages
    assert "no place for opening system messages" in warning


def test_a_conversation_that_the_template_takes_is_left_as_it_is(caplog):
    with_call = said("u:Rain?", "a:", "t:Dry")
    with_call[1]["tool_calls"] = [{"name": "look"}]
    for template, messages in ((t.PLAIN, said(*UNTIDY)), (t.NEEDS_CALLS, with_call)):
        chat = chat_with(template)
        assert chat.encode_prompts([messages])[0] == chat.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
    assert not caplog.messages


def test_a_tools_reply_is_masked_and_the_text_before_its_call_has_no_stop():
    examples = spelt(chat_with(t.NEEDS_CALLS), said("u:Rain?", "a:I look.", "t:Dry", "a:No."))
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
        kept(chat, messages)
    examples, tally = kept(chat, messages, skip_refused=True)
    assert (len(examples), tally.skipped) == (1, {answers.REFUSED: 1})


def test_an_answer_gets_no_space_that_the_whole_text_would_not_have():
    chat, messages = chat_with(t.PLAIN, spaced=True), chat_of("Hi", "Yes, sure.")
    (((prompt, answer),), _), (whole,) = (
        kept(chat, messages),
        chat.encode_rendered([chat.render(messages, False)]),
    )
    assert prompt + answer == whole[:-1]


def test_an_answer_never_merges_into_the_last_token_of_its_prompt():
    chat = chat_with(
        t.PLAIN.replace("]{{ m.c", "]{{ '\\n' }}{{ m.c").replace("t]'", "t]\\n'"), spaced=True
    )
    ((prompt, answer),), _ = kept(chat, chat_of("Hi", "\nYes"))
    assert chat.tokenizer.convert_ids_to_tokens(prompt[-2:] + answer) == [*"]\n\nYes", "</s>"]


def test_without_a_template_a_prompt_has_one_bos_and_no_eos():
    chat = chat_with(None, added="<s> $A </s>")
    for question in ("Hi", "<s>Hi"):
        assert spelt(chat, chat_of(question, "Yes")) == [("<s>Hi", "\n\nYes</s>")]


def test_at_every_length_limit_an_answer_is_whole_or_cut_or_counted():
    chat, messages = chat_with(t.PLAIN), chat_of("Hi", "Yes.", "More?", "No.", "And?", "End.")
    whole, _ = kept(chat, messages)
    for limit in range(3, sum(map(len, whole[-1])) + 2):
        examples, tally = kept(chat, messages, limit)
        assert examples == [(p, a[: limit - len(p)]) for p, a in whole if len(p) + 2 <= limit]
        assert tally.skipped[answers.NO_ROOM] == len(whole) - len(examples)
        assert tally.truncated[answers.AT_LENGTH] == sum(a[-1] != 2 for _, a in examples)


def test_the_turns_past_the_length_limit_are_not_rendered(monkeypatch):
    chat, sizes = chat_with(t.PLAIN), []
    render = chat.render
    monkeypatch.setattr(chat, "render", lambda m, *rest: sizes.append(len(m)) or render(m, *rest))
    examples, tally = kept(chat, chat_of(*["Hi", "Yes."] * 5000), 100)
    assert (len(examples), tally.skipped) == (3, {answers.NO_ROOM: 4997})
    assert max(sizes) == 7


@pytest.mark.parametrize(("text", "cut"), [("Old</s>", 0), ("Old</s> and new", 1)])
def test_an_answer_ends_at_a_stop_token_in_its_text_and_lost_text_is_counted(text, cut):
    chat = chat_with(t.PLAIN)
    assert spelt(chat, chat_of("Hi", text))[0][1] == "Old</s>"
    assert kept(chat, chat_of("Hi", text))[1].truncated[answers.AT_STOP] == cut


def test_the_real_models_examples_are_the_start_of_the_whole_conversation(real):
    messages, tokenizer = chat_of("Hi", "Hello there.", "Café?", "Oui ☕"), real.chat.tokenizer
    whole = tokenizer.apply_chat_template(messages, return_dict=False)
    examples, _ = kept(real.chat, messages)
    assert all(p + a == whole[: len(p + a)] for p, a in examples)
    assert [tokenizer.decode(a) for _, a in examples] == [
        "Hello there.<|im_end|>",
        "Oui ☕<|im_end|>",
    ]
