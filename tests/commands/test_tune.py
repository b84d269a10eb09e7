from drafthead import load_head
from tests.commands.running import evaluate, succeed

TUNE = ["tune.nodes=[4,8]", "tune.tokens=4", "tune.repeats=1", "data.answer_tokens=16"]
TUNE += ["data.conversations=4", "data.prompt_tokens=4"]


def test_tune_stores_the_trees_that_eval_then_takes_and_leaves_the_head_as_it_is(folder):
    before = {path: path.read_bytes() for path in (folder / "head").iterdir()}
    outcome = succeed(folder, "tune", "head=.", *TUNE, "tune.batch_sizes=[1,2]")
    assert outcome.out.count("  best") == 2
    assert all(path.read_bytes() == content for path, content in before.items())
    for tuned in load_head(folder).tuned:
        results, _ = evaluate(folder, "head=head", f"bench.batch_size={tuned.setting.batch_size}")
        sizes = {"kind": "best_first", "nodes": tuned.nodes, "width": tuned.width}
        assert results["tree"] == (sizes | {"depth": tuned.depth} if tuned.nodes > 1 else None)
    assert tuned.setting.batch_size == 2
