import numpy as np
import pytest

from tests.helpers import DEVICE


@pytest.fixture
def ordered_sums(monkeypatch):
    """A GPU sums a product's terms in order. The interpreter leaves them to BLAS, in any order."""
    if DEVICE.type == "cuda":
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(self, a, b, start, *_):
        terms = a.data.astype(np.float32)[..., None] * b.data.astype(np.float32)[..., None, :, :]
        terms = np.concatenate([start.data[..., None, :], terms], axis=-2)
        return TensorHandle(terms.cumsum(-2)[..., -1, :], start.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
