import copy
from dataclasses import replace

import pytest

from drafthead import Decoder, load_head
from drafthead.decoding.planning import planner as planning
from drafthead.decoding.planning.acceptance import UNKNOWN_HEAD, Acceptance
from drafthead.decoding.planning.planner import Planner
from drafthead.decoding.planning.step_cost import H200, StepCost
from drafthead.decoding.trees import FIXED_BUDGET
from drafthead.models.layer_weights import LayerWeights
from drafthead.models.workload import Workload
from tests.helpers import DEVICE, ROOT, random_head, random_prompts

CAPTURED = replace(H200, host=0)
SMOL_135M = Workload(162, LayerWeights(106_168_320), 49152 * 576, 30 * 2 * 3 * 64, 3)
LLAMA_8B = Workload(172, LayerWeights(6_979_321_856), 128256 * 4096, 32 * 2 * 8 * 128, 4)
SMOL_1_7B = Workload(132, LayerWeights(1_610_612_736), 49152 * 2048, 24 * 2 * 32 * 64, 1)
SMOL_3B = Workload(192, LayerWeights(2_812_280_832), 128256 * 2048, 36 * 2 * 4 * 128, 4)
MOE_30B = Workload(396, LayerWeights(918e6, 28_991e6, 8 / 128), 151936 * 2048, 48 * 2 * 4 * 128, 8)
HYBRID_9B = Workload(172, LayerWeights(6918e6), 248320 * 4096, 8 * 2 * 4 * 256, 4, state=52e6)
FLAGSHIP = Workload(6, LayerWeights(57e6)), Workload(9, LayerWeights(85e6), 67e6, 4096)  # at 8B


@pytest.fixture
def planner(tiny, trained_head, monkeypatch):
    """For a model of any size on an H200, with a head that gives `tokens` at 64 nodes."""
    monkeypatch.setattr(planning, "TOY_WEIGHTS", 0)
    frozen = trained_head.for_decoding(tiny.model)

    def make(base=LLAMA_8B, tokens=4.9, head=FLAGSHIP, hardware=CAPTURED, lookup=False):
        made = Planner(tiny.model, head and frozen, lookup)
        made.cost = StepCost(hardware, 2, base, head)
        made.acceptance = head and Acceptance.measured(tokens, 64, 16, 6)
        return made

    return make


@pytest.mark.parametrize(
    ("base", "step", "milliseconds"),
    [
        (SMOL_135M, (1, 250, 1), 0.312),
        (SMOL_135M, (1, 250, 64), 0.529),
        (SMOL_135M, (16, 7900, 1), 1.15),
        (SMOL_1_7B, (1, 200, 1), 1.03),
        (SMOL_1_7B, (1, 200, 64, 16, 7), 2.08),
        (SMOL_3B, (1, 280, 1), 1.78),
        (SMOL_3B, (1, 280, 64, 16, 5), 2.99),
        (SMOL_3B, (1, 280, 32, 8, 7), 3.00),
        (LLAMA_8B, (1, 512, 1), 3.90),
        (LLAMA_8B, (1, 512, 64), 4.64),
        (LLAMA_8B, (1, 512, 64, 16, 6), 5.31),
        (replace(LLAMA_8B, quant="int8"), (1, 512, 1), 2.54),
        (replace(LLAMA_8B, quant="int4"), (1, 512, 64, 16, 6), 6.21),
        (HYBRID_9B, (1, 512, 1), 4.16),
        (HYBRID_9B, (1, 512, 16), 4.58),
        (HYBRID_9B, (1, 512, 64), 5.59),
        (MOE_30B, (1, 512, 8), 7.12),
        (replace(SMOL_135M, is_fused=False), (1, 250, 64), 2.97),
    ],
)
def test_estimates_are_near_steps_that_were_measured_on_an_h200(base, step, milliseconds):
    estimate = 1000 * StepCost(CAPTURED, 2, base, FLAGSHIP).seconds(*step)
    assert estimate == pytest.approx(milliseconds, rel=0.1)


