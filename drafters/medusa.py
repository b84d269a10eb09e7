"""Medusa-1 (Cai et al., 2024): an independent head for each depth.

With h the base model's final hidden state before the root:

    logits at depth d ← output[d]·(h + silu(linear[d](h)))

No head sees the drafted tokens, so every node of a depth has the same children.
"""

from torch import Tensor, nn

from drafthead.drafters.base import Drafter, Sample
from drafthead.drafters.search import State
from drafthead.errors import require_count
from drafthead.kernels import ops
from drafthead.models.base import BaseModel, ModelSpec
from drafthead.models.cache import MAX_DEPTH, KVCache


class Medusa(Drafter):
    def __init__(self, base: ModelSpec, *, heads: int, draft_vocab_size: int | None = None) -> None:
        require_count("drafter.heads", heads, most=MAX_DEPTH)
        super().__init__(base, heads=heads, draft_vocab_size=draft_vocab_size)
        hidden, self.max_depth = base.hidden_size, heads
        self.blocks = nn.ModuleList(nn.Linear(hidden, hidden) for _ in range(heads))
        self.lm_heads = nn.ModuleList(
            nn.Linear(hidden, self.vocab_size, bias=False) for _ in range(heads)
        )

    def begin(
        self, features: Tensor, next_embeddings: Tensor, positions: Tensor, cache: KVCache | None
    ) -> tuple[State, None]:
        return (features,), None

    def step(
        self, state: State, embeddings: Tensor, depth: int, context: None
    ) -> tuple[State, Tensor]:
        return state, ops.res_block(state[0], *self.blocks[depth].parameters())

    def output(self, depth: int) -> Tensor:
        return self.lm_heads[depth].get_parameter("weight")

    def initialize(self, model: BaseModel, sample: Sample) -> None:
        """As in the paper, each head starts out predicting what the base model does."""
        for weight in self.blocks.parameters():
            weight.zero_()
        for weight in self.lm_heads.parameters():
            weight.copy_(model.output.restricted_to(self.token_ids).weight)
