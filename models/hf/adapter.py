"""Any causal model of transformers, run by its own code on our cache and our masks."""

import inspect
import itertools
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache

from drafthead.errors import InputError
from drafthead.kernels.structs import KVSpan
from drafthead.models.base import BaseModel, ModelSpec, Projection
from drafthead.models.cache import MAX_DEPTH, KVCache, pass_span, sliding_span
from drafthead.models.hf.attention import span_as_mask, using_kernel
from drafthead.models.hf.llama4 import temperature_at, tuned_layers
from drafthead.models.layer_weights import LayerWeights
from drafthead.models.loading.config import (
    CHUNKED,
    FULL,
    SLIDING,
    checked_layer_types,
    context_length,
)

CHUNK = 1024  # tokens in one pass, since the mask is quadratic in them
# Not cuDNN's, which builds a new plan for each length
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _CacheView(DynamicCache):
    """Our cache in transformers' interface: a pass writes `slots` [B, N], and reads `used`."""

    def __init__(self, data: Tensor, slots: Tensor, used: int | None) -> None:
        super().__init__()
        self._data, self._slots, self._used = data, slots, used

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """Over the whole cache it stays on the device, as a `StaticCache`'s does."""
        return self._slots[:, 0].max() if self._used is None else self._used - self._slots.shape[1]

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        def write(cached: Tensor, new: Tensor) -> Tensor:
            cached = cached[:, : new.shape[1], : self._used, : new.shape[3]]
            cached.scatter_(2, self._slots[:, None, :, None].expand_as(new), new.to(cached))
            return cached.to(new)  # a sharded model's layer may be on another device

        keys, values = self._data[layer_idx]
        return write(keys, key_states), write(values, value_states)