def test_one_tree_of_a_head_predicts_its_others():
    """A 135M flagship's replays on the built-in prompts."""
    acceptance = Acceptance.measured(4.42, 64, 8, 6)
    replayed = {(2, 1, 1): 1.70, (4, 2, 3): 2.58, (8, 4, 4): 3.14, (16, 1, 8): 3.08}
    for sizes, tokens in (replayed | {(32, 4, 6): 4.06, (128, 8, 8): 4.89}).items():
        assert acceptance.tokens_per_step(*sizes) == pytest.approx(tokens, rel=0.07)


def test_a_heads_quality_is_what_training_stored_if_that_is_usable():
    head = load_head(ROOT / "heads" / "smollm2-135m-instruct")
    tree, tokens = (stored := head._history)["tree"], stored["tokens_per_step"]
    expected = Acceptance.of(head).tokens_per_step(tree["nodes"], tree["width"], tree["depth"])
    assert expected == pytest.approx(tokens, rel=0.02)
    for change in ({"tokens_per_step": "5"}, {"tree": None}, {"tree": tree | {"nodes": 1}}):
        head._history = stored | change
        assert Acceptance.of(head) == UNKNOWN_HEAD


def test_the_tree_shrinks_with_the_batch_down_to_plain_decoding(planner):
    nodes = [planner().tree(batch).nodes for batch in (1, 4, 16, 64, 1024)]
    assert nodes == sorted(set(nodes), reverse=True)
    assert (nodes[0], nodes[-1]) == (64, 1)


def test_whatever_makes_a_node_dearer_makes_the_tree_smaller(planner):
    usual = planner().tree().nodes
    assert planner(replace(LLAMA_8B, quant="int4")).tree().nodes < usual
    assert planner(MOE_30B).tree().nodes < usual
    assert planner().tree(length=60_000).nodes < usual
    assert planner(replace(LLAMA_8B, is_fused=False), hardware=H200).tree().nodes > usual


def test_depth_follows_the_heads_quality_and_cost(planner):
    depth = planner().tree().depth
    assert planner(tokens=2.4).tree().depth < depth
    assert planner(SMOL_1_7B, lookup=True).tree().depth < planner(SMOL_1_7B).tree().depth
    assert (
        planner(head=(FLAGSHIP[0], replace(LLAMA_8B, weights=LayerWeights(1e9)))).tree().depth
        < depth
    )


def test_one_sequence_searches_deep_and_stops_sooner_where_a_depth_is_dearer(planner):
    def stopping(*args):
        made = planner(*args)
        made.stops_early = True
        return made

    fixed, tree = planner(SMOL_3B).tree(), stopping(SMOL_3B).tree()
    assert tree == replace(fixed, depth=15, min_confidence=tree.min_confidence)
    assert stopping().tree().min_confidence < tree.min_confidence
    assert 0.3 < tree.min_confidence < stopping(SMOL_1_7B).tree().min_confidence < 0.65
    assert (planner(SMOL_3B, 4.2).tree().nodes, stopping(SMOL_3B, 4.2).tree().nodes) == (32, 64)
    assert stopping().tree(batch=2) == planner().tree(batch=2)
    small = SMOL_135M, 4.9, (Workload(6, LayerWeights(5e6)), Workload(9, LayerWeights(6e6), 19e6))
    assert stopping(*small).tree() == planner(*small).tree()
    assert planner(*small).tree().nodes >= 16
    assert stopping(MOE_30B).tree() == planner(MOE_30B).tree()


def test_a_tuned_tree_is_taken_as_it_was_timed(planner, monkeypatch):
    sizes = {"nodes": 32, "width": 4, "depth": 4}
    monkeypatch.setattr(planning, "tuned_sizes", lambda *_: sizes)
    made = planner(SMOL_3B)
    made.stops_early = True
    assert made.tree().describe() == {"kind": "best_first", **sizes}


