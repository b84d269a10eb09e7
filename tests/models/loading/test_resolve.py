import shutil
from unittest.mock import MagicMock, Mock

import pytest
from huggingface_hub import constants, errors

from drafthead.models.loading.pretrained import load_pretrained
from drafthead.models.loading.resolve import UnavailableError, find_folder


def hub_raises(monkeypatch, error):
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=error))


@pytest.fixture
def snapshot(tiny_folder, tmp_path, monkeypatch):
    """The tiny model as `team/tiny` in the Hub's cache, with the Hub offline."""
    repository, commit = tmp_path / "models--team--tiny", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return shutil.copytree(tiny_folder, repository / "snapshots" / commit)


@pytest.mark.parametrize("what", ["model", "head", "tokenizer"])
def test_a_gated_repository_asks_for_the_licence_and_a_login(monkeypatch, what):
    hub_raises(monkeypatch, errors.GatedRepoError("401", response=MagicMock()))
    with pytest.raises(UnavailableError, match=f"{what} team/tiny is gated: accept .* log in"):
        find_folder("team/tiny", what)


def test_an_unknown_repository_is_not_found(monkeypatch):
    hub_raises(monkeypatch, errors.RepositoryNotFoundError("404", response=MagicMock()))
    with pytest.raises(UnavailableError, match="team/tiny was not found"):
        find_folder("team/tiny", "model")


def test_a_cached_model_loads_offline_with_the_same_identity(snapshot, tiny):
    base = load_pretrained("team/tiny")
    assert (base.folder, base.model.spec.name) == (snapshot, "team/tiny")
    assert base.model.spec.fingerprint == tiny.model.spec.fingerprint
    assert base.chat.fingerprint() == tiny.chat.fingerprint()
    with pytest.raises(UnavailableError, match="download from the Hub failed"):
        load_pretrained("team/other")


def test_a_partial_snapshot_serves_offline_with_a_warning(snapshot, monkeypatch, caplog):
    hub_raises(monkeypatch, errors.LocalEntryNotFoundError("trainer_state.json is missing"))
    assert find_folder("team/tiny", "model") == snapshot
    assert "trainer_state.json is missing" in caplog.text
