"""Acceptance rules. A rule names the token that follows each node, and a step walks from the root.

The walk moves to the child that holds that token. Where there is none, the token is the next root.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.classes import TARGET, construct, import_class, path_of
from drafthead.decoding.verification.scored_tree import ScoredTree
from drafthead.errors import InputError, require_number

DRAFTS = ("coupled", "greedy", "sampled")
TINY = 1e-30


class Verifier(ABC):
    """An acceptance rule. A subclass takes its options as keywords.

    On a GPU it is captured in a CUDA graph, so it reads no value on the host.
    """

    lossless = False  # whether the output has the base model's distribution
    replayable = False  # whether it is even plain decoding's under the same seed, as replay needs
    # When sampling, the head adds the base model's noise, adds none, or draws its own samples.
    drafts: Literal["coupled", "greedy", "sampled"] = "coupled"

    @abstractmethod
    def choose(self, scored: ScoredTree) -> Tensor:
        """The token [B, N] that follows each node, if the walk reaches that node."""

    @property
    def name(self) -> str:
        return next((k for k, cls in KINDS.items() if type(self) is cls), path_of(type(self)))

    def describe(self) -> dict[str, Any]:
        options = {k: v for k, v in vars(self).items() if isinstance(v, str | int | float)}
        return options | {"kind": self.name}


class Exact(Verifier):
    lossless = replayable = True

    def choose(self, scored: ScoredTree) -> Tensor:
        return scored.sample()


class Rejection(Verifier):
    """Speculative sampling (Leviathan et al., 2023), over siblings drawn without replacement.

    With p the base model's distribution at a node and q the head's, child x is accepted with the
    probability min(1, p(x) / q(x)). If it is not, p ← norm(relu(p - q)), q loses x, and the next
    child is tried. After the last, the token is drawn from p.

    Each later p is relu(p - c·q) / m for the first p and q, and each later q is q / z, with scalars
    c, m and z. So a child costs one sum, and all the outcomes are drawn from together.
    """

    lossless, drafts = True, "sampled"

    def choose(self, scored: ScoredTree) -> Tensor:
        if scored.samples is None:  # greedy, where this is the exact rule
            return scored.sample()
        p, (q, children, is_kept) = scored.probs, scored.samples
        own_p, own_q = p.gather(2, children), q.gather(2, children)
        # Summed from what is left, since 1 - q(x) would lose its digits.
        zs = q.scatter(2, children, 0).sum(-1, keepdim=True) + own_q.flip(2).cumsum(2).flip(2)
        inverse_zs = is_kept / zs.clamp(min=TINY)  # 0 for a missing child, which changes nothing
        residual, cs, ms = p, [torch.zeros_like(zs[..., :1])], [p.sum(-1, keepdim=True)]
        for inverse_z in inverse_zs.split(1, dim=2):
            cs.append(torch.addcmul(cs[-1], ms[-1], inverse_z))
            residual = torch.addcmul(p, cs[-1], q, value=-1).relu_()
            ms.append(residual.sum(-1, keepdim=True))
        c, m = torch.cat(cs[:-1], 2), torch.cat(ms, 2).clamp(min=TINY)
        ratios = (own_p - c * own_q).relu() / m[..., :-1] / (own_q * inverse_zs).clamp(min=TINY)
        accepts = ratios.clamp(max=1) * is_kept
        reaches = F.pad(1 - accepts, (1, 0), value=1).cumprod(2)  # each child, then the residual
        weights = residual * (reaches[..., -1:] / m[..., -1:])
        weights.scatter_add_(2, children, reaches[..., :-1] * accepts)
        return scored.sample(weights.add_(p, alpha=TINY))  # in case rounding has left nothing


class Typical(Verifier):
    """Medusa's typical acceptance (Cai et al., 2024), with H the entropy of p at a node's parent.

    A node is accepted if p(node) > min(threshold, alpha·exp(-H)). The longest accepted path wins,
    and the base model's likeliest token follows it.
    """

    drafts = "greedy"

    def __init__(self, threshold: float = 0.09, alpha: float = 0.3) -> None:
        require_number("verifier.threshold", threshold, most=1, zero=True)
        require_number("verifier.alpha", alpha, zero=True)
        self.threshold, self.alpha = float(threshold), float(alpha)

    def choose(self, scored: ScoredTree) -> Tensor:
        if scored.greedy:
            return scored.sample()
        entropy = -scored.probs.xlogy(scored.probs).sum(-1).gather(1, scored.tree.parents)
        least = (self.alpha * (-entropy).exp()).clamp(max=self.threshold)
        return scored.longest_path(scored.base_probs > least, scored.probs.argmax(-1))


KINDS: dict[str, type[Verifier]] = {"exact": Exact, "rejection": Rejection, "typical": Typical}
EXACT = Exact()
VerifierSettings = Verifier | type[Verifier] | str | Mapping[str, Any] | None


def make_verifier(settings: VerifierSettings) -> Verifier:
    """From a rule, its name or its class, or settings such as `{"kind": "typical", "alpha": 1}`."""
    if isinstance(settings, str | type):
        settings = {"kind" if isinstance(settings, str) else TARGET: settings}
    verifier = _from_mapping(settings or {}) if isinstance(settings, Mapping | None) else settings
    if not isinstance(verifier, Verifier):
        raise InputError(
            f"verifier must be a Verifier, its name or its settings, not {settings!r}."
        )
    if verifier.drafts not in DRAFTS:
        raise InputError(
            f"The drafts of the verifier {verifier.name} must be coupled, greedy or sampled, not "
            f"{verifier.drafts!r}."
        )
    if verifier.replayable and not verifier.lossless:
        raise InputError(f"The verifier {verifier.name} is replayable, so it must be lossless too.")
    return verifier


def why_not_replayed(verifier: Verifier) -> str | None:
    """Replay follows plain decoding's text, and drafts with the noise that sampled it."""
    if not verifier.replayable:
        return "whose text depends on the drafts"
    return None if verifier.drafts == "coupled" else f"whose drafts are {verifier.drafts}"


def _from_mapping(settings: Mapping[str, Any]) -> Verifier:
    """What is None is a default. Beside a `_target_`, a `kind` is left over from the group."""
    options = {key: value for key, value in settings.items() if value is not None}
    kind, target = options.pop("kind", "exact"), options.pop(TARGET, None)
    if target is not None:
        path = path_of(target) if isinstance(target, type) else str(target)
        return construct(import_class(path, Verifier, "verifier"), "verifier", options)
    if kind not in list(KINDS):
        raise InputError(f"The verifier must be exact, rejection or typical, not {kind!r}.")
    return construct(KINDS[kind], "verifier", options)


def checked_choice(verifier: Verifier, scored: ScoredTree) -> Tensor:
    """The kernels trust these tokens' shape and type."""
    chosen, shape = verifier.choose(scored), scored.tree.tokens.shape
    if not (isinstance(chosen, Tensor) and chosen.shape == shape and chosen.dtype == torch.int64):
        raise InputError(
            f"The verifier {verifier.name} must return a token for each node from choose: an "
            f"int64 tensor of the shape {list(shape)}."
        )
    return chosen.contiguous()
