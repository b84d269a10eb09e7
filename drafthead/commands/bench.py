"""`drafthead bench`."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from drafthead.commands.common.config import (
    COMMON_KEYS,
    SAMPLING_KEYS,
    Config,
    Metrics,
    check_keys,
    model_options,
    sampling_of,
    settings_of,
)
from drafthead.commands.common.folders import output_folder
from drafthead.commands.common.launch import run
from drafthead.commands.common.loading import chosen_head
from drafthead.errors import InputError, require_count, require_flag
from drafthead.files import write_json
from drafthead.vllm_plugin import SUPPORTED, is_supported

if TYPE_CHECKING:
    from drafthead.drafters.base import Drafter
    from drafthead.eval.perf.timer import Row
    from drafthead.loading import Decoder
    from drafthead.models.native.model import NativeModel

FORMAT_VERSION = 1
PARTS = ("kernels", "step", "experts", "training", "peers", "batches", "startup", "vllm")
COUNTS = {"repeats": 1, "context": 1, "batch_size": 1, "train_tokens": 4, "train_length": 4}
COUNTS |= {"max_new_tokens": 2, "peer_prompts": 1, "fills": 1, "seed": 0}
LISTS = {"rows": 1, "batch_sizes": 1, "contexts": 0, "chain_lengths": 0}  # their least values
GROUPS = ("shape", "drafter", "loss", "optimizer", "bench")
FLAGS = ("allow_code", "allow_other_base")
OTHERS = ("parts", "lookup", "head", "peers", "assistant", *FLAGS)


def main() -> None:
    run("bench", job, config_name="speed")


def job(config: Config) -> Metrics:
    import torch
    from transformers.utils.logging import disable_progress_bar

    from drafthead.eval.perf.tables import as_json, print_rows
    from drafthead.models.hardware import describe

    disable_progress_bar()
    bench = Bench(checked(config))
    libraries = ["torch", "transformers"] + ["vllm"] * ("vllm" in config["parts"])
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "hardware": describe(bench.device),
        "dtype": str(bench.dtype).removeprefix("torch."),
        "versions": {name: version(name) for name in libraries},
        "config": config,
    }
    print(
        "{hardware}, {dtype}. A range is that of the repeats around their median.".format(**results)
    )
    with output_folder(config, "bench") as folder:
        path = folder / "bench.json"
        for part in config["parts"]:
            torch.manual_seed(config["seed"])
            rows = list(getattr(bench, part)())
            print_rows(part, rows)
            is_first = not results.keys() & set(PARTS)
            results[part] = as_json(rows)
            if part in ("peers", "batches", "vllm"):  # which render prompts
                results["template_date"] = bench.template_date
            # After each part, so that a later failure loses nothing.
            write_json(path, results, keep_earlier=is_first)
    print(f"The results are in {path}")
    return {}


def checked(config: Config) -> Config:
    from drafthead.eval.perf import shapes, throughput

    check_keys(config, (*COMMON_KEYS, *COUNTS, *LISTS, *GROUPS, *SAMPLING_KEYS, *OTHERS))
    sampling_of(config)
    check_keys(config["shape"], shapes.KEYS, "shape")
    for key, least in COUNTS.items():
        require_count(key, config[key], least)
    for key in (*LISTS, "parts", "peers"):  # a lone value needs no brackets
        config[key] = config[key] if isinstance(config[key], list) else [config[key]]
        if not config[key] and key != "peers":
            raise InputError(f"{key} is empty.")
    for key, least in LISTS.items():
        for value in config[key]:
            require_count(f"Each of {key}", value, least)
    for key, known in (("parts", PARTS), ("peers", tuple(throughput.PEERS))):
        if unknown := [value for value in config[key] if value not in known]:
            raise InputError(f"{key} takes {', '.join(known)}; not {unknown[0]!r}.")
    if "assisted" in config["peers"] and not config["assistant"]:
        raise InputError("The peer assisted needs assistant=, a smaller model with that tokenizer.")
    for flag in FLAGS:
        require_flag(flag, config[flag])
    if "vllm" in config["parts"]:
        _check_vllm(config)
    return config


def _check_vllm(config: Config) -> None:
    try:
        found = version("vllm")
    except PackageNotFoundError:
        found = "none"
    if not is_supported(found):
        raise InputError(f"parts=vllm needs vLLM {SUPPORTED}.x, and {found} is installed.")
    if config["model"].get("quant"):
        raise InputError("vLLM cannot run the weights of model.quant, so leave it unset.")


class Bench:
    """A method for each part. What several of them use is made once, when the first asks."""

    def __init__(self, config: Config) -> None:
        from drafthead.models.hardware import pick_device, pick_dtype

        self.config, self.device = config, pick_device(config["device"])
        self.sampling = sampling_of(config)
        self.dtype = pick_dtype(config["model"]["dtype"], self.device)

    def _get(self, *keys: str) -> list[Any]:
        return [self.config[key] for key in keys]

    @cached_property
    def model(self) -> "NativeModel":
        from drafthead.eval.perf.shapes import random_model

        quant = self.config["model"].get("quant")
        return random_model(self.config["shape"], self.dtype, self.device, quant)

    @cached_property
    def random_head(self) -> "Drafter":
        from drafthead.commands.train import make_head

        with self.device:
            return make_head(self.config["drafter"], self.model.spec)

    @cached_property
    def source(self) -> tuple["Drafter | None", dict[str, Any]]:
        """The head, and the settings of `Decoder.from_pretrained`, which name it by its path."""
        config = dict(self.config)  # bench.json keeps `head` as it was given
        head, name = chosen_head(config)
        keys = ("head", "device", "tree", "lookup", "allow_other_base")
        settings = {key: config[key] for key in keys} | model_options(config)
        return head, settings | {"name": name, "dtype": config["model"]["dtype"]}

    @cached_property
    def decoder(self) -> "Decoder":
        from drafthead.loading import Decoder

        head, named = self.source
        settings: dict[str, Any] = named | {"head": head}
        return Decoder.from_pretrained(**settings)

    @cached_property
    def template_date(self) -> str | None:
        return self.decoder.base.chat.template.date

    def _prompts(self, count: int | None, context: int = 0) -> list[list[int]]:
        """Every question of the file serves to lengthen them, whatever `bench.limit` is."""
        from dataclasses import replace

        from drafthead.eval.perf.throughput import lengthened
        from drafthead.eval.prompts import BenchSettings, QuestionSet, load_prompts, with_date

        settings = settings_of(BenchSettings, self.config, "bench")
        prompts = with_date(load_prompts(replace(settings, limit=None)), self.template_date)
        count = min(n for n in (count, settings.limit, len(prompts)) if n)
        asked = QuestionSet(self.decoder, prompts if context else prompts[:count], 0).first_turn
        if not context:
            return [question.ids for question in asked]
        texts = [question.prompt.messages[-1]["content"] for question in asked]
        return lengthened(self.decoder, texts, count, context)

    def kernels(self) -> Iterable["Row"]:
        from drafthead.eval.perf.kernels import time_kernels

        return time_kernels(self.model, *self._get("rows", "context", "repeats"))

    def step(self) -> Iterable["Row"]:
        from drafthead.eval.perf.steps import time_steps

        settings = self._get("tree", "lookup", "batch_size", "context", "repeats")
        return time_steps(self.model, self.random_head, *settings)

    def experts(self) -> Iterable["Row"]:
        from drafthead.eval.perf.steps import time_experts

        return time_experts(self.model, self.random_head, *self._get("rows", "context", "repeats"))

    def training(self) -> Iterable["Row"]:
        from drafthead.commands.train import record_what_runs
        from drafthead.training.benchmark import time_training
        from drafthead.training.budget import with_budget
        from drafthead.training.losses import LossSettings
        from drafthead.training.optimizers import OptimizerSettings

        loss = settings_of(LossSettings, self.config, "loss")
        optimizer = settings_of(OptimizerSettings, with_budget(self.config), "optimizer")
        record_what_runs(self.config, self.random_head)
        sizes = self._get("train_tokens", "train_length", "repeats")
        return time_training(self.model, self.random_head, loss, optimizer, *sizes)

    def peers(self) -> Iterable["Row"]:
        from drafthead.eval.perf.throughput import time_peers
        from drafthead.models.loading.pretrained import load_pretrained

        tokens, modes, name = self._get("max_new_tokens", "peers", "assistant")
        prompts = self._prompts(self.config["peer_prompts"])
        assistant = load_pretrained(name, self.dtype, self.device) if "assisted" in modes else None
        return time_peers(self.decoder, prompts, tokens, modes, assistant, self.sampling)

    def batches(self) -> Iterator["Row"]:
        from drafthead.eval.perf.throughput import time_batches

        tokens, sizes, fills = self._get("max_new_tokens", "batch_sizes", "fills")
        for context in self.config["contexts"]:
            prompts = self._prompts(None, context)
            yield from time_batches(
                self.decoder, prompts, tokens, sizes, context, fills, self.sampling
            )

    def startup(self) -> Iterable["Row"]:
        from drafthead.eval.perf.startup import time_startup

        _, settings = self.source
        return time_startup(settings)

    def vllm(self) -> Iterator["Row"]:
        from drafthead.eval.perf.vllm_peer import time_vllm
        from drafthead.export import vllm

        (head, _), base, configs = self.source, self.decoder.base, []
        if base.files and base.files.lora:
            raise InputError("vLLM cannot load a LoRA as a base model; name the merged checkpoint.")
        with TemporaryDirectory() as scratch:
            if head is not None:
                lengths = [vllm.chain_length(head, n or None) for n in self.config["chain_lengths"]]
                vllm.write_head(head, folder := Path(scratch), None, str(base.folder), lengths[0])
                configs = [vllm.speculative_config(head, folder, n) for n in dict.fromkeys(lengths)]
            tokens, sizes, fills = self._get("max_new_tokens", "batch_sizes", "fills")
            prompts = self._prompts(None)
            yield from time_vllm(
                self.decoder, prompts, tokens, sizes, fills, self.sampling, configs
            )
