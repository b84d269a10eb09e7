import gc

import torch

from drafthead.kernels.cuda_graphs import capture
from tests.helpers import DEVICE, needs_gpu


@needs_gpu
def test_a_graph_outlives_another_that_was_freed():
    """K is large, so that cuBLAS uses split-K and its workspace."""
    x, out = torch.randn(16, 1 << 17, device=DEVICE).bfloat16(), torch.zeros(16, 16, device=DEVICE)
    freed, kept = (capture(lambda: out.copy_(x @ x.T), DEVICE) for _ in range(2))
    want = out.clone()
    del freed
    gc.collect()
    torch.cuda.empty_cache()
    out.zero_()
    kept()
    assert torch.equal(out, want)
