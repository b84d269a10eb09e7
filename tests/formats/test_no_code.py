"""Opening a file runs nothing that the file names."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from drafthead import Decoder, InputError, load_head
from drafthead.data.corpus import Corpus
from drafthead.drafters.storage.tuned_trees import NAME
from drafthead.models.chat.images import Images
from drafthead.training.checkpoints import Checkpoint
from tests.commands.running import TRAIN, assert_one_sentence, command, succeed
from tests.formats.released import FOLDER, HEADS, base, copy_of
from tests.helpers import editing_config

MODEL = f"model.name={FOLDER / 'model'}"
CLASS = "leaves_a_mark.Head"
NAMING = {"_target_": CLASS, "auto_map": {"AutoConfig": CLASS, "AutoModel": CLASS}}


@pytest.fixture
def mark(tmp_path, monkeypatch):
    """The file that importing CLASS would make, which no test may."""
    path = tmp_path / "mark"
    (tmp_path / "leaves_a_mark.py").write_text(f"open({str(path)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    yield path
    assert not path.exists()


@pytest.fixture
def outside(tmp_path, mark):
    with editing_config(folder := copy_of("head_v1/redrafter", tmp_path)) as config:
        config |= {"kind": CLASS, "allow_code": True}
    return folder


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "init_head=head"],
        ["eval", "head=head"],
        ["generate", "why?", "head=head"],
        ["tune", "head=head"],
        ["verify", "head=head"],
        ["bench", "parts=startup", "head=head"],
        ["export", "apple", "head=head"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_no_command_imports_a_heads_class_unasked(outside, arguments):
    advice = "outside formats" if arguments[0] == "export" else "allow_code"
    assert_one_sentence(command(outside.parent, *arguments, MODEL), CLASS, advice)


def test_a_decoder_does_not_import_it_even_with_a_text_for_the_flag(outside):
    with pytest.raises(InputError, match="allow_code"):
        Decoder.from_pretrained(FOLDER / "model", head=outside)
    with pytest.raises(InputError, match="allow_code must be true or false"):
        load_head(outside, allow_code="false")


def mappings_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from mappings_in(item)


@pytest.mark.parametrize("name", HEADS)
def test_a_class_named_anywhere_else_in_a_heads_files_is_only_text(name, tmp_path, mark):
    folder, loaded = copy_of(name, tmp_path), 0
    shutil.copy(FOLDER / "tuned_trees_v2.json", folder / NAME)
    for path in (folder / "config.json", folder / NAME):
        text = path.read_text()
        for place, _ in enumerate(mappings_in(json.loads(text))):
            list(mappings_in(content := json.loads(text)))[place].update(NAMING)
            path.write_text(json.dumps(content))
            with suppress(InputError):
                loaded += bool(Decoder(base(), load_head(folder)))
        path.write_text(text)
    assert loaded


def test_a_stored_config_is_never_interpolated(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "a private value")
    with editing_config(copy_of("head_v1/eagle3", tmp_path)) as config:
        config["training"]["config"]["seed"] = config["base"]["name"] = "${oc.env:PRIVATE}"
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text("seed: ${oc.env:PRIVATE}")
    settings = [*TRAIN, "data.conversations=4", "train.max_steps=1", "output_dir=run"]
    succeed(tmp_path, "train", "init_head=head", "resume=true", MODEL, *settings)
    assert not any(b"a private value" in path.read_bytes() for path in tmp_path.rglob("*.*"))
    assert load_head(tmp_path / "head").base.name == "${oc.env:PRIVATE}"


class Marking:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    "read", [Checkpoint.load, Corpus.load, lambda path: Images(path, base().model.spec)]
)
def test_a_pickle_in_the_place_of_tensors_is_refused(read, tmp_path, mark):
    with (path := tmp_path / "pickled.safetensors").open("wb") as file:
        torch.save(Marking(mark), file)
    with pytest.raises(InputError, match=r"pickled\.safetensors"):
        read(path)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("name", ["head_v1/medusa", "apple", "speculators"])
def test_a_pickle_is_not_loaded_as_a_head(name, file, tmp_path, mark):
    (copy_of(name, tmp_path) / "model.safetensors").unlink()
    with (tmp_path / "head" / file).open("wb") as opened:
        torch.save(Marking(mark), opened)
    with pytest.raises(InputError, match=r"model\.safetensors"):
        load_head(tmp_path, allow_code=True)
