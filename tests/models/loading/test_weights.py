import errno
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from drafthead.errors import InputError, UnreadableError
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.models.loading.weights import read_file, write_file
from tests.helpers import cut_short, editing_tensors, save_tiny_model


def test_a_missing_tensor_is_named(checkpoint):
    with editing_tensors(checkpoint) as tensors:
        del tensors["model.layers.1.mlp.up_proj.weight"]
    with pytest.raises(InputError, match=r"lacks .*layers\.1\.mlp\.up_proj"):
        load_pretrained(checkpoint)


def test_an_extra_tensor_is_named(checkpoint):
    with editing_tensors(checkpoint) as tensors:
        tensors["model.layers.0.self_attn.q_norm.weight"] = torch.ones(8)
    with pytest.raises(InputError, match="q_norm"):
        load_pretrained(checkpoint)


def test_a_truncated_file_is_named(checkpoint):
    cut_short(checkpoint / "model.safetensors")
    with pytest.raises(InputError, match=r"model\.safetensors is damaged or cut short"):
        load_pretrained(checkpoint)


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(save_tiny_model(tmp_path, shard="20KB").glob("model-*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(InputError, match=f"{shard.name} is missing"):
        load_pretrained(tmp_path)


def test_pickled_weights_are_refused(checkpoint):
    torch.save(load_file(checkpoint / "model.safetensors"), checkpoint / "pytorch_model.bin")
    (checkpoint / "model.safetensors").unlink()
    with pytest.raises(InputError, match="pickled weights are never loaded"):
        load_pretrained(checkpoint)


def test_the_fingerprint_follows_the_weights_and_not_their_files(tiny, tmp_path):
    sharded = save_tiny_model(tmp_path / "sharded", shard="20KB")
    other = save_tiny_model(tmp_path / "other", seed=1)
    assert len(list(sharded.glob("*.safetensors"))) > 1
    fingerprint = tiny.model.spec.fingerprint
    assert load_pretrained(sharded, "bfloat16", "cpu").model.spec.fingerprint == fingerprint
    assert load_pretrained(other).model.spec.fingerprint != fingerprint


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_the_umask_decides_a_written_files_mode(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        write_file(tmp_path / "weights", {"a": torch.ones(2)})
    finally:
        os.umask(before)
    assert (tmp_path / "weights").stat().st_mode & 0o777 == mode
    assert read_file(tmp_path / "weights")["a"].tolist() == [1, 1]


def test_an_unreadable_file_is_not_called_missing(checkpoint):
    denied = PermissionError(errno.EACCES, "Permission denied")  # no mode would deny root
    with (
        patch.object(Path, "open", side_effect=denied),
        pytest.raises(
            UnreadableError, match=r"Cannot read .*model\.safetensors: Permission denied"
        ),
    ):
        read_file(checkpoint / "model.safetensors")
