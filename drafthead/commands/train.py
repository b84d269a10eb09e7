"""`python train.py` and `drafthead train`."""

import inspect
import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hydra import compose
from hydra.errors import HydraException
from omegaconf import OmegaConf

from drafthead.commands import eval as eval_command
from drafthead.commands.common import (
    COMMON_KEYS,
    LATEST,
    Config,
    Figures,
    check_keys,
    output_dir,
    resolved,
    run,
    settings_of,
)
from drafthead.errors import InputError, first_line, require_count
from drafthead.files import write_text

if TYPE_CHECKING:
    from drafthead.drafters.base import Drafter
    from drafthead.models.base import ModelSpec

log = logging.getLogger(__name__)

KEYS = (*COMMON_KEYS, "drafter", "data", "train", "loss", "optimizer", "evals", "questions")


def main() -> None:
    run("train", job)


def job(config: Config) -> Figures:
    import torch  # here, like the rest, so that --help need not wait for it

    from drafthead.data.prepare import DataSettings, prepare_corpus
    from drafthead.decoding.trees import make_tree
    from drafthead.models.hardware import pick_device
    from drafthead.models.pretrained import load_pretrained
    from drafthead.training.loop import TrainSettings, train
    from drafthead.training.objective import LossSettings
    from drafthead.training.optimizers import OptimizerSettings

    check_keys(config, KEYS)
    evals = _eval_configs(config)
    data = settings_of(DataSettings, config, "data")
    settings = settings_of(TrainSettings, config, "train")
    loss = settings_of(LossSettings, config, "loss")
    optimizer = settings_of(OptimizerSettings, config, "optimizer")
    require_count("seed", seed := config["seed"], least=0, most=2**63 - 1)
    device = pick_device(config["device"])
    if data.path is not None:
        next(data.read())  # a missing or unreadable file fails before the model is fetched
    name = config["model"]["name"]
    base = load_pretrained(name and str(name), config["model"]["dtype"], device)
    torch.manual_seed(seed)
    head = make_head(config["drafter"], base.model.spec)
    tree = make_tree(config["tree"], device, head)
    folder = output_dir(config, "train")

    started = time.perf_counter()
    corpus = prepare_corpus(base, data)
    prepared = time.perf_counter()
    log.info(
        "Data: %s answers, %s answer tokens, in %.0f s. Head: %.1fM parameters.",
        f"{len(corpus):,}",
        f"{corpus.answer_lengths.sum():,}",
        prepared - started,
        sum(p.numel() for p in head.parameters()) / 1e6,
    )
    write_text(folder / "config.yaml", OmegaConf.to_yaml(config), keep_earlier=True)
    if data.path is not None and not data.regenerate:
        log.info("The checks draft your answers, not the model's; eval.py gives decoding's figure.")
    best = train(base.model, head, corpus, tree, settings, loss, optimizer, seed, folder, config)
    try:
        write_text(LATEST, str((folder / "head").resolve()))
    except InputError as error:  # the head is safe, so this is no failure
        log.warning("%s Pass head= to eval.", error)
    print(
        f"Trained in {time.perf_counter() - prepared:.0f} s. The best head, with "
        f"{best['tokens_per_step']:.2f} tokens per step on held-out text, is in {folder / 'head'}"
    )
    del base, head, corpus  # an evaluation loads its own
    figures = {"held_out_tokens_per_step": best["tokens_per_step"], "loss": best["loss"]}
    for name, evaluation in evals.items():
        print(f"\nEvaluation: {name}")
        measured = eval_command.job(evaluation | {"head": str(folder / "head")}, folder / name)
        figures |= {f"{name}_{key}": measured[key] for key in ("tokens_per_step", "speedup")}
    return figures


def _eval_configs(config: Config) -> dict[str, Config]:
    """The evaluations that follow training, composed and checked before it."""
    if not isinstance(config["evals"], Mapping):
        raise InputError(f"evals must map names to settings of eval.py, not {config['evals']!r}.")
    composed: dict[str, Config] = {}
    for name, overrides in config["evals"].items():
        if name == "head" or not str(name).isidentifier() or not isinstance(overrides, str | None):
            raise InputError(
                f"evals.{name} needs a plain name other than head, and a text of settings."
            )
        try:
            raw = compose("eval", [f"device='{config['device']}'", *(overrides or "").split()])
        except HydraException as error:
            raise InputError(f"evals.{name} is not valid: {first_line(error)}.") from error
        composed[name] = evaluation = resolved(raw)
        evaluation["allow_code"] = True  # the code that was just trained
        evaluation["model"]["dtype"] = config["model"]["dtype"]
        evaluation["bench"]["path"] = evaluation["bench"]["path"] or config["questions"]
        eval_command.check(evaluation)
    return composed


def make_head(config: Mapping[str, Any], base: "ModelSpec") -> "Drafter":
    from drafthead.drafters.storage import import_drafter

    options = dict(config)
    cls = import_drafter(str(options.pop("_target_", None)))
    try:
        inspect.signature(cls).bind(base, **options)
    except TypeError as error:
        raise InputError(f"The drafter's settings do not suit {cls.__name__}: {error}.") from error
    return cls(base, **options)