def test_only_a_calibrated_head_stops_early_and_only_under_the_exact_rule(tiny, monkeypatch):
    def stops(kind="redrafter", depths=3, conditional=True, **options):
        monkeypatch.setattr(planning, "has_conditional_nodes", lambda _: conditional)
        head = random_head(tiny, kind)
        head.calibration = list(head.calibration) * depths
        return Decoder(tiny, head, **options)._planner.stops_early

    assert all([stops(), stops(lookup=True)])
    assert not any([stops("dflash"), stops(depths=1), stops(conditional=False)])
    assert not any(stops(verifier=rule) for rule in ("typical", "rejection"))


def test_a_head_that_cannot_repay_its_cost_is_left_out(planner):
    assert planner(tokens=1.03).tree().nodes == 1
    assert planner(SMOL_135M, head=(FLAGSHIP[0], LLAMA_8B)).tree().nodes == 1
    assert planner(tokens=1.03, lookup=True).tree().lookup is not None
    alone = planner(head=None, lookup=True)
    assert [alone.tree(batch).nodes > 1 for batch in (1, 256)] == [True, False]


def test_calls_of_about_one_size_share_a_tree(planner):
    one = planner()
    assert len({id(one.tree(1, length)) for length in (0, 30, 700, 1024)}) == 1
    assert len({id(one.tree(batch, 100)) for batch in range(9, 17)}) == 1


def test_a_block_drafter_reads_its_weights_once_and_a_recurrent_one_at_each_depth(tiny):
    block, recurrent = (
        random_head(tiny, kind).for_decoding(tiny.model).workloads()
        for kind in ("dflash", "redrafter_attn")
    )
    assert [(x.weights.dense > 0, x.output > 0, x.cached > 0) for x in (*block, *recurrent)] == [
        (True, True, True),
        (False, False, False),
        (True, False, False),
        (True, True, True),
    ]


def test_a_planned_tree_changes_no_token(tiny, trained_head):
    large = replace(tiny, model=copy.copy(tiny.model))
    large.model.layer_weights = LLAMA_8B.weights
    prompts, decoder = random_prompts(5, 9), Decoder(large, trained_head, lookup=True)
    results, plain = (d.generate(prompts, max_new_tokens=12) for d in (decoder, Decoder(tiny)))
    assert decoder.tree == Planner(large.model, decoder.head, True).tree(2, 7)
    assert [r.token_ids for r in results] == [r.token_ids for r in plain]
    assert sum(r.steps for r in results) < sum(r.steps for r in plain)


def test_a_useless_head_drafts_only_for_one_who_insists(tiny, monkeypatch, caplog):
    caplog.set_level("INFO", "drafthead")
    monkeypatch.setattr(planning, "TOY_WEIGHTS", 0)
    head = random_head(tiny)
    head._history = {"tokens_per_step": 1.0, "tree": {"nodes": 8, "width": 4, "depth": 3}}
    decoder = Decoder(tiny, head)
    assert decoder.tree.nodes == 1
    decoder.insist_on_drafts()
    decoder.size_tree([[5, 6]], 1)
    assert decoder.tree.nodes == FIXED_BUDGET[DEVICE.type]
    assert "set tree.nodes" not in caplog.text
    plain = Decoder(tiny, head)
    for _ in range(2):
        plain.size_tree([[5, 6]], 1)
    assert caplog.text.count("set tree.nodes") == 1


def test_a_toy_models_tree_follows_each_call_and_changes_no_token(tiny, trained_head):
    prompts, decoder = random_prompts(*[5] * 70), Decoder(tiny, trained_head)
    plain = Decoder(tiny).generate(prompts, max_new_tokens=8, batch_size=70)
    budget = FIXED_BUDGET[DEVICE.type]
    for count, nodes in ((1, budget), (70, 1), (2, budget // 2)):
        results = decoder.generate(prompts[:count], max_new_tokens=8, batch_size=70)
        assert decoder.tree.nodes == nodes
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
