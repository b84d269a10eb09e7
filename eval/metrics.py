"""Acceptance metrics. `runs` holds the number of tokens that each step committed."""

from collections.abc import Sequence


def tokens_per_step(runs: Sequence[int]) -> float:
    return sum(runs) / len(runs) if runs else 1.0


def acceptance_by_depth(runs: Sequence[int], depth: int) -> list[float | None]:
    """For each depth, P(accepted | the depth before was accepted)."""
    reached = [sum(run > d for run in runs) for d in range(depth + 1)]
    return [reached[d + 1] / reached[d] if reached[d] else None for d in range(depth)]
