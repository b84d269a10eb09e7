"""Thread-local flags with which a caller tells the ops what they may assume."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Flag:
    """True inside `with flag.on():`, in that thread only."""

    def __init__(self, name: str) -> None:
        self._value = ContextVar(name, default=False)

    def __bool__(self) -> bool:
        return self._value.get()

    @contextmanager
    def on(self, value: bool = True) -> Iterator[None]:
        token = self._value.set(value)
        try:
            yield
        finally:
            self._value.reset(token)


# The weights do not change. So PDL may prefetch them before the previous kernel has finished, and a
# CPU may keep them prepacked.
FROZEN_WEIGHTS = Flag("frozen_weights")
# The tree's shape is used only briefly, so the tree ops run their twins and compile nothing for it.
ONE_OFF_TREE = Flag("one_off_tree")
# Batch invariance: a node's result is bitwise the same in any tree and any batch.
INVARIANT = Flag("invariant")
