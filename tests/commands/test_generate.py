import io

import pytest

from drafthead import Decoder
from tests.commands.running import assert_one_sentence, command, succeed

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
    ],
)
def test_a_bad_call_is_one_sentence(head, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.setattr("sys.stdin", io.StringIO())
    assert_one_sentence(command(tmp_path, "generate", *arguments, f"head={head}"), cause)
