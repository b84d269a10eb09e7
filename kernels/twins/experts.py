"""A mixture of SwiGLU experts: routing, the chosen experts' GEMMs, and their weighted sum."""

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.modes import INVARIANT
from drafthead.kernels.structs import Experts, Norm
from drafthead.kernels.twins.norm import rms_norm
from drafthead.kernels.twins.swiglu import silu_mul


def route(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each token's experts [R, K] and their gates, the shared ones last. Ties go to the first."""
    routed, count = experts.routed, len(experts.down)
    logits = logits.float()
    ids = logits[:, :routed].argsort(dim=1, descending=True, stable=True)[:, : experts.top_k]
    gates = logits[:, :routed].softmax(1).gather(1, ids)
    if experts.renormalize:
        gates = gates / gates.sum(1, keepdim=True)
    shared = torch.arange(routed, count, device=ids.device).expand(len(ids), -1)
    return torch.cat([ids, shared], 1), torch.cat([gates, logits[:, routed:count].sigmoid()], 1)


def add_experts(
    x: Tensor, logits: Tensor, experts: Experts, norm: Norm
) -> tuple[Tensor, Tensor | None]:
    """`x + sum(gate * expert(norm(x)))` over each token's experts, by the router's `logits`.

    The kernel may also return its `Norm.squares`. Only the twin reads the routing on the host.
    """

    def mixture(rows: Tensor, logits: Tensor) -> Tensor:
        ids, gates = route(logits, experts)
        normed, total = rms_norm(rows, norm.weight, norm.eps), rows.to(torch.float32, copy=True)
        for expert in ids.unique().tolist():
            token, choice = (ids == expert).nonzero(as_tuple=True)
            inner = silu_mul(F.linear(normed[token], experts.gate_up[expert]))
            total[token] += F.linear(inner, experts.down[expert]) * gates[token, choice, None]
        return total.to(x.dtype)

    rows, logits = x.flatten(0, -2), logits.flatten(0, -2)
    size = 1 if INVARIANT else len(rows)
    return torch.cat(list(map(mixture, rows.split(size), logits.split(size)))).view_as(x), None
