import gc

import pytest
import torch

from drafthead.kernels.cuda_graphs import capture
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
