"""The public ways to load a head and a decoder."""

import os
from collections.abc import Mapping
from typing import Any, Self

import torch

from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.trees import BestFirst, make_tree
from drafthead.decoding.verification.sampled_drafts import check_can_sample
from drafthead.decoding.verification.verifiers import VerifierSettings, make_verifier
from drafthead.drafters.base import Drafter
from drafthead.drafters.language_model import LanguageModelDrafter, is_language_model
from drafthead.drafters.storage import loading
from drafthead.drafters.storage.tuned_trees import damaged, read_tuned
from drafthead.errors import InputError, require_flag
from drafthead.export import apple, block_reader, mtp, specforge, speculators
from drafthead.files import read_json_object
from drafthead.models.chat.images import ImageSource
from drafthead.models.loading.files import ModelFiles
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.models.loading.resolve import LORA_CONFIG, canonical_name, find_folder
from drafthead.models.loading.tokenizer import has_tokenizer

# Other projects' heads: a test of config.json, and the reader. The first that matches is used.
LAYOUTS = (
    (apple.is_head, apple.read_head),
    (block_reader.is_head, block_reader.read_head),
    (speculators.is_head, speculators.read_head),
    (specforge.is_head, specforge.read_head),
)


def load_head(source: str | os.PathLike[str], *, allow_code: bool = False) -> Drafter:
    """A head, in our format or another project's, from its folder, its run's or a Hub name.

    Nothing is unpickled. A drafter defined outside this package is imported only with `allow_code`.
    """
    if isinstance(allow_code, str):  # "false" would be true
        require_flag("allow_code", allow_code)
    folder = find_folder(source, "head")
    if not (folder / loading.CONFIG).exists():
        if (folder / "head").is_dir():
            folder /= "head"
        elif (folder / LORA_CONFIG).exists():
            raise InputError(f"{source} is not a head but a LoRA, which can only be a base model.")
    config = read_json_object(folder / loading.CONFIG)
    if "format_version" in config:
        head = loading.read_head(folder, config, allow_code)
    elif read := next((read for claims, read in LAYOUTS if claims(config)), None):
        head = read(folder, config)
    elif mtp.is_checkpoint(config):
        head = mtp.read_head(ModelFiles(canonical_name(source), folder, config))
    elif is_language_model(config) and has_tokenizer(folder):  # an EAGLE-1 or -2 head has none
        return LanguageModelDrafter(canonical_name(source))
    else:
        raise InputError(
            f"{source} is not a head in a layout that drafthead reads, nor a text-only language "
            "model with its tokenizer."
        )
    head.tuned = read_tuned(folder)
    try:
        for tuned in head.tuned:  # a tree past the limits is refused now, and by its file's name
            BestFirst(tuned.nodes, tuned.width, tuned.depth)
    except InputError as error:
        raise damaged(folder, error) from error
    return head


class Decoder(TreeDecoder):
    """Speculative decoding whose output, by default, is that of plain decoding. See `generate`."""

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str] | torch.nn.Module,
        *,
        head: Drafter | str | os.PathLike[str] | None = None,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        tree: Mapping[str, Any] | None = None,
        lookup: bool = False,
        allow_other_base: bool = False,
        invariant: bool = False,
        verifier: VerifierSettings = None,
        quant: str | None = None,
        tokenizer: Any = None,
        images: ImageSource | None = None,
        device_map: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        """Load the base model `name`, a folder, a Hub name, or a model of transformers or peft.

        With no head, decoding is plain. The last five options are in docs/models.md.
        `lookup` also drafts what followed earlier occurrences of the latest tokens.
        `allow_other_base` lets a head run on other weights of the same sizes, such as a fine-tune.
        With `invariant`, the output is the same for any head, tree and batch in half precision too.
        `verifier` is the acceptance rule: "exact", "rejection", "typical" or a `Verifier`.
        """
        verifier = make_verifier(verifier)  # a bad one, or a bad tree, fails before any loading
        check_can_sample(make_tree(tree, torch.device("cpu"), lookup=lookup), verifier)
        if isinstance(head, str | os.PathLike):
            head = load_head(head)
        options: Any = {"quant": quant, "tokenizer": tokenizer, "device_map": device_map}
        options["chat_template_kwargs"] = chat_template_kwargs
        base = load_pretrained(name, dtype, device, images=images, **options)
        return cls(base, head, tree, allow_other_base, lookup, invariant, verifier)
