"""The drafter interface. Its methods are the same in training and in decoding."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from drafthead.drafters.search import BeamSearch, Embed, Roots, State
from drafthead.drafters.storage.publishing import push, save_into
from drafthead.drafters.storage.saving import register_kind
from drafthead.errors import require_count
from drafthead.kernels import ops
from drafthead.kernels.quantization import Quantized, Weight, quantize
from drafthead.kernels.structs import UNCALIBRATED, Calibration, Gathered
from drafthead.models.base import BaseModel, ModelSpec, check_fits
from drafthead.models.cache import KVCache
from drafthead.models.layer_weights import LayerWeights
from drafthead.models.loading.pretrained import Pretrained
from drafthead.models.workload import Workload, cached_per_token

LAUNCHES_PER_MATRIX = 1.4  # its GEMM, and a share of the norms, RoPE and attention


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
    # If true, `begin` also gets the keywords `tokens` and `next_tokens`, and `step` gets `tokens`.
    uses_token_ids = False
    max_depth: int | None = None
    usual_depth = 5  # of a default tree: about where one more depth stops paying for itself
    calibration: Sequence[Calibration] = (UNCALIBRATED,)  # by depth; training fits it
    tuned: Sequence[Any] = ()  # the trees that `drafthead tune` stored beside it
    is_frozen = False
    is_stored = True  # whether it has a head's files, and so can be trained and tuned
    frozen_bias: Tensor | None = None  # of the logits; only `freeze` may set one
    _may_see_images = True  # whose ids lie past the vocabulary
    _int8_outputs: dict[Tensor, Quantized] | None = None  # see `for_drafting`
    _parameter_count = 0  # of a frozen copy
    token_ids: Tensor | None  # the draft vocabulary: the token that each output row stands for
    _history: Mapping[str, Any] | None = None  # what its config.json says of its training

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        calls_step = cls.propose_candidates is Drafter.propose_candidates
        calls_step |= cls.unroll_for_training is Drafter.unroll_for_training
        if cls.step is Drafter.step and not calls_step:
            cls.step = None  # type: ignore[assignment, method-assign]  # and so not abstract
        if cls.is_stored:
            register_kind(cls)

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
        there is no cache, and the sequences are packed: `positions` restart at 0 with each.
        """

    @abstractmethod
    def step(
        self, state: State, embeddings: Tensor, depth: int, context: Any
    ) -> tuple[State, Tensor]:
        """From the embeddings [B, N, H] of nodes at `depth`: new states, and vectors to project.

        A part of the state that is returned unchanged is not copied. A drafter that overrides both
        `propose_candidates` and `unroll_for_training` needs no `step`.
        """

    @abstractmethod
    def output(self, depth: int) -> Tensor:
        """The matrix that turns the vectors of nodes at `depth` into their children's logits."""

    def propose_candidates(self, embed: Embed, roots: Roots, search: BeamSearch) -> None:
        """Decoding: call `search.extend` once for each of `search.depth` depths."""
        state, vectors = roots.state, None
        reorder: Any = search.reorder
        table = _table_of(embed) if self._takes_gathered else None
        if table is not None and roots.tokens.shape[1] == 1:
            tables = table.expand(len(roots.tokens), -1, -1)
            reorder, embed = search.reorder_lazily, cast(Embed, partial(Gathered, tables))
        for depth in range(search.depth):
            if not search.goes_on(state, vectors):
                break
            if depth:
                state = reorder(state)
            state, vectors = call_step(self, embed, state, search.tokens, depth, roots.context)
            search.extend(*search.top_tokens(vectors))

    def unroll_for_training(self, embed: Embed, roots: Roots, tokens: Tensor) -> Iterator[Tensor]:
        """Training: for each depth d, the vectors [B, R, E] that predict the token after d.

        `tokens` [B, R, depth] holds each root, then the true tokens that follow it.
        """
        state = roots.state
        for depth, true_tokens in enumerate(tokens.unbind(2)):
            state, vectors = call_step(self, embed, state, true_tokens, depth, roots.context)
            yield vectors

    def new_cache(self, batch: int, slots: int) -> KVCache | None:
        """A KV cache for the verified text, if this drafter attends to it."""
        return None

    def attach(self, model: BaseModel) -> None:
        """Before any use, on the model's device: borrow weights of the base model, to share."""

    def initialize(self, model: BaseModel, sample: Sample) -> None:
        """Before training, with `token_ids` chosen and gradients off: set the starting weights."""

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, dtype: str | torch.dtype = "float32"
    ) -> None:
        """Write its config, weights and tuned trees, for `load_head`. Other files there stay."""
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
        return push(self, repo_id, base_model, dtype, private, token)

    # The rest is not public.

    def count_parameters(self) -> int:
        """As it was before it was frozen, which merges some."""
        return self._parameter_count or sum(weight.numel() for weight in self.parameters())

    @property
    def can_stop_early(self) -> bool:
        """Whether it drafts a depth at a time, by `step`."""
        return type(self).propose_candidates is Drafter.propose_candidates

    @property
    def _takes_gathered(self) -> bool:
        """Whether only `norm_concat` reads `step`'s embeddings, and the state that it changes.

        That op then gathers them too, which saves two launches at each depth.
        """
        return False

    def spare_slots(self, width: int, depth: int) -> int:
        """The slots of its cache, past the longest text, that a search of this size writes."""
        return 0

    def values_per_root(self, width: int) -> int:
        """The size of a search's largest tensor, by which replay limits its roots."""
        return width * self.vocab_size

    def like(self) -> Tensor:
        """A tensor with its device and dtype."""
        return self.output(0)

    def workloads(self, depth_share: float = 0.6) -> tuple[Workload, Workload]:
        """Of a frozen head: what it runs once in a step, and what at each depth.

        Each depth reads about `depth_share` of its matrices, and none of its tables of tokens.
        """
        tables = self.vocabulary_weights(self.max_depth or 1)
        tables |= {part.weight for part in self.modules() if isinstance(part, nn.Embedding)}
        sizes = [w.numel() for w in self.parameters() if w.ndim == 2 and w not in tables]
        once, each = (
            Workload(LAUNCHES_PER_MATRIX * len(sizes) * x, LayerWeights(round(sum(sizes) * x)))
            for x in (1 - depth_share, depth_share)
        )
        output = self.output(0)
        read = output.numel() / (1 if self._int8_outputs is None else output.itemsize)
        cached = cached_per_token(self.new_cache, output.dtype)
        return once, replace(each, output=read, cached=cached)

    def check_base(self, base: Pretrained, allow_other_base: bool) -> None:
        check_fits(self.base, base.model.spec, allow_other_base)

    def freeze(self) -> None:
        """On a copy that will only decode, with gradients off: merge weights, to save launches."""

    @torch.no_grad()
    def for_decoding(self, model: BaseModel) -> "Drafter":
        """A frozen copy, with the model's device and dtype; or itself, if it is one already."""
        own = (self.like().device, self.like().dtype) if self.is_frozen else None
        if own == (model.device, model.dtype):
            return self
        head = copy.deepcopy(self).to(model.device, model.dtype).eval()
        if not head.is_frozen:
            head._parameter_count = self.count_parameters()
            head.attach(model)
            head.freeze()
            head.is_frozen = True
        head._quantize_outputs_for(model)
        head._may_see_images = model.image_count > 0
        return head

    def _quantize_outputs_for(self, model: BaseModel) -> None:
        on_kernels = model.device.type == "cuda" and ops.uses_triton(model.device)
        self._int8_outputs = {} if on_kernels and model.dtype != torch.float32 else None

    def calibration_at(self, depth: int) -> Calibration:
        return self.calibration[min(depth, len(self.calibration) - 1)]

    def drafted_logits(self, embed: Embed, roots: Roots, tokens: Tensor) -> Iterator[Tensor]:
        """For each depth, the logits [B, R, V] by which it drafts after `tokens`, uncalibrated."""
        unrolled = self.unroll_for_training(embed, roots, tokens)
        return (vectors @ self.output(depth).T for depth, vectors in enumerate(unrolled))

    def vocabulary_weights(self, depth: int) -> set[Tensor]:
        """The matrices with a row for each token, which Muon leaves to AdamW."""
        return {self.output(d) for d in range(depth)}

    def drafting_output(self, depth: int) -> Weight:
        return self.for_drafting(self.output(depth))

    def for_drafting(self, matrix: Tensor) -> Weight:
        """`output` is most of what a depth reads, so the kernels read a half-precision one in int8.

        It is quantized on first use, once for each matrix, unless the head computes it anew.
        """
        if (quantized := self._int8_outputs) is None:
            return matrix
        stored = (*self.parameters(), *self.buffers(), *vars(self).values())
        if matrix not in quantized and any(matrix is x for x in stored):
            quantized[matrix] = quantize(matrix.nan_to_num(0, 0, 0), "int8")
        return quantized.get(matrix, matrix)


