import json
from dataclasses import replace

import pytest
import torch

from drafthead import Decoder, InputError, load_head
from drafthead.data.corpus import Corpus
from drafthead.drafters.storage.saving import save_head
from drafthead.drafters.storage.tuned_trees import NAME, Setting, Tuned, read_tuned, store_tuned
from drafthead.eval.tuning import PLAIN, Candidate, Tuner, TuneSettings, search
from tests.helpers import DEVICE, greedy_examples, random_prompts, without_stops

HERE = Setting.of(DEVICE, torch.float32, 1, lookup=False)


def test_the_search_climbs_to_the_best_sizes_and_stops_past_them():
    def measure(sizes):
        nodes, width, depth = sizes
        return Candidate(sizes, 1, 1 + abs(nodes - 16) + abs(width - 2) + abs(depth - 7))

    tried = search(measure, [(nodes, 8, 5) for nodes in (4, 8, 16, 32, 64, 128)], 64, 32)
    assert tried[0].sizes == PLAIN
    assert max(tried, key=lambda candidate: candidate.rate).sizes == (16, 2, 7)
    assert max(candidate.sizes[0] for candidate in tried) == 64
    assert max(candidate.sizes[2] for candidate in search(measure, [(16, 8, 5)], 64, 6)) == 6


def test_a_candidate_has_the_live_acceptance_and_a_measured_step(tiny, trained_head):
    base, prompts = without_stops(tiny), random_prompts(4, 4, 9)
    corpus = Corpus.of(greedy_examples(base, prompts, 20))
    tuner = Tuner(base, trained_head, False, corpus, TuneSettings([2], [16], 6, 1))
    plain, first, *_ = tuner.candidates(2)
    tree = dict(zip(("nodes", "width", "depth"), first.sizes, strict=True))
    steps = sum(
        r.steps for r in Decoder(base, trained_head, tree).generate(prompts, max_new_tokens=20)
    )
    assert (plain.tokens_per_step, first.tokens_per_step) == (1, 3 * 19 / steps)
    assert min(plain.step_seconds, first.step_seconds) > 0


@pytest.fixture
def folder(trained_head, tmp_path):
    save_head(trained_head, tmp_path / "head")
    return tmp_path / "head"


def test_an_automatic_tree_is_the_tuned_one_only_for_its_own_setting(tiny, folder):
    store_tuned(folder, Tuned(HERE, 5, 1, 4, 100))
    for other in ({"hardware": "another"}, {"dtype": "float16"}, {"batch_size": 3}):
        store_tuned(folder, Tuned(replace(HERE, **other), 7, 2, 2, 100))
    store_tuned(folder, Tuned(HERE, 11, 3, 2, 100))
    assert len(read_tuned(folder)) == 4

    def nodes(count, **settings):
        decoder = Decoder(tiny, load_head(folder.parent), **settings)
        decoder.generate(["a"] * count, max_new_tokens=0)
        return decoder.tree.nodes

    assert (nodes(1), nodes(3), nodes(1, tree={"nodes": 6})) == (11, 7, 6)
    assert {nodes(2), nodes(1, lookup=True)} <= {4, 8, 16, 32, 64}
    decoder = Decoder(tiny, load_head(folder))
    assert (
        decoder.generate("a", max_new_tokens=9).text
        == Decoder(tiny).generate("a", max_new_tokens=9).text
    )
    assert decoder.tree.describe() == {"kind": "best_first", "nodes": 11, "width": 3, "depth": 2}


@pytest.mark.parametrize(
    ("content", "cause"),
    [({"format_version": 3}, "version 3"), ({"format_version": 1, "trees": [3]}, "damaged")],
)
def test_a_newer_or_damaged_file_of_trees_is_named(folder, content, cause):
    (folder / NAME).write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"{NAME} .*{cause}"):
        load_head(folder)
