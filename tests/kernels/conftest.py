import numpy as np
import pytest

from tests.helpers import DEVICE


@pytest.fixture(autouse=True)
def no_none_for_a_float_argument(monkeypatch):
    """A GPU's launcher refuses None for a `float` argument, which the interpreter lets pass."""
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def checked(self, *args, **options):
        for name, value in zip(self.arg_names, args, strict=False):
            assert value is not None or self.fn.__annotations__[name] is not float, name
        return run(self, *args, **options)

    monkeypatch.setattr(InterpretedFunction, "run", checked)


@pytest.fixture
def ordered_sums(monkeypatch):
    """A GPU sums a dot's terms in order. The interpreter leaves them to BLAS, in any order."""
    if DEVICE.type == "cuda":
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(self, a, b, start, *_):
        terms = a.data.astype(np.float32)[..., None] * b.data.astype(np.float32)[..., None, :, :]
        terms = np.concatenate([start.data[..., None, :], terms], axis=-2)
        return TensorHandle(terms.cumsum(-2)[..., -1, :], start.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
