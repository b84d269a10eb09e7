import csv
import json
import re

import pytest
from omegaconf import OmegaConf

from drafthead.eval.report.terminal import heading
from tests.commands.forking import finish, start_two
from tests.commands.running import EVAL, assert_one_sentence, command, evaluate, succeed
from tests.helpers import composed, save_apple_head, save_tiny_model, write_jsonl


def test_no_head_scores_exactly_one_token_per_step(tiny_folder, tmp_path):
    results, _ = evaluate(tmp_path, "head=none", f"model.name={tiny_folder}")
    assert (results["tokens_per_step"], results["tree"]) == (1, None)
    assert results["why_not_captured"] is None
    assert "no CUDA graphs" not in heading(results)
    assert "no CUDA graphs" in heading(results | {"why_not_captured": "it is sharded"})


def test_eval_takes_a_tree_and_sampling_settings(tmp_path, head):
    sampling = ["temperature=0.8", "top_k=9", "top_p=0.9"]
    results, _ = evaluate(tmp_path, f"head={head}", "tree=beam", "tree.width=3", *sampling)
    greedy, _ = evaluate(tmp_path, f"head={head}", "tree.nodes=5")
    assert (results["tree"]["kind"], results["tree"]["width"]) == ("beam", 3)
    assert greedy["tree"]["nodes"] == 5
    assert results["equal_to_plain"] == 2
    assert results["answers"][0]["token_ids"] != greedy["answers"][0]["token_ids"]


def test_an_apple_head_needs_its_model_named(tiny_folder, tmp_path):
    save_apple_head(tmp_path / "apple")
    assert_one_sentence(command(tmp_path, "eval", "head=apple"), "model.name=")
    results, _ = evaluate(tmp_path, "head=apple", f"model.name={tiny_folder}")
    assert results["equal_to_plain"] == 2
    assert results["head_parameters"] > 0


def test_a_head_made_for_another_model_gets_one_sentence(tmp_path, head):
    other = save_tiny_model(tmp_path / "other", seed=1)
    outcome = command(tmp_path, "eval", f"head={head}", f"model.name={other}")
    assert_one_sentence(outcome, "The head was made for", str(other))
    results, _ = evaluate(tmp_path, f"head={head}", f"model.name={other}", "allow_other_base=true")
    assert results["equal_to_plain"] == 2


def test_an_overlong_prompt_is_skipped_unless_it_is_the_only_one(tmp_path, head):
    write_jsonl(tmp_path / "long.jsonl", [{"turns": ["long " * 100]}, {"turns": ["short"]}])
    results, outcome = evaluate(tmp_path, f"head={head}", "bench.path=long.jsonl")
    assert (results["prompts"], results["skipped_prompts"]) == (1, 1)
    assert "long.jsonl, line 1" in outcome.err
    outcome = command(tmp_path, "eval", f"head={head}", "bench.path=long.jsonl", "bench.limit=1")
    assert outcome.status == 1
    assert "Error: The prompt at long.jsonl, line 1 leaves no room" in outcome.err


def test_the_results_record_an_instruction_that_was_typed_without_quotes(tmp_path, head):
    typed = r"bench.instruction={prompt}\nIt's \boxed{}, please."
    results, _ = evaluate(tmp_path, f"head={head}", "mode=replay", typed)
    assert results["instruction"] == "{prompt}\nIt's \\boxed{}, please."
    assert all(answer["prompt"].endswith("{}, please.") for answer in results["answers"])


def test_lookup_runs_without_a_head(tiny_folder, tmp_path):
    results, outcome = evaluate(tmp_path, "head=none", f"model.name={tiny_folder}", "lookup=true")
    assert results["tokens_per_step"] > 1
    assert results["equal_to_plain"] == 2
    assert f"tree of {results['tree']['nodes']} nodes, with lookup" in outcome.out


def test_a_replayed_run_has_a_report_and_says_that_nothing_was_timed(folder):
    results, outcome = evaluate(folder, "head=head", "mode=replay", "temperature=1", "report=true")
    assert "nothing was timed" in outcome.out
    assert f"rejection sampling: {results['rejection_sampling_acceptance']:.2f}" in outcome.out
    assert (results["mode"], results["seed"], results["speedup"]) == ("replay", 0, None)
    assert {"drafthead", "python", "torch", "transformers"} <= results["versions"].keys()
    assert f"{results['tokens_per_step']:.2f}" in (folder / "run/report.html").read_text("utf-8")


