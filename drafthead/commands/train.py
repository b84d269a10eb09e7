"""`python train.py` and `drafthead train`."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hydra import compose
from hydra.core.hydra_config import HydraConfig

from drafthead.classes import TARGET, construct, path_of
from drafthead.commands import eval as eval_command
from drafthead.commands.common.config import (
    COMMON_KEYS,
    Config,
    Metrics,
    check_keys,
    for_hydra,
    model_options,
    resolved,
    settings_of,
)
from drafthead.commands.common.folders import LATEST_HEAD, output_folder, refuse_if_locked
from drafthead.commands.common.in_memory import NOTHING, InMemory
from drafthead.commands.common.launch import run
from drafthead.commands.common.override_errors import HYDRA_ERRORS
from drafthead.errors import InputError, first_line, require_count, require_flag
from drafthead.eval.report.sweep import under_name
from drafthead.files import write_text

if TYPE_CHECKING:
    from drafthead.data.corpus import Corpus
    from drafthead.data.settings import DataSettings
    from drafthead.drafters.base import Drafter
    from drafthead.models.base import ModelSpec
    from drafthead.models.distributed import Processes
    from drafthead.models.loading.pretrained import Pretrained
    from drafthead.training.budget import Budget
    from drafthead.training.run_folder import RunFolder

log = logging.getLogger(__name__)

GROUPS = ("drafter", "data", "train", "loss", "optimizer", "logger")
FLAGS = ("resume", "allow_code", "allow_other_base")
KEYS = (*COMMON_KEYS, *GROUPS, *FLAGS, "init_head", "evals", "questions")


def main() -> None:
    run("train", job)


def job(config: Config, held: InMemory = NOTHING) -> Metrics:
    from drafthead.eval.loggers import LoggerSettings, check_installed, make_logger
    from drafthead.models.distributed import launched
    from drafthead.training.run_folder import RunFolder

    check_keys(config, KEYS)
    config.setdefault("resume", False)  # a run's config.yaml leaves it out
    for flag in FLAGS:
        require_flag(flag, config[flag])
    evals = _eval_configs(config)
    check_installed(logger_settings := settings_of(LoggerSettings, config, "logger"))
    with ExitStack() as stack:

        def open_folder(processes: "Processes") -> "RunFolder":
            path = processes.on_main(lambda: stack.enter_context(output_folder(config, "train")))
            logger = stack.enter_context(make_logger(logger_settings, path))
            return RunFolder(path, config, logger, config["resume"])

        with launched(config["device"]) as processes:
            if not processes.is_main:
                logging.getLogger("drafthead").setLevel(logging.ERROR)
            processes.on_main(lambda: refuse_if_locked(config, "train"))
            folder, parameters = _train(config, held, processes, open_folder)
        return (
            _finish(folder, evals, held) | {"head_parameters": parameters}
            if processes.is_main
            else {}
        )


def _train(
    config: Config,
    held: InMemory,
    processes: "Processes",
    open_folder: Callable[["Processes"], "RunFolder"],
) -> tuple["RunFolder", int]:
    """The run's folder, and how many parameters its head has."""
    import torch  # here, like the rest, so that --help need not wait for it

    from drafthead.data.settings import DataSettings
    from drafthead.decoding.trees import make_tree
    from drafthead.eval.report.terminal import chain_remark
    from drafthead.loading import load_head
    from drafthead.models.hardware import pick_device
    from drafthead.training.budget import with_budget
    from drafthead.training.estimate import estimate
    from drafthead.training.losses import LossSettings
    from drafthead.training.optimizers import OptimizerSettings
    from drafthead.training.settings import TrainSettings
    from drafthead.training.trainer import Trainer

    def read(config: Config) -> tuple[DataSettings, TrainSettings, OptimizerSettings]:
        return (
            settings_of(DataSettings, config, "data"),
            settings_of(TrainSettings, config, "train"),
            settings_of(OptimizerSettings, config, "optimizer"),
        )

    data, *_ = read(with_budget(config))  # so that a mistake shows before the model is loaded
    loss = settings_of(LossSettings, config, "loss")
    require_count("seed", seed := config["seed"], least=0, most=2**63 - 1)
    device = pick_device(config["device"])
    make_tree(config["tree"], device)
    data.check_source()
    name, init_head = config["model"]["name"], None
    if config["init_head"] is not None:
        init_head = held.head or load_head(
            str(config["init_head"]), allow_code=config["allow_code"]
        )
        if init_head.is_frozen:
            raise InputError("A Decoder's head is frozen, so fine-tune the one that it was given.")
        if not init_head.is_stored:
            raise InputError(f"init_head must be a head, and {config['init_head']} is a model.")
        config["drafter"] = _drafter_config(init_head, config["drafter"])
        if held.model is None:
            name = config["model"]["name"] = name or init_head.base.name
    base = held.base(config, name)
    torch.manual_seed(seed)
    spec = base.model.spec.with_layer_of(init_head.base) if init_head else base.model.spec
    head = make_head(config["drafter"], spec)
    if init_head is not None:
        _take_weights(head, init_head, config)
        head.to(base.model.device).attach(base.model)  # drops a copy of the model's embedding
    loss.build()._check_drafter(base.model, head)
    tree = make_tree(config["tree"], device, head)
    folder = open_folder(processes)
    if _predates(recorded := processes.on_main(lambda: folder.recorded("drafter")), config):
        log.info("The drafter has new options since this run began, so the run keeps its own.")
        asked = {k: v for k, v in config["drafter"].items() if k in _drafter_overrides()}
        config["drafter"] = recorded | asked  # so that asking for another head is still refused
        head = make_head(config["drafter"], spec)
    config |= with_budget(config, processes.on_main(lambda: _budget(base, data, folder)))
    data, settings, optimizer = read(config)
    record_what_runs(config, head)
    if processes.is_main and folder.resumed_corpus is None:
        print(estimate(base, head, data, settings, loss, processes.count), flush=True)

    started = time.perf_counter()
    corpus = _prepare_data(config, base, data, folder, processes)
    prepared, parameters = time.perf_counter(), head.count_parameters()
    log.info(
        "Data: %s answers, %s answer tokens, in %.0f s. Head: %.1fM parameters.",
        f"{len(corpus):,}",
        f"{corpus.answer_lengths.sum():,}",
        prepared - started,
        parameters / 1e6,
    )
    if not data.is_generated:
        log.info("Validation drafts your answers, not the model's; eval.py measures decoding.")
    parts = (base.model, head, corpus, tree, settings, loss, optimizer, seed, folder)
    best = Trainer(*parts, fine_tune=init_head is not None, processes=processes).train()
    if processes.is_main:
        print(
            f"Trained in {time.perf_counter() - prepared:.0f} s. The best head, with "
            f"{best['tokens_per_step']:.2f} tokens per step on held-out text, is in {folder.head}"
        )
        if "best_chain_length" in best:  # a resumed run's head may be of an earlier release
            print(chain_remark(best))
    return folder, parameters


