"""Small chat templates, each with a habit of a real family, and tokenizers to go with them."""

import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from drafthead.models.chat.tokenizer import Chat


def template(text="m.content", before="", each="", close="</s>\n", opening="[assistant]"):
    return (
        "{{ bos_token }}" + before + "{% for m in messages %}" + each + "[{{ m.role }}]"
        "{{ " + text + " }}{{ " + repr(close) + " }}{% endfor %}"
        "{% if add_generation_prompt %}{{ " + repr(opening) + " }}{% endif %}"
    )  # fmt: skip


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('Not that. Never') }}{% endif %}"


WITHOUT_REASONING = "m.content.split('</think>')[-1].lstrip()"
PLAIN = template()
MARKED = PLAIN.replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}",
)
DEFAULT_SYSTEM = template(
    before="{% if messages[0].role != 'system' %}[system]Be kind.</s>{% endif %}"
)
TRIMS = template("m.content | trim")
NO_STOP = template(close="\n\n")
OTHER_END = template(close="<end>")
ALWAYS_OPENS = OTHER_END.replace("if add_generation_prompt", "if true")
ENDS_THE_LAST_TURN = template(close="<end>\n").replace("{% endif %}", "{% else %}</s>{% endif %}")
STOPS_BY_ASKING = template(close="").replace(
    "[{{ m.role }}]", "{{ '<end>' if m.role == 'user' else '[assistant]' }}"
)
IN_PARTS = template("m.content[0]['text']")
# No generation prompt, a space before an answer, and the system text beside the last question only
INSTRUCTIONS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[ask]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}[/ask]{% elif m.role == 'assistant' %} {{ m.content | trim }}</s>{% endif %}"
    "{% endfor %}"
)
FORGETS_REASONING = template(f"m.content if loop.last else {WITHOUT_REASONING}")
STRIPS_REASONING = template(WITHOUT_REASONING)
ADDS_REASONING = template(
    "('<think></think>' if loop.last and m.role == 'assistant' and '</think>' not in m.content "
    "else '') + m.content"
)
OPENS_REASONING = template(WITHOUT_REASONING, opening="[assistant]<think>\n")
RULES_OUT_REASONING = template(opening="[assistant]<think></think>")
NO_SYSTEM = template(each=refusing("m.role == 'system'"))
TAKES_TURNS = template(each=refusing("m.role != ['user', 'assistant'][loop.index0 % 2]"))
DROPS_ROLES = PLAIN.replace("in messages", "in messages if m.role in ['user', 'assistant']")
ONE_SYSTEM = PLAIN.replace("in messages", "in messages if m.role != 'system' or m == messages[0]")
NEEDS_CALLS = template(
    "m.content + (m.tool_calls[0].function.name if m.tool_calls else '')",
    each=refusing("m.role == 'tool' and not loop.previtem.tool_calls"),
)
PICKY = template(each=refusing("'taboo' in m.content"))
ALL = {name: text for name, text in dict(vars()).items() if name.isupper() and "{%" in text}


# Templates that know tools, reasoning or the date, in the manner of the family that each names
SCHEMAS = "{% for tool in tools or [] %}[tool]{{ tool.function.name }}{% endfor %}"
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}{% endfor %}"
SWITCH = "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
AGENT = (  # Qwen3: only the last turn keeps its reasoning
    SCHEMAS + "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}" + CALLS + "</s>"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}" + SWITCH
)  # fmt: skip
# SmolLM3: it describes reasoning and calls, and writes neither field
DESCRIBES = "Use <think></think> and <tool_call>." + SCHEMAS + PLAIN + SWITCH
CHANNELS = (  # gpt-oss
    SCHEMAS + "{% for m in messages %}[{{ m.role }}]{% if m.role != 'assistant' %}"
    "{{ m.content }}<end>{% else %}" + refusing("m.tool_calls and m.content and m.thinking")
    + "{% if m.thinking and (loop.last or m.tool_calls) %}"
    "<plan>{{ m.thinking }}<end>[assistant]{% endif %}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}<call>"
    "{% else %}<final>{{ m.content }}{{ '</s>' if loop.last else '<end>' }}{% endif %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)  # fmt: skip


def with_calls(call, check="false"):
    """Its calls take the place of the content, as in Llama 3.1 and Mistral."""
    each = "{% for c in m.tool_calls %}" + refusing(check) + "{% endfor %}"
    return SCHEMAS + template(f"({call}) if m.tool_calls else m.content", each=each)


ONE_CALL = with_calls("m.tool_calls[0].function.name", check="loop.index > 1")
SHORT_IDS = with_calls("m.tool_calls[0].function.name + m.tool_calls[0].id", "c.id | length != 9")
TEXT_ARGUMENTS = with_calls("m.tool_calls[0].function.name + m.tool_calls[0].function.arguments")
DATED = template(before="{{ strftime_now('%d %b %Y') }}")

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
UNTIDY = ("s:Rule.", "a:Hello.", "u:One", "u:Two", "a:", "t:Dry", "a:No.", "s:Later.", "u:Three")


def said(*texts):
    return [{"role": ROLES[text[0]], "content": text[2:]} for text in texts]


def tool_use(content="", calls=1, **fields):
    """A question, a call of `look`, its result and the answer."""
    call = {"type": "function", "id": "c1", "function": {"name": "look", "arguments": {"at": 1}}}
    question, calling, result, answer = said("u:Rain?", f"a:{content}", "t:Dry", "a:No.")
    calling |= {"tool_calls": [call] * calls, **fields}
    return [question, calling, result | {"tool_call_id": "c1"}, answer]


def chat_with(template, stops=("</s>",), spaced=False, added="<s> $A", markers=()):
    """Single characters, but for two line breaks. With `spaced`, a text starts with a space."""
    special = ["<unk>", "<s>", "</s>", "<end>", *markers]
    symbols = [*special, *string.printable, "▁", "\n\n"]
    backend = Tokenizer(
        models.BPE({s: i for i, s in enumerate(symbols)}, [("\n", "\n")], unk_token="<unk>")
    )
    backend.decoder = decoders.Fuse()
    if spaced:  # as SentencePiece does it
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(special)
    backend.post_processor = processors.TemplateProcessing(
        added, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    return Chat(tokenizer, [symbols.index(stop) for stop in stops])


class ScriptedModel:
    """Reasons about the question by repeating it, unless the prompt rules reasoning out."""

    def __init__(self, chat):
        self.chat = chat

    def complete(self, prompts, budgets, temperature, task):
        return [self._answer(ids)[: max(n, 0)] for ids, n in zip(prompts, budgets, strict=True)]

    def _answer(self, ids):
        history, _, written = self.chat.tokenizer.decode(ids).rpartition("</s>[assistant]")
        thought = "" if written == "<think></think>" else history.rpartition("]")[2]
        text = f"<think>{thought}</think>So.</s>".removeprefix(written)
        return self.chat.encode_continuations([text])[0]
