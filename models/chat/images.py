"""Image features by name, and prompts that hold them as `<image:NAME>`.

Image i is the token id `vocab_size + i`, once for each row of its features. So a prompt stays a
list of integers, which data, training and evaluation handle as they do any other.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from drafthead.errors import InputError
from drafthead.models.base import ModelSpec
from drafthead.models.chat.tokenizer import Chat
from drafthead.models.loading.weights import fingerprint, read_file

MARKER = re.compile(r"<image:([^<>]+)>")
ImageSource: TypeAlias = Mapping[str, Tensor] | str | os.PathLike[str]


class Images:
    """Features [T, H] for each image: begin marker, patches, end marker. They stay on the host."""

    def __init__(self, source: ImageSource, spec: ModelSpec) -> None:
        if isinstance(source, str | os.PathLike):
            source = read_file(Path(source).expanduser())
        if not isinstance(source, Mapping) or not all(isinstance(name, str) for name in source):
            raise InputError("images must be a safetensors file, or map names to tensors.")
        self.features = {name: _validate(name, source[name], spec) for name in sorted(source)}
        self.first_id = spec.vocab_size
        self._ids = {name: self.first_id + index for index, name in enumerate(self.features)}
        self._by_index = list(self.features.values())

    def token_ids(self, name: str) -> list[int]:
        if name not in self._ids:
            raise InputError(f"A prompt has <image:{name}>, but no image features have that name.")
        return [self._ids[name]] * len(self.features[name])

    def fill(self, embeddings: Tensor, tokens: Tensor) -> None:
        """Overwrite the image tokens' embeddings with their features. Synchronizes the device."""
        flat, start = embeddings.view(-1, embeddings.shape[-1]), 0
        ids, counts = tokens.flatten().cpu().unique_consecutive(return_counts=True)
        for token, count in zip(ids.tolist(), counts.tolist(), strict=True):
            if token >= self.first_id:
                features = self._by_index[token - self.first_id]
                if count % len(features):
                    raise InputError(f"A prompt holds only a part of the image with id {token}.")
                flat[start : start + count] = features.to(flat).repeat(count // len(features), 1)
            start += count


def _validate(name: str, features: object, spec: ModelSpec) -> Tensor:
    if isinstance(features, Tensor) and features.is_floating_point():
        rows = features.detach()[0] if features.shape[:-2] == torch.Size([1]) else features.detach()
        if rows.ndim == 2 and len(rows) >= 3 and rows.shape[1] == spec.hidden_size:
            return rows
    raise InputError(
        f"The features of the image {name!r} must be a floating-point tensor [rows, "
        f"{spec.hidden_size}], with a row for the begin marker, each patch and the end marker."
    )


class ImageChat(Chat):
    """Encodes each `<image:NAME>` in a prompt as that image's token ids."""

    def __init__(self, tokenizer: Any, stop_ids: Sequence[int], images: Images) -> None:
        super().__init__(tokenizer, stop_ids)
        self.images = images

    def encode_rendered(self, texts: Sequence[str], limit: int | None = None) -> list[list[int]]:
        parts = [MARKER.split(text) for text in texts]  # text, name, text, ...
        encoded = super().encode_rendered([first for first, *_ in parts], limit)
        for ids, (_, *rest) in zip(encoded, parts, strict=True):
            for name, text in zip(rest[::2], rest[1::2], strict=True):
                if limit is None or len(ids) < limit:
                    ids += self.images.token_ids(name) + self.encode_continuations([text], limit)[0]
        return encoded

    def fingerprint(self) -> str:
        features = self.images.features
        described = [super().fingerprint(), fingerprint(features), [*map(len, features.values())]]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]
