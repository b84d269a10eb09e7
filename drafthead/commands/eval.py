"""`python eval.py` and `drafthead eval`."""

import logging
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf

from drafthead.commands.common import (
    COMMON_KEYS,
    LATEST,
    Config,
    Figures,
    check_keys,
    model_options,
    output_dir,
    run,
    settings_of,
)
from drafthead.errors import InputError, require_count, require_flag
from drafthead.files import write_json

if TYPE_CHECKING:
    from drafthead.data.conversations import Conversation
    from drafthead.decoding.sampling import Sampling
    from drafthead.drafters.base import Drafter
    from drafthead.eval.prompts import BenchSettings

log = logging.getLogger(__name__)

HEADLINE = ("tokens_per_step", "tokens_per_second", "speedup", "equal_to_plain", "prompts")
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "repetition_penalty")
KEYS = (
    *COMMON_KEYS,
    *SAMPLING_KEYS,
    "max_new_tokens",
    "head",
    "lookup",
    "invariant",
    "bench",
    "allow_code",
    "allow_other_base",
)


def main() -> None:
    run("eval", job)


def check(config: Config) -> tuple["BenchSettings", list["Conversation"], "Sampling"]:
    """All that can be found wrong without a model or a head."""
    from drafthead.decoding.sampling import Sampling
    from drafthead.decoding.trees import make_tree
    from drafthead.eval.prompts import BenchSettings, load_prompts
    from drafthead.models.hardware import pick_device

    check_keys(config, KEYS)
    for flag in ("allow_code", "allow_other_base", "invariant"):
        require_flag(flag, config[flag])
    require_count("max_new_tokens", config["max_new_tokens"], least=2)
    require_count("seed", config["seed"], least=0)
    make_tree(config["tree"], pick_device(config["device"]), lookup=config["lookup"])
    sampling = Sampling(**{key: config[key] for key in SAMPLING_KEYS if config[key] is not None})
    bench = settings_of(BenchSettings, config, "bench")
    return bench, load_prompts(bench), sampling


def job(config: Config, folder: Path | None = None) -> Figures:
    from transformers.utils.logging import disable_progress_bar

    from drafthead.eval.benchmark import run_benchmark
    from drafthead.eval.results import collect
    from drafthead.eval.table import print_results
    from drafthead.loading import Decoder, load_head

    disable_progress_bar()
    bench, prompts, sampling = check(config)
    config["head"] = _head_source(config["head"])
    head = config["head"] and load_head(config["head"], allow_code=config["allow_code"])
    decoder = Decoder.from_pretrained(
        _model_name(config, head),
        head=head,
        dtype=config["model"]["dtype"],
        device=config["device"],
        tree=config["tree"],
        lookup=config["lookup"],
        invariant=config["invariant"],
        allow_other_base=config["allow_other_base"],
        **model_options(config),
    )
    if config["repetition_penalty"] is None:
        sampling = replace(sampling, repetition_penalty=decoder.base.repetition_penalty)
    path = (folder or output_dir(config, "eval")) / "results.json"
    trials = run_benchmark(
        decoder, prompts, bench, sampling, config["max_new_tokens"], config["seed"]
    )
    results: dict[str, Any] = collect(trials, decoder, bench.batch_size) | {"config": config}
    print(f"{len(prompts)} prompts of {bench.path or 'the built-in set'}")
    print_results(results)
    write_json(path, results, keep_earlier=True)
    print(f"The results are in {path}")
    return {name: results[name] for name in HEADLINE}


def _head_source(given: object) -> str | None:
    if given is not None:
        return None if str(given).lower() == "none" else str(given)
    if not LATEST.exists():
        raise InputError(
            "No head has been trained here yet: train one, or pass head=DIR or head=none."
        )
    latest = LATEST.read_text(encoding="utf-8").strip()
    log.info("Using the latest head, %s.", latest)
    return latest


def _model_name(config: Config, head: "Drafter | None") -> str:
    if config["model"]["name"] is not None:
        return str(config["model"]["name"])
    if head is None:
        default = files("drafthead.configs") / "model" / "smollm2_135m.yaml"
        return OmegaConf.create(default.read_text()).name
    if head.base.name is None:
        raise InputError(
            f"The head {config['head']} does not name its base model: set model.name=."
        )
    return head.base.name
