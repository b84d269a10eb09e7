import io
import json

import pytest

from drafthead import Decoder
from drafthead.commands.generate import _show
from tests.commands.running import assert_one_sentence, command, succeed
from tests.helpers import TEMPLATE, save_tiny_model

ODD = "what's 1=1, or ${x} [é]?"


@pytest.fixture(scope="module")
def head(trained_head, tmp_path_factory):
    trained_head.save_pretrained(folder := tmp_path_factory.mktemp("head"))
    return folder


@pytest.mark.parametrize(
    ("arguments", "prompt"),
    [
        ([ODD], ODD),
        (["top_k=9", "prompt=x=1"], "x=1"),
        (["x=1, so?"], "x=1, so?"),
        (["--config-dir", ".", "lookup=false", "-1 or 1?"], "-1 or 1?"),
        ([], "piped"),
    ],
)
def test_it_prints_the_answer_to_the_prompt_as_typed(
    tiny_folder, head, tmp_path, monkeypatch, arguments, prompt
):
    monkeypatch.setattr("sys.stdin", io.StringIO("piped\n"))
    settings = {"max_new_tokens": 20, "temperature": 0.7, "top_k": 9, "seed": 4}
    given = [f"{key}={value}" for key, value in settings.items()]
    outcome = succeed(tmp_path, "generate", *arguments, f"head={head}", *given)
    result = Decoder.from_pretrained(tiny_folder, head=head, device="cpu").generate(
        prompt, **settings
    )
    assert outcome.out == result.text + "\n"
    assert f"Steps: {result.steps}." in outcome.err
    assert "Seed: 4." in outcome.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "no prompt"),
        ([" "], "no prompt"),
        (["why", "so?"], "quotes"),
        (["why?", "top_p=2"], "top_p"),
        (["why?", "+a=2"], "a is not"),
        (["why?", "min_p=2"], "min_p"),
        (["why?", "stop_token_ids=[999]"], "stop_token_ids"),
        (["why?", "tools=absent.json"], "absent.json"),
        (["why?", "model.chat_template_kwargs=3"], "chat_template_kwargs"),
    ],
)
def test_a_bad_call_is_one_sentence(head, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.setattr("sys.stdin", io.StringIO())
    assert_one_sentence(command(tmp_path, "generate", *arguments, f"head={head}"), cause)


def test_the_generation_controls_decide_the_text(tiny_folder, head, tmp_path):
    def answer(*controls):
        return succeed(tmp_path, "generate", "why?", f"head={head}", "max_new_tokens=20", *controls)

    decoder = Decoder.from_pretrained(tiny_folder, device="cpu")
    free = decoder.generate("why?", max_new_tokens=20, logprobs=True)
    assert answer("temperature=5", "min_p=1").out == free.text + "\n"
    assert answer("temperature=5", "seed=0").out != free.text + "\n"
    stop = free.text[5:8]
    assert answer(f"stop={stop}").out == free.text.partition(stop)[0] + "\n"
    token = free.token_ids[5]
    stopped = answer(f"stop_token_ids=[{token}]").err
    assert f"Tokens: {free.token_ids.index(token) + 1}." in stopped
    assert "Stopped by: stop_token." in stopped

    lines = answer("logprobs=true").out.removeprefix(free.text + "\n").splitlines()
    logprobs, ids, _ = zip(*(line.split("\t") for line in lines), strict=True)
    assert list(map(int, ids)) == free.token_ids
    assert list(map(float, logprobs)) == pytest.approx(free.logprobs, abs=1e-4)


def test_ignore_eos_goes_past_the_models_stop_tokens(tmp_path):
    model = save_tiny_model(tmp_path / "model", generation={"eos_token_id": list(range(48))})
    arguments = ["generate", "why?", "head=none", f"model.name={model}", "max_new_tokens=9"]
    assert "Tokens: 1." in succeed(tmp_path, *arguments).err
    assert "Tokens: 9." in succeed(tmp_path, *arguments, "ignore_eos=true").err


@pytest.mark.parametrize("switch", ["={mode:quick}", ".mode=quick"])
def test_tools_and_the_templates_variables_reach_the_prompt(tmp_path, switch):
    source = "{{ mode }}{% for tool in tools or [] %}{{ tool.name }}{% endfor %}" + TEMPLATE
    model = save_tiny_model(tmp_path / "model", template=source)
    (tmp_path / "tools (1).json").write_text(json.dumps([{"name": "look"}]))
    arguments = ["generate", "why?", "head=none", f"model.name={model}", "max_new_tokens=12"]
    outcome = succeed(
        tmp_path, *arguments, "tools=tools (1).json", f"model.chat_template_kwargs{switch}"
    )
    decoder = Decoder.from_pretrained(model, device="cpu")
    ids = decoder.base.chat.tokenizer.encode("quicklook<s>u:why?</s>\na:", add_special_tokens=False)
    wanted, bare = decoder.generate([ids, "why?"], max_new_tokens=12)
    assert outcome.out == wanted.text + "\n" != bare.text + "\n"


@pytest.mark.parametrize(("terminal", "shown"), [(True, "\\x1b[2J\n"), (False, "\x1b[2J\n")])
def test_an_answers_escape_codes_reach_a_pipe_but_no_terminal(capsys, monkeypatch, terminal, shown):
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    _show("\x1b[2J\n")
    assert capsys.readouterr().out == shown
