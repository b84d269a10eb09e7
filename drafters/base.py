"""The drafter interface. Its methods are the same in training and in decoding."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from drafthead.drafters.calibration import UNCALIBRATED, Confidence
from drafthead.errors import require_count
from drafthead.kernels import ops
from drafthead.kernels.quantization import Quantized, Weight, quantize
from drafthead.models.base import BaseModel, ModelSpec
from drafthead.models.cache import MAX_DEPTH, KVCache

State = tuple[Tensor, ...]  # each [B, N, ...]: callers reorder the node axis, and know no more


class Sample(NamedTuple):
    """Some positions of the training text, in fp32, from which to choose starting weights."""

    features: Tensor  # [M, F]
    embeddings: Tensor  # [M, H]: of the tokens that follow


class Drafter(nn.Module, ABC):
    """Predicts the tokens that follow a root token from the base model's features before it.

    A subclass takes the base model's spec, then its options as keywords with JSON values, and
    passes them all on to this constructor: they are saved with the weights, to build it again.
    With the option `draft_vocab_size`, it drafts only that many of the commonest tokens.
    """

    layers: Sequence[int] = ()  # base layers whose inputs it reads, besides the final states
    max_depth: int | None = None
    usual_depth = 5  # of a default tree: about where one more depth stops paying for itself
    calibration: Sequence[Confidence] = (UNCALIBRATED,)  # by depth; training fits it
    tuned: Sequence[Any] = ()  # the trees that `drafthead tune` stored beside it
    is_frozen = False
    frozen_bias: Tensor | None = None  # of the logits; only `freeze` may set one
    _rounded: Mapping[int, Quantized] = {}  # by depth; see `drafting_output`
    token_ids: Tensor | None  # the draft vocabulary: the token that each output row stands for
    _history: Mapping[str, Any] | None = None  # what its config.json says of its training

    def __init__(self, base: ModelSpec, **options: Any):
        super().__init__()
        self.base, self.options = base, options
        if (draft_vocab_size := options.get("draft_vocab_size")) is not None:
            require_count("drafter.draft_vocab_size", draft_vocab_size)
        self.vocab_size = min(draft_vocab_size or base.vocab_size, base.vocab_size)
        is_subset = self.vocab_size < base.vocab_size
        ids = torch.empty(self.vocab_size, dtype=torch.int64) if is_subset else None
        if ids is not None and not ids.is_meta:  # where it would import SymPy, for half a second
            torch.arange(self.vocab_size, out=ids)
        self.register_buffer("token_ids", ids)

    @abstractmethod
    def begin(
        self, features: Tensor, next_embeddings: Tensor, positions: Tensor, cache: KVCache | None
    ) -> tuple[State, Any]:
        """A state for each of T verified positions, and a context that `step` gets unchanged.

        `next_embeddings` [B, T, H] are those of the tokens that follow the positions. In decoding
        the positions are new ones, which go into `cache` from slot `cache.lengths` on. In training
        there is no cache, and a row holds several sequences whose `positions` restart at 0.
        """

    @abstractmethod
    def step(
        self, state: State, embeddings: Tensor, depth: int, context: Any
    ) -> tuple[State, Tensor]:
        """Read the tokens [B, N, H] of nodes at `depth`: new states, and the vectors to project.

        Return a part of the state that does not change as it is, and it is not copied.
        """

    @abstractmethod
    def output(self, depth: int) -> Tensor:
        """The matrix that turns the vectors of nodes at `depth` into their children's logits."""

    def new_cache(self, batch: int, slots: int) -> KVCache | None:
        """Room for the verified text, if this drafter attends to it."""
        return None

    def attach(self, model: BaseModel) -> None:
        """Before any use, on the model's device: borrow weights of the base model, to share."""

    def initialize(self, model: BaseModel, sample: Sample) -> None:
        """Before training, with `token_ids` chosen and gradients off: set the starting weights."""

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, dtype: str | torch.dtype = "float32"
    ) -> None:
        """Write its config, weights and tuned trees, for `load_head`. Other files there stay."""
        from drafthead.drafters.storage.publishing import save_into

        save_into(self, folder, dtype)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        base_model: str | None = None,
        dtype: str | torch.dtype = "float32",
        private: bool | None = None,
        token: str | None = None,
    ) -> str:
        """Upload those files and a model card, and return the repository's address.

        `base_model` is the base model's Hub name, for a head that was trained on a local folder.
        """
        from drafthead.drafters.storage.publishing import push

        return push(self, repo_id, base_model, dtype, private, token)

    # The rest is not public.

    def freeze(self) -> None:
        """On a copy that will only decode, with gradients off: merge weights, to save launches."""

    @torch.no_grad()
    def for_decoding(self, model: BaseModel) -> "Drafter":
        """A frozen copy, with the model's device and dtype; or itself, if it is one already."""
        own = (self.output(0).device, self.output(0).dtype) if self.is_frozen else None
        if own == (model.device, model.dtype):
            return self
        head = copy.deepcopy(self).to(model.device, model.dtype).eval()
        if not head.is_frozen:
            head.attach(model)
            head.freeze()
            head.is_frozen = True
        on_kernels = model.device.type == "cuda" and ops.uses_triton(model.device)
        head._rounded = _in_int8(head) if on_kernels and model.dtype != torch.float32 else {}
        return head

    def drafting_output(self, depth: int) -> Weight:
        """`output` is most of what a depth reads, so the kernels read a half one in int8."""
        return self._rounded.get(depth) or self.output(depth)

    def confidence(self, depth: int) -> Confidence:
        return self.calibration[min(depth, len(self.calibration) - 1)]


def _in_int8(head: Drafter) -> dict[int, Quantized]:
    """By depth, with one copy of each matrix, and none of one that the head works out anew."""
    held = [*head.parameters(), *head.buffers(), *vars(head).values()]
    outputs = {}
    with suppress(Exception):  # an outside head may have fewer matrices, and name no max_depth
        for depth in range(head.max_depth or MAX_DEPTH):
            matrix = head.output(depth)
            if any(matrix is x for x in held):
                outputs[depth] = matrix
    rounded = {m: quantize(m.nan_to_num(0, 0, 0), "int8") for m in set(outputs.values())}
    return {depth: rounded[matrix] for depth, matrix in outputs.items()}


def reorder(state: State, nodes: Tensor) -> State:
    """The states of the nodes [B, M]."""
    return ops.gather_nodes(state, nodes) if state else state
