"""`drafthead verify`."""

from dataclasses import replace
from typing import Any

from drafthead.commands.common.config import Config, Metrics, check_keys, settings_of
from drafthead.commands.common.folders import output_folder, refuse_if_locked
from drafthead.commands.common.launch import run
from drafthead.commands.common.loading import load_decoder
from drafthead.commands.eval import DECODING_KEYS, check_decoding, with_model_defaults
from drafthead.errors import InputError
from drafthead.eval.report.terminal import printable
from drafthead.files import write_json

KEYS = (*DECODING_KEYS, "verify")
FORMAT_VERSION = 1


def main() -> None:
    run("verify", job)


def job(config: Config) -> Metrics:
    from drafthead.eval.evaluator import Evaluator
    from drafthead.eval.live.exactness import ExactnessChecker, VerifySettings
    from drafthead.eval.prompts import QuestionSet, with_date
    from drafthead.eval.results import provenance
    from drafthead.kernels.quantization import W8A8

    check_keys(config, KEYS)
    settings = settings_of(VerifySettings, config, "verify")
    bench, prompts, sampling = check_decoding(config)
    if sampling.greedy:
        raise InputError("temperature is for the tests that sample, so it must be above 0.")
    if config["model"].get("quant") == W8A8:
        raise InputError("w8a8 magnifies rounding too much to verify, so set model.quant=null.")
    refuse_if_locked(config, "verify")
    decoder = load_decoder(config, Evaluator())
    sampling = with_model_defaults(sampling, config, decoder)
    about = provenance(decoder)
    prompts = list(with_date(prompts, about["template_date"]))
    questions = QuestionSet(decoder, prompts, config["seed"]).first_turn
    decoder.size_tree([q.ids for q in questions], bench.batch_size)
    if not decoder.tree.reach(decoder.head):  # as an automatic tree is for these prompts
        raise InputError("Nothing is drafted, so there is nothing to verify: set head= and tree=.")
    checker = ExactnessChecker(decoder, questions, bench.batch_size)
    with output_folder(config, "verify") as folder:
        tests, equalities = {}, {"greedy": replace(sampling, temperature=0.0)}
        if decoder.verifier.replayable:  # any other gives a seed other tokens, and only has to fit
            equalities["seeded"] = sampling
        for name, how in equalities.items():
            tests[name] = checker.equality(how, config["max_new_tokens"])
            _print_equality(name, tests[name])
        tests["fit"] = fit = checker.fit(sampling, settings, config["seed"])
        print(
            f"{_verdict(fit)} fit: {fit['tokens']:,} sampled tokens against the base model's "
            f"probabilities, p = {fit['p_value']:.3g}; {fit['impossible_tokens']} were impossible."
        )
        failed = [name for name, test in tests.items() if not test["passed"]]
        record = {"format_version": FORMAT_VERSION, "passed": not failed, **tests}
        record["verifier"] = decoder.verifier.describe()
        path = folder / "verify.json"
        write_json(path, record | about | {"config": config}, keep_earlier=True)
    if failed:
        raise InputError(f"The output is not the base model's ({', '.join(failed)}); see {path}.")
    print(f"Every test passed. The details are in {path}")
    return {f"{name}_equal": tests[name]["equal"] for name in equalities} | {
        "p_value": fit["p_value"]
    }


def _verdict(test: dict[str, Any]) -> str:
    return "pass " if test["passed"] else "FAIL "


def _print_equality(name: str, test: dict[str, Any]) -> None:
    print(
        f"{_verdict(test)} {name}: {test['equal']} of {test['prompts']} answers equal plain "
        f"decoding's, at {test['tokens_per_step']:.2f} tokens per step."
    )
    for found in test["differences"]:
        margin = found["logit_margin"]
        how = "one ends early" if margin is None else f"logit margin {margin:.3g}"
        tie = ", a near tie" * found["near_tie"]
        print(f"        {printable(found['place'])}: token {found['position']}, {how}{tie}")
