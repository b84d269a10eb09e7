import subprocess

import pytest
import torch

from drafthead import InputError
from drafthead.kernels import ops, triton_support
from drafthead.kernels.cuda_graphs import precompile
from tests.helpers import DEVICE

triton = pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("hip", "capability", "uses_kernels"),
    [(None, (7, 5), False), (None, (8, 0), True), (None, (12, 0), True), ("7.0", (9, 4), False)],
)
def test_only_nvidia_from_ampere_on_gets_the_kernels(monkeypatch, hip, capability, uses_kernels):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(ops, "triton_runs_on", triton_support.triton_runs_on.__wrapped__)
    with ops.using("auto"):
        assert ops.uses_triton(torch.device("cuda:0")) == uses_kernels
        assert not ops.uses_triton(torch.device("cpu"))


@pytest.mark.parametrize(
    ("version", "known"),
    [("3.6.0", True), ("3.9.1+git1a2b", True), ("3.60.0", False), ("4.0.0", False)],
)
def test_a_release_is_known_by_its_minor_version(monkeypatch, version, known):
    monkeypatch.setattr(triton, "__version__", version)
    assert triton_support.is_known_triton() == known


def test_an_unknown_triton_gets_no_dry_run_and_compiles_at_the_launch(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "4.0.0")
    monkeypatch.delattr(triton, "AsyncCompileMode")
    x, results = torch.full((1, 24), 3.0, device=DEVICE), []

    def work():
        results.append(ops.rms_norm(x, torch.ones_like(x[0]), 1e-6))

    with ops.using("triton"):
        precompile([work], DEVICE)
        assert not results
        work()
    torch.testing.assert_close(results[0], torch.ones_like(x))


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Failed to find C compiler."),
        FileNotFoundError("a CC that does not exist"),
        subprocess.CalledProcessError(1, "gcc"),  # as without Python.h
    ],
    ids=repr,
)
def test_a_driver_that_cannot_be_built_names_what_it_needs(monkeypatch, error):
    def build(self):
        raise error

    monkeypatch.setattr(type(triton.runtime.driver), "active", property(build))
    with pytest.raises(InputError, match=r"C compiler and Python\.h") as caught:
        triton_support.load_triton_driver()
    assert str(error) in str(caught.value)
