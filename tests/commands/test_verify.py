import json

from tests.commands.running import assert_one_sentence, command, succeed

VERIFY = ["bench.limit=2", "max_new_tokens=16", "verify.samples=2", "output_dir=run"]
VERIFY += ["verify.sample_tokens=8"]


def test_verify_passes_the_real_rule_and_fails_a_biased_one(folder):
    assert succeed(folder, "verify", "head=head", *VERIFY).out.count("pass  ") == 3
    lenient = "verifier._target_=tests.eval.live.test_exactness.NearMisses"
    outcome = command(folder, "verify", "head=head", *VERIFY, lenient, "+verifier.slack=2")
    assert outcome.status == 1
    assert "not the base model's (greedy" in outcome.err
    assert "logit margin" in outcome.out
    files = [folder / "run" / name for name in ("verify.1.json", "verify.json")]
    assert [json.loads(path.read_bytes())["passed"] for path in files] == [True, False]


def test_verify_passes_rejection_sampling_and_fails_typical_acceptance(folder):
    enough = ["verify.samples=16", "bench.batch_size=16", "ignore_eos=true"]
    out = succeed(folder, "verify", "head=head", *VERIFY, *enough, "verifier=rejection").out
    assert [line.split(":")[0] for line in out.splitlines()[:2]] == ["pass  greedy", "pass  fit"]
    outcome = command(folder, "verify", "head=head", *VERIFY, *enough, "verifier=typical")
    assert "not the base model's (fit)" in outcome.err


def test_verify_passes_under_the_generation_controls(folder):
    controls = ["min_p=0.3", "ignore_eos=true", "verify.samples=16"]
    succeed(folder, "verify", "head=head", *VERIFY, *controls)
    assert json.loads((folder / "run/verify.json").read_bytes())["fit"]["tokens"] == 16 * 8


def test_verify_refuses_a_model_that_rounds_its_inputs(folder):
    assert_one_sentence(command(folder, "verify", "head=head", *VERIFY, "model.quant=w8a8"), "w8a8")
