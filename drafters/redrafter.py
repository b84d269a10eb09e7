"""ReDrafter, as in "Recurrent Drafter for Fast Speculative Decoding" (Cheng et al., 2024).

With h the base model's final hidden state before the root, and e the latest token's embedding:

    s ← 0
    at each depth:  s ← silu(W·e + U·s + b)      or s + e, with rnn=false
                    x ← [h, s]                   then input_proj, if exit_dim is not 2H
                    x ← x + silu(linear(x))      num_layers times
                    logits ← output·x
"""

import torch
from torch import Tensor, nn

from drafthead.drafters.base import Drafter, Sample
from drafthead.drafters.search import State
from drafthead.errors import require_count, require_flag
from drafthead.kernels import ops
from drafthead.models.base import BaseModel, ModelSpec
from drafthead.models.cache import KVCache


class ReDrafter(Drafter):
    def __init__(
        self,
        base: ModelSpec,
        *,
        exit_dim: int | None,
        num_layers: int,
        rnn: bool,
        draft_vocab_size: int | None = None,
    ) -> None:
        hidden = base.hidden_size
        width = 2 * hidden if exit_dim is None else exit_dim
        require_count("drafter.exit_dim", width)
        require_count("drafter.num_layers", num_layers, least=0, most=256)
        require_flag("drafter.rnn", rnn)
        super().__init__(
            base, exit_dim=width, num_layers=num_layers, rnn=rnn, draft_vocab_size=draft_vocab_size
        )
        self.rnn = rnn
        if rnn:
            self.rnn_w = nn.Linear(hidden, hidden, bias=False)
            self.rnn_u = nn.Linear(hidden, hidden)
        self.input_proj = nn.Identity() if width == 2 * hidden else nn.Linear(2 * hidden, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(num_layers))
        self.lm_head = nn.Linear(width, self.vocab_size, bias=False)

    def begin(
        self, features: Tensor, next_embeddings: Tensor, positions: Tensor, cache: KVCache | None
    ) -> tuple[State, None]:
        return (features, torch.zeros_like(features)), None

    def step(
        self, state: State, embeddings: Tensor, depth: int, context: None
    ) -> tuple[State, Tensor]:
        h, s = state
        if self.rnn:
            s = ops.rnn_cell(embeddings, s, self.rnn_w.weight, self.rnn_u.weight, self.rnn_u.bias)
        else:
            s = s + embeddings
        x = self.input_proj(torch.cat([h, s], dim=-1))
        for block in self.blocks:
            x = ops.res_block(x, *block.parameters())
        return (h, s), x

    def output(self, depth: int) -> Tensor:
        return self.lm_head.weight

    def initialize(self, model: BaseModel, sample: Sample) -> None:
        """Starting weights that save a short run from learning what the base model knows."""
        if isinstance(self.input_proj, nn.Identity):  # its output rows say which tokens are alike
            rows = model.output.restricted_to(self.token_ids).weight.float()
            self.lm_head.weight.copy_(torch.cat([0.1 * rows, 0.3 * rows], dim=1))
            self.lm_head.weight.sub_(self.lm_head.weight.mean(0))
        if self.rnn:  # W·e + b starts with mean 0 and variance 1, however small the embeddings
            spread = sample.embeddings.std(0, correction=0).mean()
            self.rnn_w.weight.mul_(3**0.5 / spread.clamp(min=1e-3))
            self.rnn_u.bias.copy_(-self.rnn_w(sample.embeddings.mean(0)))
