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
    echoes: int = 0
    echo_gap: int = 64

    def __post_init__(self) -> None:
        for name in ("max_steps", "batch_tokens", "held_out", "checks", "echo_gap"):
            require_count(f"train.{name}", getattr(self, name))
        require_count("train.accumulate", self.accumulate, most=65536)
        require_count("train.echoes", self.echoes, least=0)
        if self.max_seconds is not None:
            require_number("train.max_seconds", self.max_seconds)
        if self.checkpoint_seconds is not None:
            require_number("train.checkpoint_seconds", self.checkpoint_seconds, zero=True)
        require_flag("train.capture", self.capture)
        named_dtype(self.save_dtype)

    def recorded(self) -> dict[str, float | None]:
        """Those that decide the weights, for a checkpoint."""
        names = ["max_steps", "max_seconds", "held_out", "echoes"]
        names += ["echo_gap"] if self.echoes else []
        return {name: getattr(self, name) for name in names}

    def progress(self, steps: int, seconds: float) -> float:
        """From 0 to 1, by whichever limit is nearer."""
        timed = seconds / self.max_seconds if self.max_seconds else 0
        return min(max(steps / self.max_steps, timed), 1)
