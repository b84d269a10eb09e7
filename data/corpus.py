"""Training text as tokens: examples that are each a prompt and one answer."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from drafthead.errors import InputError
from drafthead.files import replacing
from drafthead.models.weights import read_file, write_file

FORMAT_VERSION = 1
Example = tuple[Sequence[int], Sequence[int]]  # a prompt and its answer


@dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray  # int32
    spans: np.ndarray  # [examples, 3]: in `tokens`, each one's start, its answer's start, its end
    sampled: int = 0  # so many of the last answers are not what greedy decoding would write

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
        """Examples to train on, and `held_out` unsampled others, always the same ones."""
        chosen = np.random.default_rng(0).permutation(len(self) - self.sampled)[:held_out]
        rest = Corpus(self.tokens, np.delete(self.spans, chosen, axis=0), self.sampled)
        return rest, Corpus(self.tokens, self.spans[chosen])

    def frequent_tokens(self, count: int, vocab_size: int) -> Tensor:
        """The ids of the answers' `count` commonest tokens, ascending.

        A tie goes to the lower id, which a BPE tokenizer gives to the commoner token.
        """
        answers = np.concatenate([self.tokens[start:end] for _, start, end in self.spans])
        ranked = np.argsort(-np.bincount(answers, minlength=vocab_size), kind="stable")
        return torch.from_numpy(np.sort(ranked[:count]))

    def save(self, path: Path) -> None:
        arrays = {"format_version": FORMAT_VERSION, **vars(self)}
        with replacing(path) as scratch:
            write_file(scratch, {name: torch.as_tensor(a) for name, a in arrays.items()})

    @classmethod
    def load(cls, path: Path) -> "Corpus":
        tensors = read_file(path)
        if (version := int(tensors.get("format_version", 0))) != FORMAT_VERSION:
            raise InputError(f"{path} is a token cache of the unknown format version {version}.")
        return cls(tensors["tokens"].numpy(), tensors["spans"].numpy(), int(tensors["sampled"]))
