import torch

from drafthead.kernels.modes import INVARIANT
from drafthead.models.cache import KVCache, chunk_span, tree_span
from tests.helpers import DEVICE


def test_a_prefix_is_a_copy_that_outlives_a_cleared_cache():
    cache = KVCache.empty(3, 2, 4, batch=2, slots=8, like=torch.zeros(1, device=DEVICE))
    cache.lengths.fill_(7)
    expected = cache.data.normal_()[:, :, 1:, :, :5].clone()
    prefix = cache.prefix(1, 5)
    cache.clear()
    assert not cache.data.any()
    assert cache.lengths.tolist() == [0, 0]
    assert torch.equal(prefix.data, expected)
    assert prefix.data.is_contiguous()
    assert (prefix.lengths.tolist(), prefix.nbytes) == ([5], 3 * 2 * 2 * 5 * 4 * 4)


@INVARIANT.on()
def test_an_invariant_chunk_attends_as_decode_steps_do():
    slots = torch.arange(40, device=DEVICE)
    steps = tree_span(torch.ones(40, 1, 1, dtype=torch.bool, device=DEVICE), slots, 0)
    chunk = chunk_span(slots[None])
    assert torch.equal(chunk.end[0], steps.end[:, 0])
    torch.testing.assert_close(chunk.recent[0], steps.recent[:, 0])
