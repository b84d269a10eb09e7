import pytest

from tests.models.families import with_tokenizer


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """A folder with the tiny model's tokenizer, for a test to save a checkpoint in."""
    return with_tokenizer(tmp_path / "model", tiny_folder)
