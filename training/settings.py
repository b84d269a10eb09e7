"""The settings of the training loop."""

from dataclasses import dataclass

from drafthead.errors import require_count, require_flag, require_number
from drafthead.models.hardware import named_dtype


@dataclass(frozen=True)
class TrainSettings:
    """See `train` in configs/train.yaml."""

    max_steps: int
    max_seconds: float | None
    batch_tokens: int
    held_out: int
    checks: int
    capture: bool
    save_dtype: str
    accumulate: int = 1
    checkpoint_seconds: float | None = None

    def __post_init__(self) -> None:
        for name in ("max_steps", "batch_tokens", "held_out", "checks"):
            require_count(f"train.{name}", getattr(self, name))
        require_count("train.accumulate", self.accumulate, most=65536)
        if self.max_seconds is not None:
            require_number("train.max_seconds", self.max_seconds)
        if self.checkpoint_seconds is not None:
            require_number("train.checkpoint_seconds", self.checkpoint_seconds, zero=True)
        require_flag("train.capture", self.capture)
        named_dtype(self.save_dtype)

    def progress(self, steps: int, seconds: float) -> float:
        """From 0 to 1, by whichever limit is nearer."""
        timed = seconds / self.max_seconds if self.max_seconds else 0
        return min(max(steps / self.max_steps, timed), 1)
