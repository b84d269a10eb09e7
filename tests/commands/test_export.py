import sys

import pytest
import torch

from drafthead import load_head
from drafthead.export import apple, writing
from tests.commands.running import command, succeed
from tests.export.exporting import config_of, export, refusal
from tests.helpers import (
    editing_config,
    editing_tensors,
    random_head,
    save_apple_head,
    save_tiny_model,
)


@pytest.mark.parametrize(
    ("name", "kind", "advice"),
    [
        ("apple", "eagle3", "export it as speculators or vllm."),
        ("speculators", "redrafter", "export it as apple or trtllm or vllm."),
        ("gguf", "redrafter", "export it as apple or trtllm or vllm."),
        ("trtllm", "redrafter_attn", "export it as vllm."),
        ("vllm", "medusa", "redrafter and redrafter_attn heads have"),
    ],
)
def test_a_head_is_refused_with_the_formats_that_hold_it(tiny, tmp_path, name, kind, advice):
    assert advice in refusal(tmp_path, name, head=random_head(tiny, kind))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["onnx"], "apple, speculators, trtllm, gguf, vllm, not 'onnx'"),
        (["overwrite=true"], "must be one of apple"),
        (["apple"], "set head="),
        (["vllm"], "set head="),
        (["vllm", "head=theirs"], "set model.name="),
        (["gguf"], "set model.name="),
        (["trtllm", "head=theirs"], "set model.name="),
        (["apple", "head=theirs", "dtype=int8"], "dtype must be"),
        (["apple", "head=theirs", "+trtllm.ranks=2"], "trtllm.ranks is not a setting"),
        (["apple", "head=theirs", "overwrite=yes"], "true or false"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, arguments, words):
    save_apple_head(tmp_path / "theirs")
    assert words in refusal(tmp_path, *arguments)


def test_a_head_of_its_own_class_is_not_sent_after_allow_code(tiny, tmp_path):
    random_head(tiny).save_pretrained(tmp_path / "mine")
    with editing_config(tmp_path / "mine") as config:
        config["kind"] = "my_heads.Mine"
    assert "my_heads.Mine; only dflash," in refusal(tmp_path, "apple", "head=mine")


def test_an_export_is_replaced_only_on_request(tmp_path):
    save_apple_head(tmp_path / "a é, [1]")
    arguments, out = ("export", "apple", "head=a é, [1]"), tmp_path / "outputs/apple"
    assert "outputs/apple" in succeed(tmp_path, *arguments).out
    assert "overwrite=true" in command(tmp_path, *arguments, "dtype=bf16").err
    assert config_of(out)["dtype"] == "float32"
    succeed(tmp_path, *arguments, "dtype=bf16", "overwrite=true")
    assert config_of(out)["dtype"] == "bfloat16"
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("target", ["head", "theirs", "notes", "notes/a.txt", "."])
def test_nothing_but_an_export_is_ever_replaced(tiny, tmp_path, target):
    save_apple_head(tmp_path / "theirs")
    save_apple_head(tmp_path / "notes")
    (tmp_path / "notes/a.txt").write_text("mine")
    settings = "head=theirs", f"output_dir={target}", "overwrite=true"
    assert "to a new folder" in refusal(tmp_path, "apple", *settings, head=random_head(tiny))


def test_an_empty_folder_takes_the_export(tiny, tmp_path):
    (tmp_path / "out").mkdir()
    assert load_head(export(tmp_path, "apple", head=random_head(tiny))[0]).options["rnn"]


def test_a_full_disk_leaves_the_earlier_export_whole(tiny_folder, tmp_path, monkeypatch):
    out, _ = export(tmp_path, "trtllm", model=tiny_folder)
    before = {path: path.read_bytes() for path in out.iterdir()}

    def full(tensor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writing, "raw_bytes", full)
    settings = "trtllm.tp=2", "overwrite=true"
    assert "No space left" in refusal(tmp_path, "trtllm", *settings, model=tiny_folder)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


@pytest.mark.parametrize(("value", "words"), [(1e6, "overflows float16"), (torch.nan, "has NaN")])
def test_a_weight_that_the_dtype_cannot_hold_is_refused(tmp_path, value, words):
    with editing_tensors(model := save_tiny_model(tmp_path / "model")) as tensors:
        tensors["lm_head.weight"][3, 3] = value
    assert words in refusal(tmp_path, "trtllm", "dtype=float16", model=model)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gpt2"}, "this format takes llama, qwen2, cogvlm"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
        ({"intermediate_size": 64}, "has the shape"),
        ({"hidden_size": "wide"}, "is not valid"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, change, words):
    with editing_config(model := save_tiny_model(tmp_path / "model")) as config:
        config |= change
    assert words in refusal(tmp_path, "trtllm", model=model)


def test_a_missing_extra_names_its_install_command(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install 'drafthead[gguf]'" in refusal(tmp_path, "gguf", model=tiny_folder)


def test_an_export_that_finishes_second_does_not_replace_the_first(tmp_path, monkeypatch):
    save_apple_head(tmp_path / "head")
    write = apple.write_head

    def overtaken(head, folder, dtype):
        write(head, folder, dtype)
        write(head, tmp_path / "out", torch.float16)

    monkeypatch.setattr(apple, "write_head", overtaken)
    outcome = command(tmp_path, "export", "apple", "head=head", "output_dir=out")
    assert "holds an earlier export" in outcome.err
    assert config_of(tmp_path / "out")["dtype"] == "float16"
