"""`drafthead tune`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from drafthead.commands.common.config import Config, Metrics, check_keys, settings_of
from drafthead.commands.common.launch import run
from drafthead.commands.common.loading import load_head_and_model
from drafthead.errors import InputError, require_flag
from drafthead.files import locked

if TYPE_CHECKING:
    from drafthead.eval.tuning import Candidate

FLAGS = ("lookup", "invariant", "allow_code", "allow_other_base")
KEYS = ("device", "seed", "output_dir", "model", "data", "head", "tune", *FLAGS)


def main() -> None:
    run("tune", job)


def job(config: Config) -> Metrics:
    from drafthead.data.prepare import prepare_corpus
    from drafthead.data.settings import DataSettings
    from drafthead.drafters.storage.tuned_trees import NAME, Setting, Tuned, store_tuned
    from drafthead.eval.evaluator import Evaluator
    from drafthead.eval.tuning import Tuner, TuneSettings

    check_keys(config, KEYS)
    for flag in FLAGS:
        require_flag(flag, config[flag])
    settings = settings_of(TuneSettings, config, "tune")
    data = settings_of(DataSettings, config, "data")
    if data.sampled or not data.regenerate:
        raise InputError(
            "Tuning needs the model's greedy answers, so leave data.sampled and data.regenerate."
        )
    data.check_source()
    head, base = load_head_and_model(config, Evaluator())
    if head is None or not head.is_stored:
        raise InputError("Tuned trees are stored with a head, so set head= to its folder.")
    folder, model = _folder(config["head"]), base.model
    head.check_base(base, config["allow_other_base"])
    lookup, invariant = config["lookup"], config["invariant"]
    tuner = Tuner(base, head, lookup, prepare_corpus(base, data), settings, invariant)
    metrics: Metrics = {}
    for batch_size in settings.batch_sizes:
        setting = Setting.of(model.device, model.dtype, batch_size, lookup, model.quant, invariant)
        print(f"\n{setting.hardware}, {setting.dtype}, batches of {batch_size}")
        plain, *_ = candidates = tuner.candidates(batch_size)
        best = max(candidates, key=lambda candidate: candidate.rate)
        _print(candidates, best)
        measured = {"tokens_per_step": best.tokens_per_step, "step_seconds": best.step_seconds}
        measured["expected_speedup"] = best.rate / plain.rate
        with locked(folder, "tune", wait=True):  # another machine may be adding its own tree
            store_tuned(folder, Tuned(setting, *best.sizes, tuner.text_length, measured))
        metrics[f"nodes_at_{batch_size}"] = best.sizes[0]
        metrics[f"expected_speedup_at_{batch_size}"] = measured["expected_speedup"]
    print(f"tree=auto now takes its trees for this hardware from {folder / NAME}")
    return metrics


def _folder(source: str) -> Path:
    """The head's own folder, which may be inside its run's."""
    folder = Path(source).expanduser()
    folder = folder if (folder / "config.json").exists() else folder / "head"
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(
            f"Tuned trees are stored with the head, so copy {source} to a writable folder."
        )
    return folder


def _print(candidates: Sequence["Candidate"], best: "Candidate") -> None:
    print("nodes  width  depth  tokens per step  ms a step  expected speedup")
    plain = candidates[0]
    for candidate in sorted(candidates, key=lambda candidate: candidate.sizes):
        nodes, width, depth = candidate.sizes if candidate is not plain else ("plain", "", "")
        mark = "  best" if candidate is best else ""
        print(
            f"{nodes:>5}  {width:>5}  {depth:>5}  {candidate.tokens_per_step:15.2f}  "
            f"{1000 * candidate.step_seconds:9.2f}  {candidate.rate / plain.rate:16.2f}{mark}"
        )
