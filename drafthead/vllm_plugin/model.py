"""An exported head as a model that vLLM loads and calls, with vLLM's attention and paged cache."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from drafthead.drafters.layers import WINDOW
from drafthead.drafters.redrafter_attn import HEAD_SIZE, ReDrafterAttn
from drafthead.drafters.storage.loading import base_spec, built_in_kinds, check_tensors
from drafthead.drafters.storage.saving import CONFIG, FORMAT_VERSION
from drafthead.errors import require_version
from drafthead.vllm_plugin.chain import Chain
from drafthead.vllm_plugin.config import DraftheadConfig


class WindowAttention(Attention):
    def get_kv_cache_config(self, vllm_config: VllmConfig) -> Any:
        """Beside full attention alone, it keeps the whole text, in the base model's blocks.

        vLLM would pad a group of its own to as many layers as the base model has, which at least
        doubles the cache of a short text. But FlashInfer plans a group for a single window.
        """
        layers = get_layers_from_vllm_config(vllm_config, AttentionLayerBase).values()
        is_full = (type(x) is Attention and not x.sliding_window for x in layers if x is not self)
        cached = copy.copy(self)
        if all(is_full) and "FLASHINFER" not in self.attn_backend.get_name():
            cached.sliding_window = None
        return Attention.get_kv_cache_config(cached, vllm_config)


class DraftheadModel(nn.Module):
    speculator_config_class = DraftheadConfig  # for a speculative config that names no method
    is_first_pass = True  # over the verified tokens; the speculator sets it

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        draft = vllm_config.speculative_config.draft_model_config
        config, self.source = draft.hf_config, Path(draft.model)
        require_version(self.source / CONFIG, config.format_version, FORMAT_VERSION)
        self.head = built_in_kinds()[config.kind](base_spec(**config.base), **config.options)
        self.attention: Any = None  # ReDrafter has none
        if isinstance(self.head, ReDrafterAttn):
            layer = vllm_config.model_config.get_total_num_hidden_layers()  # after the base model's
            self.attention = WindowAttention(
                self.head.heads,
                HEAD_SIZE,
                HEAD_SIZE**-0.5,
                cache_config=vllm_config.cache_config,
                per_layer_sliding_window=WINDOW,
                prefix=f"drafthead.layers.{layer}.attention",
            )

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        # A loader may reuse its buffer.
        tensors = {name: tensor.clone() for name, tensor in weights}
        check_tensors(tensors, self.head.state_dict(), self.source)
        self.head.load_state_dict(tensors)

    def attach(self, target: Any, last: Tensor, max_tokens: int) -> None:
        """After loading. `last` is the speculator's buffer for `Chain.begin`."""
        self._embed, self._last = target.embed_input_ids, last
        self.chain = Chain(self.head, self._embed, self.attention, max_tokens, len(last))
        self.head = self.chain.head  # the frozen copy, which frees the loaded one

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self._embed(input_ids)

    def forward(
        self, input_ids: Tensor, positions: Tensor, hidden_states: Tensor, inputs_embeds: None
    ) -> tuple[Tensor, Tensor]:
        """vLLM carries one tensor from depth to depth. The chain has its own, so that one idles."""
        if self.is_first_pass:
            return self.chain.begin(input_ids, positions, self._last), hidden_states
        return self.chain.step(input_ids), hidden_states

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.chain.logits(hidden_states)

    def get_top_tokens(self, hidden_states: Tensor) -> Tensor:
        return self.chain.top_tokens(hidden_states)
