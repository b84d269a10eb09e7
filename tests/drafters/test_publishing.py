import json
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import huggingface_hub
import pytest
import torch
from huggingface_hub import HfApi, ModelCard
from huggingface_hub.utils import filter_repo_objects

from drafthead import Decoder, InputError, load_head
from drafthead.drafters.medusa import Medusa
from drafthead.drafters.storage.saving import save_head
from tests.helpers import ROOT

HISTORY = {"tokens_per_step": 2.34567, "config": {"seed": 4, "data": {"path": "/home/secret.csv"}}}


class Outside(Medusa):
    pass


class Address(str):
    @property
    def repo_id(self):
        return self.removeprefix("hub:")


@pytest.fixture
def hub(tmp_path, tiny_folder):
    """Folders in place of the Hub. The mocks have the client's own signatures."""
    root = tmp_path / "hub"
    shutil.copytree(tiny_folder, root / "org/base")

    def create(api, repo_id, **settings):
        return Address(f"hub:{repo_id}" if "/" in repo_id else f"hub:me/{repo_id}")

    def upload(api, *, repo_id, folder_path, delete_patterns, **settings):
        for path in (root / repo_id).glob(delete_patterns):
            path.unlink()
        shutil.copytree(folder_path, root / repo_id, dirs_exist_ok=True)

    def download(repo_id, *, allow_patterns, ignore_patterns, **settings):
        names = [path.name for path in (root / repo_id).iterdir()]
        (copy := tmp_path / "downloads" / repo_id).mkdir(parents=True, exist_ok=True)
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        for name in filter_repo_objects(names, **patterns):
            shutil.copy(root / repo_id / name, copy)
        return str(copy)

    with (
        patch.object(HfApi, "create_repo", autospec=True, side_effect=create) as created,
        patch.object(HfApi, "upload_folder", autospec=True, side_effect=upload),
        patch.object(huggingface_hub, "snapshot_download", autospec=True, side_effect=download),
    ):
        yield SimpleNamespace(root=root, created=created)


@pytest.fixture
def head(trained_head, tmp_path):
    save_head(trained_head, tmp_path / "trained", training=HISTORY)
    return load_head(tmp_path / "trained")


def test_save_pretrained_keeps_the_head_and_the_folders_other_files(head, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / "notes.txt").write_text("mine")
    head.save_pretrained(folder, dtype="bfloat16")
    half = (folder / "model.safetensors").stat().st_size
    head.save_pretrained(str(folder))
    assert {p.name for p in folder.iterdir()} == {"config.json", "model.safetensors", "notes.txt"}
    assert (folder / "model.safetensors").stat().st_size > 1.8 * half
    assert (folder / "config.json").read_text() == (tmp_path / "trained/config.json").read_text()
    torch.testing.assert_close(load_head(folder).state_dict(), head.state_dict(), atol=0, rtol=0)


def test_it_never_replaces_a_model_or_a_file(head, tiny_folder, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    with pytest.raises(InputError, match="another model's files"):
        head.save_pretrained(model)
    with pytest.raises(InputError, match="Cannot make the folder"):
        head.save_pretrained(model / "config.json")
    assert all(p.read_bytes() == (model / p.name).read_bytes() for p in tiny_folder.iterdir())


def test_a_pushed_head_loads_by_name_as_its_card_says(hub, head, tiny):
    assert head.push_to_hub("head", base_model="org/base", private=True) == "hub:me/head"
    assert hub.created.call_args.kwargs["private"] is True
    card = ModelCard((hub.root / "me/head/README.md").read_text())
    assert (card.data.base_model, card.data.library_name) == ("org/base", "drafthead")
    assert "tokens_per_step: 2.346\n" in card.text
    exec(card.text.split("```python\n")[1].split("```")[0], names := {})
    settings = {"max_new_tokens": 24, "seed": 0}
    by_name = Decoder.from_pretrained("org/base", head="me/head", dtype="float32")
    assert by_name.generate("why?", **settings) == Decoder(tiny, head).generate("why?", **settings)
    assert names["head"].base.name == "org/base"


def test_tuned_trees_are_pushed_with_their_head_and_go_with_it(hub, head, tmp_path):
    shutil.copy(ROOT / "tests/formats/tuned_trees_v2.json", tmp_path / "trained/tuned_trees.json")
    (tuned := load_head(tmp_path / "trained")).push_to_hub("me/head", base_model="org/base")
    assert load_head("me/head").tuned == tuned.tuned != []
    head.push_to_hub("me/head", base_model="org/base")
    assert not (hub.root / "me/head/tuned_trees.json").exists()


def test_no_local_path_is_uploaded(hub, head):
    with pytest.raises(InputError, match="base_model"):
        head.push_to_hub("me/head")
    assert not hub.created.called
    head.push_to_hub("me/head", base_model="org/base")
    texts = [(hub.root / "me/head" / name).read_text() for name in ("config.json", "README.md")]
    assert not any("secret" in text or head.base.name in text for text in texts)
    assert json.loads(texts[0])["training"]["config"] == {"seed": 4}


def test_an_outside_drafter_on_the_hub_needs_allow_code(hub, tiny):
    Outside(tiny.model.spec, heads=2).push_to_hub("me/head", base_model="org/base")
    assert "allow_code=True" in (hub.root / "me/head/README.md").read_text()
    with pytest.raises(InputError, match="allow_code"):
        load_head("me/head")
    assert type(load_head("me/head", allow_code=True)) is Outside


def test_the_hubs_refusal_is_one_sentence(hub, head):
    hub.created.side_effect = OSError("401 Unauthorized\nand more")
    with pytest.raises(InputError, match=r"^Cannot push the head to me/head: 401 Unauthorized\.$"):
        head.push_to_hub("me/head", base_model="org/base")
