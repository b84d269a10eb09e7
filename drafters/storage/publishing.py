"""Sharing a head: its files in a folder of the user's, or on the Hub with a model card."""

import json
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import yaml

from drafthead.drafters.storage import tuned_trees
from drafthead.drafters.storage.saving import BUILT_IN, CONFIG, Storable, kind_of, save_head
from drafthead.errors import InputError, first_line
from drafthead.files import (
    make_folder,
    read_json_object,
    set_aside,
    write_json,
    write_text,
    writing,
)
from drafthead.models.hardware import named_dtype
from drafthead.models.loading.weights import WEIGHTS

SHARED_SETTINGS = ("seed", "drafter", "loss", "optimizer", "train")  # the others hold local paths


def save_into(head: Storable, folder: str | os.PathLike[str], dtype: str | torch.dtype) -> None:
    """Replace the files of an earlier head, and touch no other."""
    folder = Path(folder).expanduser()
    config = folder / CONFIG
    if (config.exists() or (folder / WEIGHTS).exists()) and not (
        config.exists() and {"format_version", "kind"} <= read_json_object(config).keys()
    ):
        raise InputError(f"{folder} holds another model's files, so save the head elsewhere.")
    make_folder(folder)
    with writing(folder), tempfile.TemporaryDirectory(".partial", ".head.", folder) as scratch:
        _save(head, whole := Path(scratch, "head"), dtype, head._history)
        if not _has_same_trees(folder, head):  # they were tuned for the head that is replaced
            set_aside(folder / tuned_trees.NAME)
        for path in list(whole.iterdir()):
            path.replace(folder / path.name)


def _save(
    head: Storable, folder: Path, dtype: str | torch.dtype, history: Mapping[str, Any] | None
) -> None:
    save_head(head, folder, named_dtype(dtype), history)
    if head.tuned:
        tuned_trees.write_tuned(folder, head.tuned)


def _has_same_trees(folder: Path, head: Storable) -> bool:
    try:
        return tuned_trees.read_tuned(folder) == list(head.tuned)
    except InputError:
        return False


def push(
    head: Storable,
    repo_id: str,
    base_model: str | None,
    dtype: str | torch.dtype,
    private: bool | None,
    token: str | None,
) -> str:
    from huggingface_hub import HfApi, errors

    base_model = base_model or head.base.name
    if not (isinstance(base_model, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", base_model)):
        raise InputError(
            f"Others cannot find the base model as {base_model!r}; pass its Hub name as base_model."
        )
    history = dict(head._history or {})
    if isinstance(settings := history.pop("config", None), Mapping):
        history["config"] = {key: settings[key] for key in SHARED_SETTINGS if key in settings}
    with tempfile.TemporaryDirectory() as scratch:
        _save(head, folder := Path(scratch, "head"), dtype, history or None)
        base = asdict(head.base) | {"name": base_model}
        write_json(folder / CONFIG, read_json_object(folder / CONFIG) | {"base": base})
        api = HfApi(token=token)
        try:
            made = api.create_repo(repo_id, private=private, exist_ok=True)
            write_text(folder / "README.md", model_card(head, made.repo_id, base_model))
            api.upload_folder(
                repo_id=made.repo_id,
                folder_path=folder,
                commit_message="Upload a draft head",
                delete_patterns=tuned_trees.NAME,  # an earlier head's, if this one brings none
            )
        except (OSError, ValueError, errors.HTTPError) as error:  # type: ignore[attr-defined]
            raise InputError(f"Cannot push the head to {repo_id}: {first_line(error)}.") from error
    return str(made)


def model_card(head: Storable, repo_id: str, base_model: str) -> str:
    kind, history = kind_of(head), head._history or {}
    outside = kind not in BUILT_IN
    tags = ["speculative-decoding", "draft-head"]
    about = {"library_name": "drafthead", "base_model": base_model, "tags": tags}
    facts: dict[str, Any] = {
        "drafter": kind,
        "parameters": sum(p.numel() for p in head.parameters()),
        **head.options,
    }
    card = f"""---
{yaml.safe_dump(about, sort_keys=False)}---

# A draft head for `{base_model}`

It drafts tokens for speculative decoding, and the base model verifies them. It writes no text of
its own, and fits only the weights that it was trained against.

```python
import drafthead

head = drafthead.load_head("{repo_id}"{", allow_code=True" * outside})
decoder = drafthead.Decoder.from_pretrained("{base_model}", head=head)
print(decoder.generate("Why is the sky blue?").text)
```
"""
    if outside:
        card += f"\nThe code of `{kind}` is not in this repository, and must be importable.\n"
    card += f"\n## The head\n\n{_block(facts)}"
    measured = ("tokens_per_step", "acceptance_by_depth", "tree", "step", "tokens", "hardware")
    if figures := {key: history[key] for key in measured if key in history}:
        card += "\n## Training\n\nThe figures of the run's best check, on its held-out text. They "
        card += f"are not a benchmark or a speedup; `drafthead eval head={repo_id}` measures one."
        card += f"\n\n{_block(figures)}"
    return card


def _block(values: Mapping[str, Any]) -> str:
    """An indented code block, which nothing in a value can end."""
    rounded = json.loads(json.dumps(values), parse_float=lambda text: float(f"{float(text):.4g}"))
    return "".join(f"    {key}: {json.dumps(value)}\n" for key, value in rounded.items())
