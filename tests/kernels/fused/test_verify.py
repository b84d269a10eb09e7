import pytest
import torch

from drafthead.kernels import ops
from drafthead.kernels.structs import Sequences
from tests.kernels.compare import every_backend, randn, row
from tests.kernels.fused.drafting.test_tree import small_tree


@every_backend
@pytest.mark.parametrize(
    ("sampled", "path", "depth"),
    [
        ([11, 14, 1, 2, 3, 4], [0, 1, 4], 2),
        ([12, 13, 1, 2, 3, 4], [0, 3, 3], 1),  # 13 is right for its parent, which is not reached
        ([15, 13, 1, 2, 3, 4], [0, 0, 0], 0),  # a padding node is never accepted
    ],
)
def test_accept_path_follows_the_base_models_tokens(backend, sampled, path, depth):
    with ops.using(backend):
        got = ops.accept_path(small_tree(6), row(*sampled), 2)
    assert [x.tolist() for x in got] == [[path], [[sampled[n] for n in path]], [depth]]


@every_backend
def test_commit_kv_moves_the_paths_nodes_and_nothing_else(backend):
    cache = randn(3, 2, 2, 2, 12, 10, layout="gapped")
    want = cache.clone()
    want[:, :, 0, :, 1:4] = cache[:, :, 0, :, [2, 3, 7]]
    want[:, :, 1, :, 7:9] = cache[:, :, 1, :, [9, 9]]
    with ops.using(backend):
        ops.commit_kv(cache, row(0, 5)[0], torch.cat([row(0, 2, 3, 7), row(0, 1, 4, 4)]))
    assert torch.equal(cache, want)


@every_backend
@pytest.mark.parametrize(
    ("depth", "limit", "done", "stops", "added", "finished"),
    [
        (2, 9, False, [-1], [5, 6, 7], False),
        (3, 9, False, [9, 6, 7], [5, 6], True),
        (1, 9, False, [7], [5, 6], False),  # the stop token is past the accepted path
        (3, 4, False, [-1], [5, 6], True),
        (3, 9, True, [-1], [], True),
    ],
)
def test_append_ends_at_a_stop_token_or_the_limit(
    backend, depth, limit, done, stops, added, finished
):
    tokens = row(1, 1, *[0] * 7)
    text = Sequences(tokens, row(1)[0], row(limit)[0], row(done)[0], tokens < 0)
    with ops.using(backend):
        padded = row(*stops, *[-1] * (4 - len(stops)))
        ops.append_tokens(text, row(5, 6, 7, 8), row(depth)[0], padded)
    assert text.tokens.tolist() == [[1, 1, *added] + [0] * (7 - len(added))]
    assert (text.lengths.item(), text.done.item()) == (1 + len(added), finished)
    assert text.ends_step[0].nonzero().flatten().tolist() == [1 + len(added)] * bool(added)
