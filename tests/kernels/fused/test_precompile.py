import threading

import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.cuda_graphs import precompile
from tests.helpers import DEVICE, needs_gpu


@needs_gpu
def test_precompile_leaves_nothing_to_compile_and_survives_an_error(monkeypatch):
    import triton

    weight, compiled = torch.randn(56, 104, device=DEVICE).half(), []
    inputs = [weight[:1], weight[1:9], weight.flatten()[1:105], weight[:1].float()]

    def work():
        for x in inputs:
            ops.linear(x, weight.to(x.dtype), activation="relu")

    with pytest.raises(ZeroDivisionError):
        precompile([lambda: ops.linear(weight, weight), lambda: 1 / 0], DEVICE)
    precompile([work], DEVICE)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k))
    work()
    assert not compiled


@needs_gpu
def test_a_precompiled_kernel_loads_its_launcher_on_the_callers_thread(monkeypatch):
    from triton.compiler import CompiledKernel

    x, threads, load = torch.randn(3, 88, device=DEVICE), set(), CompiledKernel._init_handles
    monkeypatch.setattr(
        CompiledKernel, "_init_handles", lambda k: threads.add(threading.get_ident()) or load(k)
    )
    works = [lambda n=n: ops.linear(x[:1], x[:n], activation="gelu") for n in (1, 2, 3)]
    precompile(works, DEVICE)
    for work in works:
        work()
    assert threads == {threading.get_ident()}


@needs_gpu
def test_precompile_runs_a_drafters_own_kernel():
    import triton
    import triton.language as tl

    @triton.jit
    def seven(out):
        tl.store(out, 7)

    out = torch.zeros(1, device=DEVICE)
    precompile([lambda: seven[(1,)](out)], DEVICE)
    assert out.item() == 7
