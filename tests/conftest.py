"""Tests run on the GPU where there is one. Elsewhere Triton's interpreter runs the kernels."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from drafthead.models.loading.pretrained import load_pretrained
from drafthead.models.loading.resolve import UnavailableError
from tests.helpers import DEVICE, REAL_MODEL, briefly_trained_head, save_tiny_model


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return load_pretrained(tiny_folder, "float32", DEVICE)


@pytest.fixture(scope="session")
def real():
    try:
        return load_pretrained(REAL_MODEL, "float32", DEVICE)
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def trained_head(tiny):
    torch.manual_seed(0)
    return briefly_trained_head(tiny)
