from unittest.mock import Mock

import pytest

from drafthead.drafters.storage.saving import save_head
from tests.commands.running import train


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    refusal = Mock(side_effect=OSError("Repository Not Found.\nPlease check its name."))
    monkeypatch.setattr("huggingface_hub.snapshot_download", refusal)


@pytest.fixture(scope="session")
def head(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(folder, tiny_folder)
    return folder / "run/head"


@pytest.fixture
def folder(trained_head, tmp_path):
    save_head(trained_head, tmp_path / "head")
    return tmp_path
