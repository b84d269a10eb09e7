import gc

import pytest
import torch
from torch.torch_version import TorchVersion

from drafthead.kernels.cuda_graphs import capture, has_conditional_nodes, needed_if_any
from tests.helpers import DEVICE, needs_gpu


@needs_gpu
@pytest.mark.parametrize("count", [2, 40], ids=["own streams", "more graphs than streams"])
def test_a_graph_outlives_others_that_were_freed(count):
    """K is large, so that cuBLAS uses split-K and its workspace."""
    x, out = torch.randn(16, 1 << 17, device=DEVICE).bfloat16(), torch.zeros(16, 16, device=DEVICE)
    replays = [capture(lambda: out.copy_(x @ x.T), DEVICE) for _ in range(count)]
    want = out.clone()
    del replays[: count // 2]
    gc.collect()
    torch.cuda.empty_cache()
    for replay in replays:
        out.zero_()
        replay()
        assert torch.equal(out, want)


@needs_gpu
@pytest.mark.parametrize("rows", [1, 3])
def test_a_replay_skips_nested_bodies_that_no_flag_needs(rows):
    if not has_conditional_nodes(DEVICE):
        pytest.skip("This PyTorch captures no conditional nodes.")
    flags = torch.ones(2, rows, dtype=torch.bool, device=DEVICE)
    ran = torch.zeros(3, device=DEVICE)

    def work():
        with needed_if_any(flags[0]):
            ran[0].add_(1)
            with needed_if_any(flags[1]):
                ran[1].add_(1)
        ran[2].add_(1)

    for _ in range(20):  # more bodies than PyTorch's pool has streams
        replay = capture(work, DEVICE)
    for outer, inner, want in [(0, 1, [0, 0, 1]), (1, 0, [1, 0, 1]), (1, 1, [1, 1, 1])]:
        flags.zero_()
        ran.zero_()
        flags[0, -1], flags[1, -1] = outer, inner
        replay()
        assert ran.tolist() == want


@pytest.mark.parametrize(
    ("version", "cuda", "wanted"),
    [
        ("2.11.0+cu130", "13.0", False),
        ("2.12.1+cu130", "13.0", False),
        ("2.13.0+cu126", "12.6", False),
        ("2.13.0+rocm7.2", None, False),
        ("2.13.0+cu130", "13.0", True),
    ],
)
def test_conditional_nodes_are_used_only_where_they_are_sound(monkeypatch, version, cuda, wanted):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    assert has_conditional_nodes(torch.device("cuda")) == wanted