class Adapter(BaseModel):
    """`check_and_configure`, in capture.py, chooses its attention and what graphs may capture."""

    uses_kernel = False  # `ops.tree_attention`, in place of the model's own with dense masks
    reads_whole_cache = False  # in a tree's pass, so that no shape depends on the lengths
    prefill_chunk = CHUNK
    why_not_invariant = (
        "it runs on transformers' kernels, whose reduction order depends on the tree"
    )

    @torch.no_grad()
    def __init__(self, name: str, module: Any, fingerprint: str, device: torch.device) -> None:
        self.module, self.config = module.eval(), module.config.get_text_config(decoder=True)
        self.body = _body(module)
        self.layer_types = checked_layer_types(name, self.config, (FULL, SLIDING, CHUNKED))
        self._tuned_layers = tuned_layers(self.body)
        parameters = inspect.signature(self.body.forward).parameters
        if reason := _why_unsupported(module, self.config, "position_ids" in parameters):
            raise InputError(f"{name} cannot verify a tree: {reason}.")
        self._cache_key = "cache" if "cache" in parameters else "past_key_values"  # older name
        self.context_length = context_length(self.config)
        self.output = _projection(module.get_output_embeddings(), self.config, device)
        weights = module.get_decoder().named_parameters()  # without a vision tower
        self.layer_weights = LayerWeights.of({key: w.shape for key, w in weights}, self.config)
        table = module.get_input_embeddings().weight
        self.input_device = device if table.is_meta else table.device

        probe = DynamicCache()  # one token through the model shows the cache's shape
        token = torch.zeros(1, 1, dtype=torch.int64, device=self.input_device)
        self.body(input_ids=token, use_cache=True, **{self._cache_key: probe})
        layers: Any = probe.layers
        shapes = [x.shape for layer in layers for x in (layer.keys, layer.values) if x is not None]
        if not shapes:
            raise InputError(f"{name} cannot verify a tree: it keeps no keys and values.")
        self._sizes = len(layers), max(s[1] for s in shapes), max(s[3] for s in shapes)

        vocab, hidden = self.output.weight.shape
        heads = self.config.num_attention_heads
        skipped = getattr(self.config, "cross_attention_layers", None) or ()  # Mllama's, on text
        rope = getattr(self.config, "rope_parameters", None) or {}
        self.spec = ModelSpec(
            name,
            fingerprint,
            hidden,
            vocab,
            self.config.num_hidden_layers - len(skipped),
            heads,
            _size(self.config, "num_key_value_heads", heads),
            _size(self.config, "head_dim", hidden // heads),
            _size(self.config, "intermediate_size", 4 * hidden),
            (rope.get(FULL) or rope).get("rope_theta", 1e4),
        )

    @torch.no_grad()
    def embed(self, tokens: Tensor) -> Tensor:
        embeddings = self.module.get_input_embeddings()(tokens.to(self.input_device))
        return embeddings.to(self.device, self.dtype)

    def new_cache(self, batch: int, slots: int) -> KVCache:
        return KVCache.empty(*self._sizes, batch, slots, self.output.weight)

    @torch.no_grad()
    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        cache: KVCache | None = None,
        tree_mask: Tensor | None = None,
        layers: Sequence[int] = (),
        max_depth: int = MAX_DEPTH,
    ) -> tuple[Tensor, Tensor]:
        # Only the Triton kernel takes a packed row whole. Splitting one reads it on the host.
        if cache is None and len(tokens) == 1 and (tokens.is_cpu or not self.can_capture_prefill):
            sizes = _chunk_sizes(positions[0], min(CHUNK, self.context_length))
            chunks = zip(tokens.split(sizes, 1), positions.split(sizes, 1), strict=True)
            features = torch.cat([self._pass(*chunk, None, None, layers) for chunk in chunks], 1)
        else:
            features = self._pass(tokens, positions, cache, tree_mask, layers, max_depth)
        return features[..., -self.spec.hidden_size :].contiguous(), features

    def _pass(
        self,
        tokens: Tensor,
        positions: Tensor,
        cache: KVCache | None,
        tree_mask: Tensor | None,
        layers: Sequence[int],
        max_depth: int = MAX_DEPTH,
    ) -> Tensor:
        nodes = used = tokens.shape[1]
        slots, view, masks = None, None, None
        if cache is not None:
            is_whole = self.uses_kernel or (self.reads_whole_cache and tree_mask is not None)
            used = cache.data.shape[4] if is_whole else int(cache.lengths.max()) + nodes
            slots = cache.next_slots(nodes)
            view = _CacheView(cache.data, slots, None if is_whole else used)
        if self.uses_kernel:
            masks = self._span_masks(
                pass_span(positions, cache, tree_mask, max_depth), positions, used
            )
        elif tree_mask is not None or (positions[:, -1] != nodes - 1).any():  # else plain causal
            distances = _distances(positions, tree_mask, slots, used).to(self.input_device)
            masks = self._dense_masks(distances, positions)
        backend = using_kernel(self.config) if self.uses_kernel else nullcontext()
        with backend, sdpa_kernel(BACKENDS), temperature_at(positions, self._tuned_layers):
            out = self.body(
                input_ids=tokens.to(self.input_device),
                attention_mask=masks,
                # A tree may reach past the context, where no node is accepted.
                position_ids=positions.clamp(max=self.context_length - 1).to(self.input_device),
                use_cache=view is not None,
                output_hidden_states=bool(layers),
                return_dict=True,
                **{self._cache_key: view},
            )
        states = [*(out.hidden_states[index] for index in layers), out.last_hidden_state]
        if any(state.shape != states[-1].shape for state in states):
            raise InputError(
                f"The layers of {self.spec.name} pass on more than one hidden state a token, so "
                "choose a drafter that reads only the final ones, such as redrafter."
            )
        return torch.cat([state.to(self.device, self.dtype) for state in states], dim=-1)

    def _span_masks(self, span: KVSpan, positions: Tensor, used: int) -> Tensor | dict[str, Tensor]:
        window = getattr(self.config, "sliding_window", None)
        masks = {}
        for kind in self.layer_types or [SLIDING if window else FULL]:
            own = sliding_span(span, window, positions) if kind == SLIDING and window else span
            masks[kind] = span_as_mask(own, used, self.output.weight)
        return masks if len(masks) > 1 else masks.popitem()[1]

    def _dense_masks(self, distances: Tensor, positions: Tensor) -> Tensor | dict[str, Tensor]:
        """Additive, since some attention code adds a boolean mask to the scores as it is."""
        window = getattr(self.config, "sliding_window", None)
        masks = {}
        for kind in self.layer_types or [SLIDING if window else FULL]:
            masked = distances < 0
            if kind == SLIDING and window:
                masked |= distances >= window
            elif kind == CHUNKED:  # a token sees back to the start of its chunk
                offsets = positions.to(distances.device) % self.config.attention_chunk_size
                masked |= distances > offsets[..., None]
            masks[kind] = masked[:, None].to(self.dtype) * torch.finfo(self.dtype).min
        return masks if len(masks) > 1 else masks.popitem()[1]


