"""Training text as tokens: examples that are each a prompt and one answer."""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from drafthead.data.tensor_file import read_versioned, write_versioned
from drafthead.errors import InputError
from drafthead.files import replacing

FORMAT_VERSION = 1
TENSORS = {"tokens": (torch.int32, 1), "spans": (torch.int64, 2), "sampled": (torch.int64, 0)}
Example = tuple[Sequence[int], Sequence[int]]  # a prompt and its answer


@dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray  # int32
    spans: np.ndarray  # [examples, 3]: offsets into `tokens` of the prompt, the answer and the end
    sampled: int = 0  # how many answers, at the end, were sampled and not decoded greedily

    @classmethod
    def of(cls, examples: Iterable[Example]) -> "Corpus":
        parts = [np.asarray(part, np.int32) for example in examples for part in example]
        edges = np.fromiter(itertools.accumulate(map(len, parts), initial=0), np.int64)
        tokens = np.concatenate([np.empty(0, np.int32), *parts])
        return cls(tokens, np.stack([edges[:-1:2], edges[1::2], edges[2::2]], axis=1))

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def lengths(self) -> np.ndarray:
        return self.spans[:, 2] - self.spans[:, 0]

    @property
    def answer_lengths(self) -> np.ndarray:
        return self.spans[:, 2] - self.spans[:, 1]

    def example(self, index: int) -> Example:
        start, answer, end = self.spans[index]
        return self.tokens[start:answer].tolist(), self.tokens[answer:end].tolist()

    def split(self, held_out: int) -> tuple["Corpus", "Corpus"]:
        """The training set, and a fixed validation set of `held_out` greedy examples."""
        chosen = np.random.default_rng(0).permutation(len(self) - self.sampled)[:held_out]
        rest = Corpus(self.tokens, np.delete(self.spans, chosen, axis=0), self.sampled)
        return rest, Corpus(self.tokens, self.spans[chosen])

    def frequent_tokens(self, count: int, vocab_size: int) -> Tensor:
        """The ids of the answers' `count` most frequent tokens, ascending.

        A tie goes to the lower id, which a BPE tokenizer gives to the more frequent token.
        """
        answers = np.concatenate([self.tokens[start:end] for _, start, end in self.spans])
        ranked = np.argsort(-np.bincount(answers, minlength=vocab_size), kind="stable")
        return torch.from_numpy(np.sort(ranked[:count]))

    def fingerprint(self) -> str:
        """Checkpoints record it."""
        digest = hashlib.sha256(np.ascontiguousarray(self.tokens).data)
        digest.update(self.spans.tobytes())
        return digest.hexdigest()[:16]

    def save(self, path: Path) -> None:
        tensors = {name: torch.as_tensor(array) for name, array in vars(self).items()}
        with replacing(path) as scratch:
            write_versioned(scratch, tensors, FORMAT_VERSION)

    @classmethod
    def load(cls, path: Path) -> "Corpus":
        # The first releases wrote no checksum.
        tensors = read_versioned(path, "token cache", FORMAT_VERSION, needs_checksum=False)
        found = {name: (tensor.dtype, tensor.ndim) for name, tensor in tensors.items()}
        if found == TENSORS:
            tokens, spans, sampled = (tensors[name].numpy() for name in TENSORS)
            gaps = np.diff(spans, prepend=0, append=len(tokens))
            in_range = tokens.min(initial=0) >= 0 and 0 <= sampled <= len(spans)
            if in_range and spans.shape[1] == 3 and (gaps >= 0).all():
                return cls(tokens, spans, int(sampled))
        raise InputError(f"{path} is damaged, or is not a token cache.")