@pytest.mark.parametrize(("mode", "limit"), [("live", 3), ("replay", 1)])
def test_two_processes_give_the_answers_and_steps_of_one(folder, mode, limit):
    write_jsonl(folder / "q.jsonl", [{"turns": [text, "more"]} for text in ("a", "b", "c")])
    settings = ["head=head", "bench.path=q.jsonl", f"bench.limit={limit}", "bench.turns=2"]
    settings += ["temperature=0.8", f"mode={mode}"]
    both = start_two(folder, "eval", *EVAL, *settings)
    assert [finish(process) for process in both] == [0, 0], (folder / "log1.txt").read_text()
    (path,) = folder.glob("outputs/*/results.json")
    two, (one, _) = json.loads(path.read_bytes()), evaluate(folder, *settings)
    assert (two["processes"], two["prompts"]) == (2, 2 * limit)
    for key in ("place", "turn", "seed", "token_ids", "runs"):
        assert [a[key] for a in two["answers"]] == [a[key] for a in one["answers"]]
    assert "tokens" not in (folder / "log1.txt").read_text()


@pytest.mark.parametrize("mode", ["live", "replay"])
def test_the_generation_controls_decide_the_answers(folder, tiny, mode):
    def first_answer(*controls):
        results, _ = evaluate(folder, "head=head", "bench.limit=1", f"mode={mode}", *controls)
        assert results["equal_to_plain"] in (1, None)
        return results["answers"][0]["token_ids"]

    free = first_answer("ignore_eos=true")
    assert len(free) == 16
    assert first_answer("ignore_eos=true", "temperature=1", "min_p=1") == free
    stopped = first_answer("ignore_eos=true", f"stop_token_ids=[{free[5]}]")
    assert stopped == free[: free.index(free[5]) + 1]
    text = tiny.chat.decode(free[4:8])
    stopped = first_answer("ignore_eos=true", f"stop='{text}'")
    assert len(stopped) <= 8
    assert tiny.chat.decode(stopped).endswith(text)


def test_a_users_yaml_without_the_generation_controls_runs(folder):
    config = composed("eval")
    for key in ("min_p", "stop", "stop_token_ids", "ignore_eos"):
        del config[key]
    (folder / "configs").mkdir()  # Hydra would take head/ for a group
    OmegaConf.save(config | {"hydra": {"run": {"dir": "."}}}, folder / "configs/mine.yaml")
    arguments = ["--config-dir", "configs", "--config-name", "mine", "head=head", *EVAL]
    assert "built-in set: 2." in succeed(folder, "eval", *arguments).out


def test_a_lossy_run_is_marked_in_every_table_with_its_cost(folder):
    write_jsonl(folder / "math.jsonl", [{"question": q, "answer": "#### 7"} for q in "ab"])
    asked = [*EVAL, "report=true", "head=head", "bench.path=math.jsonl", "temperature=1"]
    out = succeed(folder, "eval", "-m", *asked, "verifier=exact,typical", "output_dir=run").out
    assert out.count("all (lossy)") == out.count("Answers graded: 2. Accuracy: ") == 1
    exact, typical = csv.DictReader((folder / "run/table.csv").open(encoding="utf-8-sig"))
    assert (exact["lossy"], typical["lossy"]) == ("", "1")
    assert float(typical["log_likelihood"]) > float(typical["plain_log_likelihood"])
    for name in ("table.md", "table.tex"):
        lines = (folder / "run" / name).read_text().splitlines()
        assert ["typical" in line for line in lines if " yes " in line] == [True]
    page = (folder / "run/report.html").read_text("utf-8")
    tables = dict(re.findall(r'<table id="(\w+)">(.*?)</table>', page, re.S))
    assert tables.keys() == {"runs", "costs", "pairs", "causes"}
    assert all("lossy" in table for table in tables.values())
    assert typical["plain_log_likelihood"] in tables["costs"]
    assert "tree.nodes" in tables["causes"]