def _predates(recorded: Config, config: Config) -> bool:
    """Whether a resumed run recorded the same drafter, but lacks some of today's options."""
    drafter = config["drafter"]
    return recorded.get(TARGET) == drafter.get(TARGET) and bool(drafter.keys() - recorded.keys())


def _budget(base: "Pretrained", data: "DataSettings", folder: "RunFolder") -> "Budget":
    """That of the model's size, unless a resumed run has recorded another."""
    from drafthead.data.token_cache import cache_paths
    from drafthead.training import budget

    recorded = {key: folder.recorded(group).get(key) for key, group in budget.GROUPS.items()}
    known = {key: value for key, value in recorded.items() if value is not None}
    # A run that stopped while it wrote data has recorded nothing. Earlier releases gave every model
    # the smallest ones' count, which `data` has here.
    journals = cache_paths(base, data).journals if folder.resume and data.path is None else []
    if any(journal.exists() for journal in journals):
        known.setdefault("conversations", data.conversations)
    return budget.budget_for(base.model.spec, base.chat, data)._replace(**known)


def _prepare_data(
    config: Config,
    base: "Pretrained",
    data: "DataSettings",
    folder: "RunFolder",
    processes: "Processes",
) -> "Corpus":
    """A resumed run keeps its reasoning budget, its template's date and its token cache."""
    from drafthead.data.prepare import corpus_date, prepare_corpus
    from drafthead.models.chat.template import DATE_KEY

    resumed, recorded_model, recorded_data = processes.on_main(
        lambda: (folder.resumed_corpus, folder.recorded("model"), folder.recorded("data"))
    )
    if recorded_data:  # older configs lack this key, and had no budget
        data = replace(data, reasoning_tokens=recorded_data.get("reasoning_tokens", 0))
        config["data"]["reasoning_tokens"] = data.reasoning_tokens

    kwargs = base.chat.template.kwargs
    if base.chat.template.date and not kwargs.get(DATE_KEY):
        date = (recorded_model.get("chat_template_kwargs") or {}).get(DATE_KEY)
        if not resumed:
            date = processes.on_main(lambda: corpus_date(base, data))
        if date:
            config["model"]["chat_template_kwargs"] = {**kwargs, DATE_KEY: date}
            base = base.with_template_kwargs({DATE_KEY: date})

    # The caches under older keys were made without these options, so they cannot serve them.
    has_options = kwargs or data.thinking_modes or data.encoding
    return prepare_corpus(base, data, processes, None if has_options else resumed)