def call_begin(
    head: Drafter,
    embed: Embed,
    features: Tensor,
    tokens: Tensor | None,  # needed only by a head that uses token ids
    next_tokens: Tensor,
    positions: Tensor,
    cache: KVCache | None = None,
) -> tuple[State, Any]:
    ids = _token_ids(head, tokens=tokens, next_tokens=next_tokens)
    return head.begin(features, embed(next_tokens), positions, cache, **ids)


def call_step(
    head: Drafter, embed: Embed, state: State, tokens: Tensor, depth: int, context: Any
) -> tuple[State, Tensor]:
    return head.step(state, embed(tokens), depth, context, **_token_ids(head, tokens=tokens))


def _table_of(embed: Embed) -> Tensor | None:
    """The table whose rows it gives, if it is a model's own `embed` and no wrapper of that."""
    model = getattr(embed, "__self__", None)
    return model.embedding_table if isinstance(model, BaseModel) and embed == model.embed else None


def _token_ids(head: Drafter, **ids: Any) -> dict[str, Tensor]:
    """The keywords for a head that asks for them. An image's id, past the vocabulary, becomes 0."""
    if not head.uses_token_ids:
        return {}
    if not head._may_see_images:
        return ids
    return {name: x.where(x < head.base.vocab_size, 0) for name, x in ids.items()}
