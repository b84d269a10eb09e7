"""The dense feed-forward block."""

from dataclasses import dataclass
from typing import Any

from drafthead.models.native.layer import FeedForward, ForwardPass, Residual, Shapes, linear_shapes
from drafthead.models.native.linear import InputLinear, OutputLinear
from drafthead.models.native.loader import Loader


@dataclass(frozen=True)
class SwiGLU(FeedForward):
    """`x + down(silu(gate(norm(x))) * up(norm(x)))`, in two launches."""

    gate_up: InputLinear
    down: OutputLinear

    def forward(self, stream: Residual, inputs: ForwardPass) -> Residual:
        return self.down(self.gate_up(stream, activation="swiglu"), residual=stream.x)


@dataclass(frozen=True)
class SwiGLUSpec:
    norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    bias: bool | str = False

    def shapes(self, config: Any) -> Shapes:
        hidden, inner = config.hidden_size, config.intermediate_size
        shapes: Shapes = {}
        for name in self.gate_up:
            shapes |= linear_shapes(config, name, inner, hidden, self.bias)
        return shapes | linear_shapes(config, self.down, hidden, inner, self.bias)

    def load(self, loader: Loader, index: int) -> SwiGLU:
        return SwiGLU(
            loader.input_linear(index, self.norm, *loader.joined(index, self.gate_up)),
            loader.output_linear(*loader.joined(index, [self.down])),
        )
