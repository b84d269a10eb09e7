import torch

from drafthead.drafters import layers
from drafthead.models.cache import KVCache


def test_a_head_attends_as_far_back_in_training_as_in_decoding(monkeypatch):
    monkeypatch.setattr(layers, "REACH", 3)
    keys, positions = torch.randn(1, 7, 1, 4), torch.tensor([[0, 1, 2, 3, 4, 0, 1]])
    _, (end, first) = layers.remember(keys, keys, positions, None)
    assert (end - first).tolist() == [[1, 2, 3, 3, 3, 1, 2]]
    cache = KVCache.empty(1, 1, 4, 1, 8, keys)
    _, span = layers.remember(keys[:, :5], keys[:, :5], positions[:, :5], cache)
    assert [x.tolist() for x in span] == [end[:, :5].tolist(), first[:, :5].tolist()]
