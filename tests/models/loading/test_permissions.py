"""Files that this user may not read are reported as such, and never as missing."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from drafthead import InputError
from drafthead.errors import UnreadableError
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.models.loading.weights import read_weights

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")
NOBODY = 65534


@pytest.fixture
def checkpoint(tiny, tiny_folder):
    """A copy that anyone may read, unlike `tmp_path`. Loading `tiny` has done the lazy imports."""
    with tempfile.TemporaryDirectory() as parent:
        folder = shutil.copytree(tiny_folder, Path(parent, "model"))
        for path in (folder.parent, folder, *folder.iterdir()):
            path.chmod(0o755)
        yield folder


@contextmanager
def denied(path, mode=0):
    user = os.geteuid()
    path.chmod(mode)
    os.seteuid(user or NOBODY)  # root ignores modes
    try:
        yield
    finally:
        os.seteuid(user)
        path.chmod(0o755)


@pytest.mark.parametrize(
    "name",
    [
        *("..", ".", "config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    ],
)
def test_an_unreadable_part_of_a_checkpoint_is_a_permission_error(checkpoint, name):
    with denied((checkpoint / name).resolve()), pytest.raises(InputError) as raised:
        load_pretrained(checkpoint, device="cpu")
    assert "Permission denied" in str(raised.value)
    assert "not found" not in str(raised.value)


def test_a_folder_that_cannot_be_listed_is_not_said_to_lack_a_tokenizer(checkpoint):
    with denied(checkpoint, 0o111), pytest.raises(InputError, match="Permission denied"):
        load_pretrained(checkpoint, device="cpu")


@pytest.mark.parametrize("name", [".", "model.safetensors"])
def test_unreadable_weights_have_their_own_error_class(checkpoint, name):
    with denied(checkpoint / name), pytest.raises(UnreadableError, match=r"model\.safetensors"):
        read_weights(checkpoint)
