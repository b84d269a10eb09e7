"""The defaults that follow the base model's size: how much data, how many steps, and the LR."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from drafthead.data.settings import DataSettings
from drafthead.models.base import ModelSpec
from drafthead.models.chat.reasoning import reasoning_format
from drafthead.models.chat.tokenizer import Chat


class Budget(NamedTuple):
    conversations: int
    max_steps: int
    lr: float


GROUPS = {"conversations": "data", "max_steps": "train", "lr": "optimizer"}  # that hold those keys
# By the most parameters. A wider head learns from more data, at a lower LR. From 1B on, the aim of
# 45 minutes on an H200 sets the limit. The head has no say, so that all heads share a token cache.
BUDGETS = {
    0.25e9: Budget(60_000, 2000, 3e-3),
    1e9: Budget(120_000, 4500, 3e-3),
    2.2e9: Budget(150_000, 6000, 2e-3),
    5e9: Budget(110_000, 5500, 2e-3),
    10e9: Budget(50_000, 2300, 1.5e-3),
    math.inf: Budget(25_000, 1200, 1.5e-3),
}
SMALLEST_MODELS = BUDGETS[min(BUDGETS)]
REASONING_PER_CONVERSATION = 512  # so much of `reasoning_tokens` costs what a conversation does


def budget_for(spec: ModelSpec, chat: Chat, data: DataSettings) -> Budget:
    budget = next(row for most, row in BUDGETS.items() if matmul_parameters(spec) <= most)
    cost = 1 + reasoning_share(chat, data) * data.reasoning_tokens / REASONING_PER_CONVERSATION
    return budget._replace(conversations=math.ceil(budget.conversations / cost / 1000) * 1000)


def with_budget(config: Mapping[str, Any], budget: Budget = SMALLEST_MODELS) -> dict[str, Any]:
    """A copy in which those of the budget's keys that were null have its values."""
    filled = dict(config)
    for key, group in GROUPS.items():
        if isinstance(given := config.get(group), Mapping) and given.get(key, 0) is None:
            filled[group] = {**given, key: getattr(budget, key)}
    return filled


def matmul_parameters(spec: ModelSpec) -> int:
    """About how many weights a token is multiplied with."""
    hidden = spec.hidden_size
    attention = (2 + 2 * (spec.kv_heads or 1) / (spec.heads or 1)) * hidden
    layer = attention + 3 * (spec.mlp_size or 3 * hidden)
    return int(hidden * ((spec.num_layers or 1) * layer + spec.vocab_size))


def reasoning_share(chat: Chat, data: DataSettings) -> float:
    """The share of the thinking modes in which the chat template lets the model reason."""
    if (markers := reasoning_format(chat)) is None or not markers.in_template:
        return 0
    modes = data.thinking_modes or [{}]
    endings = [chat.with_options(None, mode).template.around_question()[1] for mode in modes]
    return sum(markers.state(ending) != "closed" for ending in endings) / len(modes)
