"""A model, a tokenizer and a head that the caller of `train` or `evaluate` already holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from drafthead.commands.common.config import Config, model_options
from drafthead.errors import InputError

if TYPE_CHECKING:
    from drafthead.drafters.base import Drafter
    from drafthead.models.loading.pretrained import Pretrained

RECORDED = "<in memory>"  # what the config says in place of a path


@dataclass(frozen=True)
class InMemory:
    model: Any = None  # of transformers, or a `Decoder`
    tokenizer: Any = None
    head: "Drafter | None" = None

    @classmethod
    def split(cls, settings: Mapping[str, Any], head_key: str) -> tuple["InMemory", Config]:
        """The objects among a call's settings, and the settings with RECORDED in their places."""
        from torch.nn import Module
        from transformers import PreTrainedTokenizerBase

        from drafthead.decoding.decoder import TreeDecoder
        from drafthead.drafters.base import Drafter

        rest, model, tokenizer, head = dict(settings), None, None, None
        if isinstance(rest.get("drafter"), Drafter):
            raise InputError(f"drafter takes a name or a class, so pass this head as {head_key}.")
        if isinstance(rest.get(head_key), Drafter):
            head, rest[head_key] = rest[head_key], RECORDED
        if isinstance(rest.get("model"), Module | TreeDecoder):
            rest["model"] = {"name": rest["model"]}
        if isinstance(rest.get("model"), Mapping):
            group = rest["model"] = dict(rest["model"])
            if isinstance(group.get("name"), Module | TreeDecoder):
                model, group["name"] = group["name"], None
            if isinstance(group.get("tokenizer"), PreTrainedTokenizerBase):
                tokenizer, group["tokenizer"] = group["tokenizer"], RECORDED
        return cls(model, tokenizer, head), rest

    @property
    def device(self) -> str:
        """The model's, on which the config's defaults depend."""
        from drafthead.decoding.decoder import TreeDecoder
        from drafthead.models.hardware import device_of

        if isinstance(self.model, TreeDecoder):
            return str(self.model.base.model.device)
        return device_of(self.model)

    def base(self, config: Config, name: object) -> "Pretrained":
        """The model that the config names; or else the one in memory, or else `name`."""
        from drafthead.decoding.decoder import TreeDecoder
        from drafthead.models.hardware import named_dtype, pick_device
        from drafthead.models.loading.pretrained import load_pretrained

        group, options = config["model"], model_options(config)
        if self.tokenizer is not None and options["tokenizer"] == RECORDED:
            options["tokenizer"] = self.tokenizer
        if self.model is None or group["name"] is not None:
            source: Any = name and str(name)
            return load_pretrained(source, group["dtype"], config["device"], **options)
        if isinstance(self.model, TreeDecoder):
            base = self.model.base.with_template_kwargs(options.pop("chat_template_kwargs"))
            unmet = [f"model.{key}" for key, value in options.items() if value is not None]
            if group["dtype"] != "auto" and named_dtype(group["dtype"]) != base.model.dtype:
                unmet.append("model.dtype")
            if pick_device(config["device"]) != base.model.device:
                unmet.append("device")
            if unmet:
                raise InputError(f"The Decoder's model is loaded already, so leave out {unmet[0]}.")
        else:
            base = load_pretrained(self.model, group["dtype"], config["device"], **options)
        group |= {"name": base.model.spec.name, "quant": base.model.quant}
        return base


NOTHING = InMemory()
