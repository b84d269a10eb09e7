"""`python eval.py` and `drafthead eval`."""

import logging
import uuid
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from drafthead.commands.common.config import (
    COMMON_KEYS,
    SAMPLING_KEYS,
    Config,
    Metrics,
    check_keys,
    sampling_of,
    settings_of,
)
from drafthead.commands.common.folders import in_sweep, output_folder, refuse_if_locked
from drafthead.commands.common.in_memory import NOTHING, InMemory
from drafthead.commands.common.launch import run
from drafthead.commands.common.loading import load_decoder
from drafthead.errors import InputError, require_count, require_flag
from drafthead.eval.loggers import LoggerSettings, check_installed, make_logger
from drafthead.eval.report.runs import Run
from drafthead.eval.report.sweep import figures_of
from drafthead.eval.report.terminal import print_results, printable
from drafthead.eval.results_format import NAME
from drafthead.files import write_json

if TYPE_CHECKING:
    from drafthead.data.readers.conversations import Conversation
    from drafthead.decoding.sampling import Sampling
    from drafthead.eval.evaluator import Evaluator
    from drafthead.eval.prompts import BenchSettings
    from drafthead.loading import Decoder

DECODING_KEYS = (
    *COMMON_KEYS,
    *SAMPLING_KEYS,
    "max_new_tokens",
    "head",
    "lookup",
    "invariant",
    "verifier",
    "bench",
    "allow_code",
    "allow_other_base",
)
KEYS = (*DECODING_KEYS, "mode", "cache_dir", "report", "logger")


def main() -> None:
    evaluators: list[Evaluator] = []  # one, made by the first job: --help need not wait for torch

    def launched_job(config: Config) -> Metrics:
        from drafthead.eval.evaluator import Evaluator
        from drafthead.models.distributed import launched

        with launched(config["device"]) as processes:
            if not processes.is_main:
                logging.getLogger("drafthead").setLevel(logging.ERROR)
            evaluators[:] = evaluators or [Evaluator(processes)]
            return job(config, evaluator=evaluators[0])

    run("eval", launched_job)


def check(config: Config) -> tuple["BenchSettings", list["Conversation"], "Sampling"]:
    """All that can be found wrong without a model or a head."""
    from drafthead.decoding.verification.verifiers import make_verifier
    from drafthead.eval.evaluator import check_replayable

    check_keys(config, KEYS)
    require_flag("report", config["report"])
    if config["mode"] not in ("live", "replay"):
        raise InputError(f"mode must be live or replay, not {config['mode']!r}.")
    if config["mode"] == "replay":
        check_replayable(make_verifier(config.get("verifier")))
    if config["cache_dir"] is None:
        raise InputError("cache_dir must name a folder.")
    check_installed(settings_of(LoggerSettings, config, "logger"))
    return check_decoding(config)


def check_decoding(config: Config) -> tuple["BenchSettings", list["Conversation"], "Sampling"]:
    from drafthead.decoding.trees import make_tree
    from drafthead.decoding.verification.sampled_drafts import check_can_sample
    from drafthead.decoding.verification.verifiers import make_verifier
    from drafthead.eval.prompts import BenchSettings, load_prompts
    from drafthead.kernels.quantization import W8A8
    from drafthead.models.hardware import pick_device

    for flag in ("allow_code", "allow_other_base", "invariant"):
        require_flag(flag, config[flag])
    if config["invariant"] and config["model"].get("quant") == W8A8:
        raise InputError("A w8a8 model cannot be invariant, so set model.quant=null.")
    require_count("max_new_tokens", config["max_new_tokens"], least=2)
    require_count("seed", config["seed"], least=0)
    tree = make_tree(config["tree"], pick_device(config["device"]), lookup=config["lookup"])
    check_can_sample(tree, make_verifier(config.get("verifier")))
    sampling = sampling_of(config)
    bench = settings_of(BenchSettings, config, "bench")
    return bench, load_prompts(bench), sampling


def job(config: Config, evaluator: "Evaluator | None" = None, held: InMemory = NOTHING) -> Metrics:
    """Jobs with one `evaluator` share what they can."""
    from drafthead.eval.evaluator import Evaluator, Workload

    evaluator = evaluator or Evaluator()
    bench, prompts, sampling = check(config)
    evaluator.processes.on_main(lambda: refuse_if_locked(config, "eval"))
    decoder = load_decoder(config, evaluator, held)
    sampling = with_model_defaults(sampling, config, decoder)
    workload = Workload(prompts, bench, sampling, config["max_new_tokens"], config["seed"])
    with ExitStack() as stack:
        folder = evaluator.processes.on_main(
            lambda: stack.enter_context(output_folder(config, "eval"))
        )
        if config["mode"] == "live":
            results = evaluator.live(decoder, workload)
        else:
            cache = Path(str(config["cache_dir"])).expanduser()
            results = evaluator.replay(decoder, workload, cache)
        if results is None:  # the main process has them
            return {}
        results["config"] = config
        print(printable(f"Prompts from {bench.path or 'the built-in set'}: {results['prompts']}."))
        print_results(results)
        _write(results, config, folder)
    return figures_of(results)


def with_model_defaults(sampling: "Sampling", config: Config, decoder: "Decoder") -> "Sampling":
    """Take an unset repetition penalty from the model, and record it in the config."""
    if config["repetition_penalty"] is None:
        config["repetition_penalty"] = decoder.base.repetition_penalty
    return replace(sampling, repetition_penalty=config["repetition_penalty"])


def _write(results: Config, config: Config, folder: Path) -> None:
    write_json(folder / NAME, results, keep_earlier=True)
    print(f"The results are in {folder / NAME}")
    if config["report"] and not in_sweep():  # a sweep has one report for all its points
        from drafthead.eval.report.page import write_report

        write_report([Run(results)], folder)
    _log(results, config, folder)


def _log(results: Config, config: Config, folder: Path) -> None:
    def numbers(row: Config) -> Config:
        return {name: value for name, value in row.items() if type(value) in (int, float)}

    with make_logger(settings_of(LoggerSettings, config, "logger"), folder) as logger:
        logger.start(uuid.uuid4().hex[:12], "eval", config)
        mark, groups = {"lossy": 1} if results["lossy"] else {}, results["groups"].items()
        logger.log_summary(numbers(results) | mark)
        logger.log_table("tasks", [{"task": name, **numbers(row), **mark} for name, row in groups])
