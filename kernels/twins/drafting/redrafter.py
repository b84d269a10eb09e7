"""ReDrafter's ResBlock and RNN cell."""

import torch.nn.functional as F
from torch import Tensor


def res_block(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x + F.silu(F.linear(x, weight, bias))


def rnn_cell(embeddings: Tensor, state: Tensor, w: Tensor, u: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.linear(embeddings, w) + F.linear(state, u, bias))
