import pytest
import torch

from drafthead import Decoder, InputError, load_head
from drafthead.decoding.trees import Roots, make_tree
from drafthead.drafters.storage.tuned_trees import Setting, Tuned, store_tuned
from tests.commands.running import assert_one_sentence, command
from tests.helpers import DEVICE, random_head, random_prompts


@pytest.fixture
def drafting(tiny):
    """A head, the roots of one tree, and the log-probabilities of the tokens after any path."""
    head, embed = random_head(tiny).requires_grad_(False), tiny.model.embed
    head.lm_head.weight.mul_(8)  # peaked, so that deep nodes compete with shallow ones
    root = torch.tensor([[7]], device=DEVICE)
    start, context = head.begin(torch.randn(1, 1, 32).to(DEVICE), embed(root), 0 * root, None)

    def after(path):
        state = start
        for depth, token in enumerate([7, *path]):
            state, vectors = head.step(state, embed(root.new_tensor([[token]])), depth, context)
        return (vectors[0, 0] @ head.output(len(path)).T).log_softmax(-1)

    return head, Roots(root, start, context), after


def search(after, width, depth):
    """Beam search in plain Python: the score of every path seen, and the final beams."""
    scores, beams = {(): 0.0}, [()]
    for _ in range(depth):
        children = {
            (*path, int(token)): scores[path] + float(score)
            for path in beams
            for score, token in zip(*after(path).topk(width), strict=True)
        }
        scores |= children
        beams = sorted(children, key=children.get, reverse=True)[:width]
    return scores, beams


def paths_of(tree):
    """The drafted tokens that lead to each node in use, checking the tree's form on the way."""
    tokens, parents, depths, valid, mask = (field[0].tolist() for field in tree[:5])
    nodes = {0: [0]}
    for node in range(1, len(tokens)):
        if valid[node]:
            nodes[node] = [*nodes[parents[node]], node]
            assert depths[node] == len(nodes[node]) - 1
            assert [j for j, seen in enumerate(mask[node]) if seen] == nodes[node]
    return sorted(tuple(tokens[j] for j in path[1:]) for path in nodes.values())


def test_a_beam_tree_holds_each_prefix_of_the_final_beams_once(tiny, drafting):
    head, roots, after = drafting
    builder = make_tree({"kind": "beam", "width": 4, "depth": 3}, DEVICE)
    prefixes = {beam[:length] for beam in search(after, 4, 3)[1] for length in range(4)}
    assert len(prefixes) < builder.nodes  # some beams share a prefix
    assert paths_of(builder.build(head, tiny.model.embed, roots)) == sorted(prefixes)


def test_a_best_first_tree_holds_the_most_probable_of_the_nodes_seen(tiny, drafting):
    head, roots, after = drafting
    builder = make_tree({"nodes": 16, "width": 6, "depth": 4}, DEVICE)
    scores, _ = search(after, 6, 4)
    best = sorted(scores, key=scores.get, reverse=True)[:16]
    assert paths_of(builder.build(head, tiny.model.embed, roots)) == sorted(best)


@pytest.mark.parametrize(
    ("tree", "named"),
    [
        ({"nodes": 0}, "tree.nodes"),
        ({"nodes": 10**6}, "tree.nodes"),
        ({"nodes": "many"}, "tree.nodes"),
        ({"depth": 0}, "tree.depth"),
        ({"kind": "beam", "width": -1}, "tree.width"),
        ({"kind": "beam", "nodes": 8}, "nodes"),
        ({"kind": "bush"}, "bush"),
        ({"nodez": 8}, "nodez"),
        (64, "mapping"),
    ],
)
def test_an_impossible_tree_is_refused_by_name(tiny, tree, named):
    with pytest.raises(InputError, match=named):
        Decoder(tiny, random_head(tiny), tree)


def assert_decodes_as_plain(decoder):
    prompts = random_prompts(3, 8)
    ours, plain = (d.generate(prompts, max_new_tokens=12) for d in (decoder, Decoder(decoder.base)))
    assert [r.token_ids for r in ours] == [r.token_ids for r in plain]


@pytest.mark.parametrize("kind", ["beam", "best_first"])
def test_a_tree_beyond_the_heads_reach_is_cut_with_a_message(tiny, caplog, kind):
    head = random_head(tiny, draft_vocab_size=4)
    head.max_depth = 3
    decoder = Decoder(tiny, head, {"kind": kind, "width": 60, "depth": 9})
    assert (decoder.tree.width, decoder.tree.depth) == (4, 3)
    assert "tree.width" in caplog.text
    assert "tree.depth" in caplog.text
    assert_decodes_as_plain(decoder)


@pytest.mark.parametrize(
    "tree", [{"nodes": 1}, {"nodes": 2, "depth": 8}, {"nodes": 64, "width": 1, "depth": 1}], ids=str
)
def test_a_budget_out_of_step_with_the_trees_shape_still_decodes(tiny, trained_head, tree):
    decoder = Decoder(tiny, trained_head, tree)
    assert decoder.tree.describe().items() >= tree.items()
    assert_decodes_as_plain(decoder)


PAST_THE_LIMITS = [
    ({"nodes": 1025}, "tree.nodes .* 1024"),
    ({"width": 65}, "tree.width .* 64"),
    ({"kind": "best_first", "depth": 33}, "tree.depth .* 32"),
    ({"kind": "beam", "width": 32, "depth": 32}, "1025 nodes.* 1024"),
    ({"kind": "beam", "depth": 10**30}, "tree.depth .* 32"),
]


@pytest.mark.parametrize(("tree", "named"), PAST_THE_LIMITS)
def test_a_tree_past_the_limits_is_refused_before_a_model_is_looked_for(tmp_path, tree, named):
    with pytest.raises(InputError, match=named):
        Decoder.from_pretrained(tmp_path / "absent", tree=tree)


@pytest.mark.parametrize(
    ("name", "setting"),
    [("train", "tree.depth"), ("eval", "tree.width"), ("tune", "tune.nodes")],
)
def test_the_commands_refuse_it_as_early(tmp_path, name, setting):
    outcome = command(tmp_path, name, "model.name=./absent", f"{setting}=1025")
    assert_one_sentence(outcome, setting, "1025")


def test_a_tree_at_the_limits_decodes(tiny, trained_head):
    decoder = Decoder(tiny, trained_head, {"nodes": 1024, "width": 32, "depth": 32}, lookup=True)
    ours, plain = (d.generate([[5, 6] * 3], max_new_tokens=3) for d in (decoder, Decoder(tiny)))
    assert ours[0].token_ids == plain[0].token_ids


def test_medusa_drafts_no_deeper_than_it_has_heads(tiny, caplog):
    decoder = Decoder(tiny, random_head(tiny, "medusa", heads=2), {"depth": 5, "width": 64})
    assert (decoder.tree.width, decoder.tree.depth) == (48, 2)
    assert len(caplog.records) == 2
    assert_decodes_as_plain(decoder)


@pytest.mark.parametrize("size", [{"nodes": 1025}, {"width": 65}, {"depth": 33}], ids=str)
def test_a_tuned_tree_past_the_limits_is_refused_whatever_batch_it_is_for(tiny, tmp_path, size):
    random_head(tiny).save_pretrained(tmp_path)
    sizes = {"nodes": 8, "width": 2, "depth": 2} | size
    store_tuned(tmp_path, Tuned(Setting("any", "float32", 7, False), **sizes, text_length=9))
    with pytest.raises(InputError, match=rf"tuned_trees\.json is damaged .*{min(size.values())}"):
        load_head(tmp_path)
