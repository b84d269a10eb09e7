import json
from importlib.resources import files

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, LlamaConfig, MistralConfig

from drafthead import InputError
from drafthead.models.loading.pretrained import load_chat
from drafthead.models.loading.tokenizer import find_tokenizer
from tests.helpers import chat_of

TEXT = "a bad egg, and a café"


def name_class(folder, name):
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))


def save_byte_level(folder, declared_class):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(show_progress=False))
    tokenizer.save(str(folder / "tokenizer.json"))
    name_class(folder, declared_class)
    return tokenizer.encode(TEXT).ids


def test_a_byte_level_tokenizer_that_names_llamas_class_keeps_its_own_rules(tmp_path):
    LlamaConfig().save_pretrained(tmp_path)  # as DeepSeek-R1-Distill-Llama is published
    expected = save_byte_level(tmp_path, "LlamaTokenizerFast")
    assert load_chat(tmp_path)[0].encode_continuations([TEXT]) == [expected]


def test_a_class_that_transformers_corrects_by_hub_name_is_corrected(tmp_path):
    expected = save_byte_level(tmp_path, "GPT2Tokenizer")
    named, unnamed = (find_tokenizer(None, tmp_path, n) for n in ("allenai/dolma2-tokenizer", "x"))
    assert named(TEXT).input_ids == expected
    assert unnamed(TEXT).input_ids != expected


def test_a_sentencepiece_model_alone_loads(tmp_path):
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

    LlamaConfig().save_pretrained(tmp_path)
    name_class(tmp_path, "LlamaTokenizer")
    with (tmp_path / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "vocab_size": 24, "normalization_rule_name": "identity"}
        SentencePieceTrainer.train(sentence_iterator=iter([TEXT]), model_writer=file, **options)
    expected = SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(TEXT)
    assert load_chat(tmp_path)[0].encode_continuations([TEXT]) == [expected]


def test_a_damaged_sentencepiece_model_is_named(tmp_path):
    LlamaConfig().save_pretrained(tmp_path)
    name_class(tmp_path, "LlamaTokenizer")
    (tmp_path / "tokenizer.model").write_text("version 1\noid sha256:ab\n")
    with pytest.raises(InputError, match=r"tokenizer\.model is not a SentencePiece model"):
        load_chat(tmp_path)


@pytest.mark.parametrize(("version", "held"), [("v3", False), ("v3", True), ("v7", False)])
def test_tekken_gives_the_ids_of_mistral_commons_template(tmp_path, version, held):
    pytest.importorskip("mistral_common")
    MistralConfig().save_pretrained(tmp_path)
    tekken = json.loads((files("mistral_common") / "data/tekken_240911.json").read_bytes())
    config = tekken["config"] | {"version": version, "default_vocab_size": 4000}
    small = {"config": config, "vocab": tekken["vocab"][:3000]}  # 1000 ids are special
    (tmp_path / "tekken.json").write_text(json.dumps(small))
    reference = AutoTokenizer.from_pretrained(tmp_path)
    assert type(reference).__name__ == "MistralCommonBackend"
    chat, _ = load_chat(tmp_path, reference if held else None)

    turns = [{"role": "system", "content": "Be brief."}, *chat_of(TEXT, "No. ", "DON'T 1234 ")]
    function = {"name": "look", "description": "Look.", "parameters": {"type": "object"}}
    call = {"id": "abc123456", "type": "function", "function": {"name": "look", "arguments": {}}}
    tool_use = [
        *chat_of(TEXT),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "found", "tool_call_id": call["id"], "name": "look"},
    ]
    for messages, tools in [
        (turns, None),
        (tool_use, [{"type": "function", "function": function}]),
    ]:
        expected = reference.apply_chat_template(messages, tools=tools).input_ids
        assert chat.with_options(tools).encode_prompts([messages]) == [expected]


def test_tekken_with_no_template_names_the_package_that_has_it(checkpoint, caplog):
    (checkpoint / "chat_template.jinja").unlink()
    (checkpoint / "tekken.json").write_text("{}")
    assert not load_chat(checkpoint)[0].has_template
    assert "install mistral-common" in caplog.text


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("text", ["", "[]", '{"added_tokens": [], "added_tokens_decoder": 3}'])
def test_a_damaged_file_is_an_input_error(checkpoint, name, text):
    (checkpoint / name).write_text(text)
    with pytest.raises(InputError, match="Cannot load the tokenizer"):
        load_chat(checkpoint)
