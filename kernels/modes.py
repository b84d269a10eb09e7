"""What a caller tells the ops about the work that they are part of."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Switch:
    """True inside `with switch.on():`, in that thread alone."""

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


# No weight changes. So a kernel may start, and fetch its weights, before the one ahead has ended,
# and a CPU may keep them packed.
FROZEN_WEIGHTS = Switch("chained")
# The tree's shape will not be used for long, so no kernel is worth compiling for it alone.
ONE_OFF_TREE = Switch("passing_tree")
# A node's result must be the same to the bit, whatever tree and batch it is in.
INVARIANT = Switch("invariant")
