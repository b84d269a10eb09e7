import pytest
import torch

from drafthead import Decoder
from drafthead.decoding.tree_budget import node_budget
from tests.helpers import DEVICE, random_prompts

GPU, CPU = torch.device("cuda"), torch.device("cpu")


def test_the_budget_shrinks_with_the_batch_down_to_plain_decoding():
    sizes = (1, 2, 4, 16, 17, 64, 65)
    assert [node_budget(GPU, batch) for batch in sizes] == [64, 32, 16, 4, 4, 4, 1]
    assert [node_budget(GPU, batch, lookup=True) for batch in (16, 17)] == [8, 4]
    assert [node_budget(CPU, batch) for batch in (1, 3, 4)] == [8, 4, 1]


def test_the_budget_shrinks_with_the_text():
    assert [node_budget(GPU, 1, length) for length in (900, 2048, 8000, 10**6)] == [64, 32, 8, 8]


def test_an_automatic_tree_follows_each_call_and_changes_no_token(tiny, trained_head):
    prompts, decoder = random_prompts(*[5] * 70), Decoder(tiny, trained_head)
    plain = Decoder(tiny).generate(prompts, max_new_tokens=8, batch_size=70)
    for count in (1, 70, 2):
        results = decoder.generate(prompts[:count], max_new_tokens=8, batch_size=70)
        assert decoder.tree.nodes == node_budget(DEVICE, count)
        assert [r.token_ids for r in results] == [r.token_ids for r in plain[:count]]
        assert (sum(r.steps for r in results) == sum(r.steps for r in plain)) == (count == 70)


@pytest.mark.parametrize(
    "tree", [{"nodes": 12}, {"kind": "auto", "depth": 2}, {"kind": "best_first"}], ids=str
)
def test_a_given_tree_is_never_changed(tiny, trained_head, tree):
    decoder = Decoder(tiny, trained_head, tree)
    before = decoder.tree
    decoder.generate(random_prompts(*[5] * 70), max_new_tokens=3, batch_size=70)
    assert decoder.tree == before
    assert before.nodes == tree.get("nodes", 64 if DEVICE.type == "cuda" else 16)
