"""What a run keeps in its folder: its settings, checkpoints, figures and best head."""

import logging
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml

from drafthead.drafters.base import Drafter
from drafthead.drafters.storage.saving import CONFIG, save_head
from drafthead.errors import InputError
from drafthead.eval.loggers import Logger
from drafthead.files import read_json_object, remove_partial, set_aside, write_text
from drafthead.models.loading.weights import read_weights
from drafthead.training.checkpoints import Checkpoint, Checkpoints, Position
from drafthead.training.resuming import check_same

log = logging.getLogger(__name__)

SETTINGS = "config.yaml"  # a record for people, which nothing reads back


class Output:
    """Only the main process may call its methods."""

    def __init__(
        self,
        folder: Path,
        config: Mapping[str, Any] | None = None,
        logger: Logger | None = None,
        resume: bool = False,
    ) -> None:
        self.folder, self.config, self.resume = folder, config, resume
        self.logger = logger or Logger(folder)
        self.head, self.checkpoints = folder / "head", Checkpoints(folder / "checkpoints")
        self.best: dict[str, Any] = {}  # the saved head's figures, once that is this run's

    def start(self, settings: Mapping[str, Any]) -> tuple[Position, Checkpoint | None]:
        """Where the run stands, and the checkpoint that says so. A refusal changes no file."""
        checkpoint = self.checkpoints.load() if self.resume else None
        if checkpoint is None:
            if self.resume:
                log.warning("%s has no checkpoint, so the run starts at step 0.", self.folder)
            position = Position(uuid.uuid4().hex[:12])
        else:
            check_same(checkpoint.settings, settings, self.folder)
            position = checkpoint.position
            log.info("Resuming after step %d.", position.step)
            # The head may be newer than the checkpoint, so its own figures are the ones to beat.
            self.best = self._figures_of(position.run)
        self.logger.start(position.run, "train", self.config or {}, position.step)
        for path in (self.head, self.logger.path, self.folder / SETTINGS):
            remove_partial(path)
        self.checkpoints.remove_partial()
        if checkpoint is None:
            set_aside(self.checkpoints.folder)
        if self.config is not None:
            self._write_config(self.config, resumed=checkpoint is not None)
        return position, checkpoint

    def _figures_of(self, run: str) -> dict[str, Any]:
        """Those of the saved head, if it is that run's and is whole."""
        with suppress(InputError):
            figures = read_json_object(self.head / CONFIG).get("training")
            if isinstance(figures, dict) and figures.get("run") == run:
                read_weights(self.head)
                return {key: value for key, value in figures.items() if key != "config"}
        return {}

    def _write_config(self, config: Mapping[str, Any], resumed: bool) -> None:
        path = self.folder / SETTINGS
        kept = {key: value for key, value in config.items() if key != "resume"}
        text = yaml.safe_dump(kept, allow_unicode=True, sort_keys=False)
        if not (resumed and path.exists() and path.read_text("utf-8", "replace") == text):
            write_text(path, text, keep_earlier=True)

    def offer(self, head: Drafter, dtype: torch.dtype, figures: Mapping[str, Any]) -> None:
        """Save the head if it is the best so far."""
        if figures["tokens_per_step"] >= self.best.get("tokens_per_step", 0):
            first = not self.best  # an earlier run's head is set aside, and this run's replaced
            save_head(head, self.head, dtype, {**figures, "config": self.config}, first)
            self.best = dict(figures)
