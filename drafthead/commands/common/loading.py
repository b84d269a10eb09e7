"""Loading the head, base model and decoder that a command's config names."""

import logging
from importlib.resources import files
from typing import TYPE_CHECKING

from omegaconf import OmegaConf

from drafthead.commands.common.config import Config
from drafthead.commands.common.folders import LATEST_HEAD
from drafthead.commands.common.in_memory import NOTHING, RECORDED, InMemory
from drafthead.errors import InputError

if TYPE_CHECKING:
    from drafthead.drafters.base import Drafter
    from drafthead.eval.evaluator import Evaluator
    from drafthead.loading import Decoder
    from drafthead.models.loading.pretrained import Pretrained

log = logging.getLogger(__name__)


def load_decoder(config: Config, evaluator: "Evaluator", held: InMemory = NOTHING) -> "Decoder":
    from transformers.utils.logging import disable_progress_bar

    from drafthead.loading import Decoder

    disable_progress_bar()
    head, base = load_head_and_model(config, evaluator, held)
    flags = {key: config[key] for key in ("allow_other_base", "lookup", "invariant")}
    flags["verifier"] = config.get("verifier")  # which a user's own YAML may lack
    if head is not None:
        head.check_base(base, config["allow_other_base"])  # before freezing relies on its sizes
        head = evaluator.frozen(head)
    decoder = Decoder(base, head, config["tree"], **flags)
    decoder.insist_on_drafts()
    return decoder


def load_head_and_model(
    config: Config, evaluator: "Evaluator", held: InMemory = NOTHING
) -> tuple["Drafter | None", "Pretrained"]:
    """The config's head and base model."""
    is_held = held.head is not None and config["head"] == RECORDED
    head = held.head if is_held else _load_head(config, evaluator)
    name = config["model"]["name"] if held.model is not None else _model_name(config, head)
    source = {"name": name, "device": config["device"]}
    if held.model is None and held.tokenizer is None:
        return head, evaluator.base(**config["model"] | source)
    base = held.base(config, name)
    return head, evaluator.base(base, **config["model"] | source)


def chosen_head(config: Config) -> tuple["Drafter | None", str]:
    """The config's head, and its base model's name. The config records the head's source."""
    head = _load_head(config, None)
    return head, _model_name(config, head)


def _load_head(config: Config, evaluator: "Evaluator | None") -> "Drafter | None":
    from drafthead.loading import load_head

    source = config["head"] = _head_source(config["head"])

    def load() -> "Drafter | None":
        return load_head(source, allow_code=config["allow_code"]) if source else None

    return evaluator.cached("head", (source, config["allow_code"]), load) if evaluator else load()


def _head_source(given: object) -> str | None:
    if given is not None:
        return None if str(given).lower() == "none" else str(given)
    if not LATEST_HEAD.exists():
        raise InputError(
            "No head has been trained here yet: train one, or pass head=DIR or head=none."
        )
    latest = LATEST_HEAD.read_text(encoding="utf-8").strip()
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