def _finish(folder: "RunFolder", evals: Mapping[str, Config], held: InMemory) -> Metrics:
    try:
        write_text(LATEST_HEAD, str(folder.head.resolve()))
    except InputError as error:  # the head is safe, so this is no failure
        log.warning("%s Pass head= to eval.", error)
    folder.logger.log_head(folder.head)
    best, rows = folder.best, []
    metrics = {"held_out_tokens_per_step": best["tokens_per_step"], "loss": best["loss"]}
    for name, evaluation in evals.items():
        print(f"\nEvaluation: {name}")
        paths = {"head": str(folder.head), "output_dir": str(folder.path / name)}
        measured = eval_command.job(evaluation | paths, held=held)
        metrics |= under_name(name, measured)
        rows.append({"evaluation": name, **measured})
    if rows:
        folder.logger.log_table("evals", rows)
    return metrics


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
            words = [*map(for_hydra, (overrides or "").split())]
            raw = compose("eval", [f"device='{config['device']}'", *words])
        except HYDRA_ERRORS as error:
            raise InputError(f"evals.{name} is not valid: {first_line(error)}.") from error
        composed[name] = evaluation = resolved(raw)
        evaluation["allow_code"] = True  # the code that was just trained
        evaluation["model"]["dtype"] = config["model"]["dtype"]
        inherited = model_options(config)
        if any(word.lstrip("+").startswith("model.quant=") for word in words):  # null undoes it
            del inherited["quant"]
        for key, value in inherited.items():
            evaluation["model"][key] = evaluation["model"][key] or value
        evaluation["bench"]["path"] = evaluation["bench"]["path"] or config["questions"]
        eval_command.check(evaluation)
    return composed


def make_head(config: Mapping[str, Any], base: "ModelSpec") -> "Drafter":
    from drafthead.drafters.storage.loading import import_drafter

    options = dict(config)
    return construct(import_drafter(str(options.pop(TARGET, None))), "drafter", options, base)


def record_what_runs(config: Config, head: "Drafter") -> None:
    """Replace the settings that training would ignore, so that the recorded config is true."""
    if head.max_depth and config["loss"]["depth"] != head.max_depth:
        log.info("loss.depth is %d, since this drafter trains all its depths.", head.max_depth)
        config["loss"]["depth"] = head.max_depth
    for group in ("loss", "optimizer"):
        if config[group].get(TARGET) is not None:
            config[group]["kind"] = None
    if config["optimizer"]["kind"] != "muon" and config["optimizer"].get("adamw_lr") is not None:
        log.info("optimizer.adamw_lr is for Muon; any other optimizer uses optimizer.lr.")
        config["optimizer"]["adamw_lr"] = None


def _drafter_config(head: "Drafter", configured: Mapping[str, Any]) -> Config:
    """The settings that built the head. The command line must not ask for others."""
    own = {TARGET: path_of(type(head)), **head.options}
    for key, override in _drafter_overrides().items():
        if configured.get(key) != own.get(key):
            raise InputError(f"init_head decides the drafter, so leave out {override}.")
    return own


def _drafter_overrides() -> dict[str, str]:
    """The command line's words about the drafter, by the key that each sets."""
    found = {}
    for override in HydraConfig.get().overrides.task if HydraConfig.initialized() else ():
        group, _, key = override.lstrip("+~").partition("=")[0].partition(".")
        if group == "drafter":
            found[key or TARGET] = override
    return found


def _take_weights(head: "Drafter", init_head: "Drafter", config: Config) -> None:
    from drafthead.models.base import check_fits
    from drafthead.models.loading.weights import check_shapes

    try:
        check_fits(init_head.base, head.base, config["allow_other_base"])
    except InputError as error:
        own = " (model=of_head takes the head's own)" * (init_head.base.name is not None)
        raise InputError(f"{str(error).removesuffix('.')}{own}.") from error
    shapes = {name: tensor.shape for name, tensor in head.state_dict().items()}
    check_shapes(init_head.state_dict(), shapes, config["init_head"])
    head.load_state_dict(init_head.state_dict())
