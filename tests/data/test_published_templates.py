"""Prompts and learned tokens under published chat templates, where their copies are at hand."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from drafthead.models.chat.messages import message
from drafthead.models.chat.reasoning import parse_answer
from drafthead.models.chat.tokenizer import Chat
from tests.data.test_examples import build
from tests.helpers import shared

PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A name."}}}
TOOLS = [
    {"type": "function", "function": {"name": "tides", "description": "Tides.", "parameters": PORT}}
]
ARGUMENTS, CALL_ID = '{"port": "Sète"}', "abcdefghi"
FUNCTION = {"name": "tides", "arguments": {"port": "Sète"}}
CALL = {"type": "function", "id": CALL_ID, "function": FUNCTION}
RESULT = message("tool", "14:05", tool_call_id=CALL_ID, name="tides")
CHAT = [
    message("system", "Be brief."),
    message("user", "When can we sail?"),
    message("assistant", "", reasoning_content="Look.", tool_calls=[CALL]),
    RESULT,
    message("assistant", "At two.", reasoning_content="Round it."),
    message("user", "Sure?"),
    message("assistant", "Yes.", reasoning_content="I am."),
]
TURNS = (2, 4, 6)

HERMES = f'<tool_call>\n{{"name": "tides", "arguments": {ARGUMENTS}}}\n</tool_call>'
THINK = "<think>\n{}\n</think>\n\n"
# Its stop tokens, and how it writes reasoning, a call and an answer
FAMILIES = {
    "qwen3": (["<|im_end|>"], THINK, f"{HERMES}<|im_end|>", "{}<|im_end|>"),
    "smollm3": (["<|im_end|>"], THINK, f"{HERMES}<|im_end|>", "{}<|im_end|>"),
    "gptoss": (
        ["<|return|>", "<|call|>"],
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        f" to=functions.tides<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>",
        "<|channel|>final<|message|>{}<|return|>",
    ),
    "llama3_1": (
        ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"],
        "",
        f'{{"name": "tides", "parameters": {ARGUMENTS}}}<|eot_id|>',
        "{}<|eot_id|>",
    ),
    "mistral_nemo": (
        ["</s>"],
        "",
        f'[TOOL_CALLS][{{"name": "tides", "arguments": {ARGUMENTS}, "id": "{CALL_ID}"}}]</s>',
        "{}</s>",
    ),
    "mistral_small3_2": (
        ["</s>"],
        "",
        f"[TOOL_CALLS]tides[CALL_ID]{CALL_ID}[ARGS]{ARGUMENTS}</s>",
        "{}</s>",
    ),
    "ministral3_reasoning": (
        ["</s>"],
        "[THINK]{}[/THINK]",
        f"[TOOL_CALLS]tides[ARGS]{ARGUMENTS}</s>",
        "{}</s>",
    ),
}
MARKERS = ["<s>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>", "[/INST]", "[TOOL_CALLS]"]


def chat_of_family(name):
    """With a byte-level BPE that is trained on the template, so that neighbours do merge."""
    source, stops = shared(f"chat_templates/{name}.jinja").read_text("utf-8"), FAMILIES[name][0]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=MARKERS + stops,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([source, str(CHAT)], trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=stops[0], chat_template=source
    )
    return Chat(tokenizer, tokenizer.convert_tokens_to_ids(stops))


def templated(chat, messages, **options):
    """gpt-oss's template reads the reasoning from `thinking`."""
    given = [
        each | {"thinking": each["reasoning_content"]} if "reasoning_content" in each else each
        for each in messages
    ]
    return chat.tokenizer.apply_chat_template(
        given, add_generation_prompt=True, return_dict=False, **options
    )


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        *((name, {}) for name in FAMILIES),
        ("qwen3", {"enable_thinking": False}),
        ("smollm3", {"enable_thinking": False}),
        ("gptoss", {"reasoning_effort": "high"}),
    ],
    ids=str,
)
def test_prompts_are_the_templates_and_answers_are_what_the_model_writes(name, kwargs):
    chat, (_, reasoning, call, answer) = chat_of_family(name), FAMILIES[name]
    reasoning = reasoning if kwargs.get("enable_thinking", True) else ""
    examples, stats = build(chat, CHAT, 5000, tools=TOOLS, chat_template_kwargs=kwargs)
    assert [prompt for prompt, _ in examples] == [
        templated(chat, CHAT[:turn], tools=TOOLS, **kwargs) for turn in TURNS
    ]
    assert [chat.tokenizer.decode(ids) for _, ids in examples] == [
        reasoning.format("Look.") + call,
        reasoning.format("Round it.") + answer.format("At two."),
        reasoning.format("I am.") + answer.format("Yes."),
    ]
    assert stats.lost_reasoning == (0 if reasoning else 3)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_models_own_answer_gives_the_next_prompt_that_a_client_would(name):
    chat = chat_of_family(name).with_options(TOOLS)
    _, written, (following, _) = build(chat, CHAT, 5000)[0]
    reply = parse_answer(chat, *written).message
    assert reply == (CHAT[4] if FAMILIES[name][1] else message("assistant", "At two."))
    assert chat.encode_prompts([[*CHAT[:4], reply, CHAT[5]]]) == [following]


@pytest.mark.parametrize("name", FAMILIES)
def test_both_of_two_parallel_calls_are_learned(name):
    chat, calling = chat_of_family(name), message("assistant", "", tool_calls=[CALL, CALL])
    examples, _ = build(chat, [CHAT[1], calling, RESULT, RESULT, CHAT[4]], 5000, tools=TOOLS)
    assert all(answer[-1] in chat.stop_ids for _, answer in examples)
    assert sum(chat.decode(answer).count(ARGUMENTS) for _, answer in examples) == 2
