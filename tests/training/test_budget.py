import pytest

from drafthead.data.settings import DataSettings
from drafthead.models.base import ModelSpec
from drafthead.training.budget import Budget, budget_for, matmul_parameters, with_budget
from tests.helpers import composed
from tests.models.chat.templates import AGENT, chat_with

SMOLLM2_135M = ModelSpec(None, None, 576, 49152, 30, 9, 3, 64, 1536)
SMOLLM3_3B = ModelSpec(None, None, 2048, 128256, 36, 16, 4, 128, 11008)
ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}


@pytest.fixture(scope="module")
def usual():
    return composed("train")["data"] | {"reasoning_tokens": 4096}


@pytest.mark.parametrize(
    ("spec", "parameters", "budget"),
    [
        (SMOLLM2_135M, 134.5e6, (60_000, 2000, 3e-3)),
        (SMOLLM3_3B, 3075e6, (110_000, 5500, 2e-3)),
        (ModelSpec(None, None, 768, 50257, 12), 130.6e6, (60_000, 2000, 3e-3)),  # no layer's sizes
    ],
)
def test_the_budget_follows_the_models_size(tiny, usual, spec, parameters, budget):
    assert matmul_parameters(spec) == pytest.approx(parameters, rel=0.01)
    assert budget_for(spec, tiny.chat, DataSettings(**usual)) == budget


@pytest.mark.parametrize(
    ("modes", "count"), [(None, 13_000), ([ON, OFF], 22_000), ([OFF], 110_000)]
)
def test_a_model_that_reasons_writes_fewer_conversations(usual, modes, count):
    chat = chat_with(AGENT, markers=["<think>", "</think>"])
    data = DataSettings(**usual | {"thinking_modes": modes})
    assert budget_for(SMOLLM3_3B, chat, data).conversations == count


def test_a_budget_fills_only_what_is_null():
    config = {"data": {"conversations": 5}, "train": {"max_steps": None}, "optimizer": {}}
    assert with_budget(config, Budget(1, 2, 3)) == config | {"train": {"max_steps": 2}}
