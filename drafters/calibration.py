"""How far to trust a head's logits, and the sampling noise that it shares with the base model."""

from dataclasses import dataclass

from drafthead.errors import require_number


@dataclass(frozen=True)
class Confidence:
    """At one depth, the base model picks a token with the chance `softmax(a * logits + b * noise)`.

    a is `greedy` and b is 0 at temperature 0; they are `sampled` and `noise` at temperature 1.
    """

    greedy: float
    sampled: float
    noise: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_number(f"The calibration's {name!r}", value)

    def weights(self, temperature: float) -> tuple[float, float]:
        """a and b: on a line between the two fits, and above them as the base model's own."""
        if temperature > 1:
            return self.sampled / temperature, self.noise
        return self.greedy + (self.sampled - self.greedy) * temperature, self.noise * temperature


UNCALIBRATED = Confidence(1.0, 1.0, 1.0)
