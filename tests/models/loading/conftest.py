import shutil

import pytest


@pytest.fixture
def checkpoint(tiny_folder, tmp_path):
    """A copy of the tiny model, for a test to change."""
    return shutil.copytree(tiny_folder, tmp_path / "checkpoint")
