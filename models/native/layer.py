"""A native layer: a token mixer, then a feed-forward block, and the interfaces of both.

Each block applies its own pre-norm and residual add, since both are fused into its GEMMs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from drafthead.kernels.structs import KVSpan
from drafthead.models.cache import KVCache, MixerState

if TYPE_CHECKING:
    from drafthead.models.native.loader import Loader

Shapes = dict[str, tuple[int, ...]]
Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Residual(NamedTuple):
    """The residual stream between two blocks."""

    x: Tensor  # [B, N, H]
    squares: Tensor | None = None  # partial sums of x², if the last GEMM left them for the RMSNorm


@dataclass
class ForwardPass:
    """The inputs of one forward pass."""

    tokens: Tensor  # [B, N]
    positions: Tensor  # [B, N]
    cache: KVCache
    span: KVSpan  # the cache slots that each token attends to
    tree_mask: Tensor | None  # [B, N, N]; None for a prefill chunk or packed sequences
    _computed: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @cached_property
    def slots(self) -> Tensor:
        """[B, N]: the cache slots that this pass writes."""
        return self.cache.next_slots(self.tokens.shape[1])

    def once(self, compute: Callable[["ForwardPass", Key], Value], key: Key) -> Value:
        """`compute(self, key)`, memoized, so that layers with the same options share it."""
        if (compute, key) not in self._computed:
            self._computed[compute, key] = compute(self, key)
        return self._computed[compute, key]


class Mixer(ABC):
    """The block that moves information between tokens, and so the one that has state.

    A model's mixers of one class share one `MixerState`, so one launch commits a path in all.
    """

    why_not_invariant: str | None = None

    @abstractmethod
    def new_state(self, layers: int, batch: int, slots: int, like: Tensor) -> MixerState:
        """The empty state of so many layers like this one."""

    @abstractmethod
    def metadata(self, inputs: ForwardPass) -> Any:
        """What `forward` needs in this pass. All layers' is built before the first one runs."""

    @abstractmethod
    def forward(self, stream: Residual, metadata: Any, state: Any) -> Residual:
        """`state` is this layer's part of the state, from `MixerState.layer`."""


class FeedForward(ABC):
    """The block that transforms each token by itself."""

    why_not_captured: str | None = None

    @abstractmethod
    def forward(self, stream: Residual, inputs: ForwardPass) -> Residual: ...


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward


class BlockSpec(Protocol):
    """A block's tensor names and options. Names are relative to the layer, without `.weight`."""

    @property
    def norm(self) -> str:
        """The name of its pre-norm."""

    def shapes(self, config: Any) -> Shapes:
        """Of its tensors other than the pre-norm's."""

    def load(self, loader: "Loader", index: int) -> Any:
        """The `Mixer` or `FeedForward` of the layer `index`."""


def linear_shapes(config: Any, name: str, rows: int, columns: int, bias: bool | str) -> Shapes:
    """`bias` is whether the linear layer has one, or the config's key that says so."""
    shapes: Shapes = {f"{name}.weight": (rows, columns)}
    if getattr(config, bias) if isinstance(bias, str) else bias:
        shapes[f"{name}.bias"] = (rows,)
    return shapes
