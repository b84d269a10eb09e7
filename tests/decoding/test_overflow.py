import shutil

import pytest

from drafthead import Decoder, InputError
from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import DEVICE, editing_tensors, without_stops


def test_an_overflow_that_reaches_no_cache_is_named_too(tiny_folder, tmp_path):
    """In the last layer's MLP it spoils one token, and the answer goes on."""
    folder = shutil.copytree(tiny_folder, tmp_path / "m")
    with editing_tensors(folder) as tensors:
        tensors["model.embed_tokens.weight"][7, 0] = 100  # so that only token 7 has this channel
        tensors["model.layers.2.mlp.down_proj.weight"][:, 0] = 200
        for name in ("gate", "up"):
            row = tensors[f"model.layers.2.mlp.{name}_proj.weight"][0]
            row.zero_()[0] = 4
    base = without_stops(load_pretrained(folder, "float16", DEVICE))
    with pytest.raises(InputError, match="overflows in float16"):
        Decoder(base).generate([[5, 6, 7]], max_new_tokens=3)
