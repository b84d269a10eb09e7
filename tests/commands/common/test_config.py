from importlib import import_module

import pytest
import torch
from hydra.utils import get_class

from drafthead.commands import bench
from drafthead.commands.common.config import check_keys, for_hydra, settings_of
from drafthead.data.settings import DataSettings
from drafthead.decoding.trees import make_tree
from drafthead.drafters.base import Drafter
from drafthead.eval.live.exactness import VerifySettings
from drafthead.eval.prompts import BenchSettings
from drafthead.eval.tuning import TuneSettings
from drafthead.models import hardware
from drafthead.training.budget import with_budget
from drafthead.training.losses import LossSettings
from drafthead.training.optimizers import OptimizerSettings
from drafthead.training.settings import TrainSettings
from tests.helpers import ROOT, composed

SETTINGS = {
    "data": DataSettings,
    "train": TrainSettings,
    "loss": LossSettings,
    "optimizer": OptimizerSettings,
    "bench": BenchSettings,
}
CHOICES = sorted(f"{path.parent.name}={path.stem}" for path in ROOT.glob("configs/*/*.yaml"))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("choice", CHOICES)
def test_every_config_composes_into_valid_settings(monkeypatch, choice, device):
    device, group = torch.device(device), choice.partition("=")[0]
    monkeypatch.setattr(hardware, "pick_device", lambda _: device)  # a GPU's defaults, anywhere
    users = [
        name
        for name in ("train", "eval")
        if f"- {group}:" in (ROOT / f"configs/{name}.yaml").read_text()
    ]
    if group == "experiment":  # one that names a head measures it, and the others train one
        users = [
            "eval"
            if "\nhead:" in (ROOT / f"configs/{choice.replace('=', '/')}.yaml").read_text()
            else "train"
        ]
    if group == "shape":
        assert bench.checked(composed("speed", choice))["shape"]["hidden_size"] > 0
        return
    assert users, f"no command has the group {group}"
    for name in users:
        config = with_budget(composed(name, choice))
        for key in SETTINGS.keys() & config.keys():
            settings_of(SETTINGS[key], config, key)
        assert make_tree(config["tree"], device).nodes > 1
        check_keys(config, import_module(f"drafthead.commands.{name}").KEYS)
        if name == "train":
            for overrides in config["evals"].values():
                assert composed("eval", *map(for_hydra, overrides.split()))["head"] is None
            assert issubclass(get_class(config["drafter"]["_target_"]), Drafter)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("name", "own"), [("tune", TuneSettings), ("verify", VerifySettings)])
def test_tune_and_verify_compose_into_valid_settings(monkeypatch, name, own, device):
    monkeypatch.setattr(hardware, "pick_device", lambda _: torch.device(device))
    config = composed(name)
    assert config.keys() == set(import_module(f"drafthead.commands.{name}").KEYS)
    for key, cls in (SETTINGS | {name: own}).items():
        assert key not in config or settings_of(cls, config, key)


@pytest.mark.parametrize(
    ("typed", "stop"),
    [
        ("###", "###"),
        ("</s>", "</s>"),
        ("42", "42"),
        (r"\n\nQ: it's, a", "\n\nQ: it's, a"),
        (r'"\t"', "\t"),
        (r"['\n\n',END]", ["\n\n", "END"]),
        (r"\boxed", r"\boxed"),
        (r"\\text", r"\text"),
        ("null", None),
    ],
)
def test_a_stop_string_needs_no_quotes_and_may_have_line_breaks(typed, stop):
    assert composed("eval", for_hydra(f"stop={typed}"))["stop"] == stop


def test_a_sweep_of_instructions_mixes_flags_and_texts():
    typed = for_hydra("bench.instruction=false,true,{prompt} Be brief.", sweeping=True)
    assert typed == "bench.instruction=false,true,'{prompt} Be brief.'"
