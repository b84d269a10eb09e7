import pytest
import torch

from drafthead import Decoder, load_head
from drafthead.drafters.storage.tuned_trees import NAME, Setting, Tuned, read_tuned, store_tuned
from drafthead.models.loading.pretrained import load_pretrained
from tests.commands.running import succeed
from tests.helpers import DEVICE


def tree(nodes, *quant_and_invariant):
    setting = Setting.of(DEVICE, torch.float32, 1, False, *quant_and_invariant)
    return Tuned(setting, nodes, 2, 2, 100)


@pytest.fixture
def folder(trained_head, tmp_path):
    trained_head.save_pretrained(tmp_path / "head")
    return tmp_path / "head"


def test_a_tree_serves_its_own_quant_and_invariant_and_an_older_one_all_others(tiny, folder):
    int8 = load_pretrained(tiny.folder, "float32", DEVICE, quant="int8")

    def nodes():
        head = load_head(folder)
        return [
            Decoder(b, head, invariant=i).tree.nodes for b in (tiny, int8) for i in (False, True)
        ]

    (usual,) = set(nodes())
    for tuned in (tree(5, None, False), tree(6, None, True), tree(7, "int8", False)):
        store_tuned(folder, tuned)
    assert nodes() == [5, 6, 7, usual]
    store_tuned(folder, tree(9))
    store_tuned(folder, tree(11, None, False))
    assert nodes() == [11, 6, 7, 9]


def test_so_it_does_once_a_call_has_sized_the_tree(tiny, folder):
    store_tuned(folder, tree(6, None, True))
    decoder = Decoder(tiny, load_head(folder), invariant=True)
    assert decoder.generate("a", max_new_tokens=6).text == (
        Decoder(tiny).generate("a", max_new_tokens=6).text
    )
    assert decoder.tree.nodes == 6


def test_tune_records_both(folder):
    budget = ["tune.nodes=4", "tune.tokens=2", "tune.repeats=1", "data.conversations=2"]
    budget += ["data.prompt_tokens=4", "data.answer_tokens=8"]
    succeed(folder.parent, "tune", "head=head", "model.quant=int8", "invariant=true", *budget)
    assert [(t.setting.quant, t.setting.invariant) for t in read_tuned(folder)] == [("int8", True)]


def test_saved_trees_go_with_their_head_and_with_no_other(trained_head, folder, tmp_path):
    store_tuned(folder, tuned := tree(5, None, False))
    for _ in range(2):
        load_head(folder).save_pretrained(copy := tmp_path / "copy")
    assert (load_head(copy).tuned, len(list(copy.iterdir()))) == ([tuned], 3)
    trained_head.save_pretrained(copy)
    assert load_head(copy).tuned == []
    assert (copy / "tuned_trees.1.json").read_bytes() == (folder / NAME).read_bytes()
