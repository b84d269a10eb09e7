"""A training run's folder: its config, checkpoints, metrics and best head."""

import logging
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import yaml

from drafthead.drafters.base import Drafter
from drafthead.drafters.storage.saving import CONFIG, save_head
from drafthead.errors import InputError
from drafthead.eval.loggers import Logger
from drafthead.files import read_json_object, remove_partial, set_aside, write_text
from drafthead.models.loading.weights import WEIGHTS, read_weights
from drafthead.training.checkpoints import Checkpoint, Checkpoints, TrainState
from drafthead.training.resuming import check_same

log = logging.getLogger(__name__)

RUN_CONFIG = "config.yaml"


class RunFolder:
    """Only the main process may call its methods."""

    def __init__(
        self,
        path: Path,
        config: Mapping[str, Any] | None = None,
        logger: Logger | None = None,
        resume: bool = False,
    ) -> None:
        self.path, self.config, self.resume = path, config, resume
        self.logger = logger or Logger(path)
        self.head, self.checkpoints = path / "head", Checkpoints(path / "checkpoints")
        self.best: dict[str, Any] = {}  # the saved head's metrics, once that is this run's

    @cached_property
    def _checkpoint(self) -> Checkpoint | None:
        return self.checkpoints.load() if self.resume else None

    @property
    def resumed_corpus(self) -> str | None:
        """The fingerprint of the corpus that a resumed run has been training on."""
        return self._checkpoint.settings.get("data") if self._checkpoint else None

    def recorded(self, group: str) -> dict[str, Any]:
        """That group of a resumed run's config. Empty for a new run, or if the file is lost."""
        with suppress(OSError, yaml.YAMLError, LookupError, TypeError, ValueError):
            if self._checkpoint is not None:
                return dict(yaml.safe_load((self.path / RUN_CONFIG).read_bytes())[group])
        return {}

    def start(self, settings: Mapping[str, Any]) -> tuple[TrainState, Checkpoint | None]:
        """The state to start from, and its checkpoint if any. A refused resume changes no file."""
        checkpoint = self._checkpoint
        del self._checkpoint  # so that the caller can free it
        if checkpoint is None:
            if self.resume:
                log.warning("%s has no checkpoint, so the run starts at step 0.", self.path)
            state = TrainState(uuid.uuid4().hex[:12])
        else:
            check_same(checkpoint.settings, settings, self.path)
            state = checkpoint.state
            log.info("Resuming after step %d.", state.step)
            # The head may be newer than the checkpoint, so its own metrics are the ones to beat.
            self.best = self._saved_metrics(state.run)
        self.logger.start(state.run, "train", self.config or {}, state.step)
        for path in (self.head, self.logger.path, self.path / RUN_CONFIG):
            remove_partial(path)
        self.checkpoints.remove_partial()
        if checkpoint is None:
            set_aside(self.checkpoints.folder)
        if self.config is not None:
            self._write_config(self.config, resumed=checkpoint is not None)
        return state, checkpoint

    def _saved_metrics(self, run: str) -> dict[str, Any]:
        """The saved head's metrics, if that run saved it and it is intact."""
        with suppress(InputError):
            metrics = read_json_object(self.head / CONFIG).get("training")
            if isinstance(metrics, dict) and metrics.get("run") == run:
                read_weights(self.head)
                return {key: value for key, value in metrics.items() if key != "config"}
        return {}

    def _write_config(self, config: Mapping[str, Any], resumed: bool) -> None:
        path = self.path / RUN_CONFIG
        kept = {key: value for key, value in config.items() if key != "resume"}
        text = yaml.safe_dump(kept, allow_unicode=True, sort_keys=False)
        if not (resumed and path.exists() and path.read_text("utf-8", "replace") == text):
            write_text(path, text, keep_earlier=True)

    def save_if_best(self, head: Drafter, dtype: torch.dtype, metrics: Mapping[str, Any]) -> None:
        """Replace the saved head, unless it has more tokens per step."""
        if metrics["tokens_per_step"] < self.best.get("tokens_per_step", 0):
            return
        # Only this run's own two files may be deleted. Another run's head is renamed instead, and
        # so is one with tuned trees or the user's files, which stay with the weights they describe.
        is_own = bool(self.best) and {p.name for p in self.head.glob("*")} <= {CONFIG, WEIGHTS}
        record = {**metrics, "config": self.config}
        save_head(head, self.head, dtype, record, keep_earlier=not is_own)
        self.best = dict(metrics)