def _body(module: Any) -> Any:
    """The model without its LM head. Llama 4's and Mllama's name themselves as that."""
    body = module.get_decoder() if module.base_model is module else module.base_model
    return body.model if hasattr(body, "lm_head") and hasattr(body, "model") else body


def _distances(positions: Tensor, mask: Tensor | None, slots: Tensor | None, used: int) -> Tensor:
    """[B, N, used]: how far each key lies behind each node; negative where it is masked."""
    positions, order = positions.int(), torch.arange(used, device=positions.device).int()
    behind = positions[:, :, None] - positions[:, None]
    if mask is None:  # a packed row or a prefill chunk
        new = order[: positions.shape[1]]
        mask = behind == new[:, None] - new
    behind = behind.masked_fill(~mask, -1)
    if slots is None:
        return behind
    text = (positions[..., None] - order).masked_fill(order >= slots[:, None, :1], -1)
    return text.scatter(2, slots[:, None].expand_as(behind), behind)


def _why_unsupported(module: Any, config: Any, takes_positions: bool) -> str | None:
    """Known obstacles, some of which show only on texts longer than the self-check's."""
    if module.config.is_encoder_decoder or module.get_output_embeddings() is None:
        return "it is not a causal language model"
    if getattr(module, "_is_stateful", False):
        return "it has a recurrent state, which cannot branch"
    if not takes_positions or getattr(config, "alibi", False):
        return "its code takes positions from the order of the tokens"
    if "local" in getattr(config, "attention_layers", ()):
        return "its code takes the local attention's window from the order of the tokens"
    if (backend := config._attn_implementation) not in ("sdpa", "eager"):
        return f"{backend} takes no tree mask, so call model.set_attn_implementation('sdpa')"
    return None


def _size(config: Any, key: str, default: int) -> int:
    """A size for a drafter that copies a layer. `default` serves if the layers differ."""
    with suppress(AttributeError, RuntimeError):  # the latter for a size that differs by layer
        if isinstance(size := getattr(config, key), int):
            return size
    return default


def _projection(linear: Any, config: Any, device: torch.device) -> Projection:
    from accelerate.utils import align_module_device

    scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)

    def scaled(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device) if scale == 1 else tensor.to(device) * scale

    with align_module_device(linear):  # which fetches offloaded weights
        weight, bias = scaled(linear.weight), None if linear.bias is None else scaled(linear.bias)
    return Projection(weight, bias, getattr(config, "final_logit_softcapping", None))


def _chunk_sizes(positions: Tensor, most: int) -> list[int]:
    """Split a packed row between its sequences, into chunks of up to `most` tokens if possible."""
    edges = sorted({0, *(positions == 0).nonzero()[:, 0].tolist(), len(positions)})
    sizes: list[int] = []
    for start, end in itertools.pairwise(edges):
        if sizes and sizes[-1] + end - start <= most:
            sizes[-1] += end - start
        else:
            sizes.append(end - start)
    return sizes
