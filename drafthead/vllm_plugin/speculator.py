"""vLLM's drafting loop and CUDA graphs, with every depth held at the root's position."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import (
    TargetDependentARSpeculator,
)

from drafthead.errors import InputError


class DraftheadSpeculator(TargetDependentARSpeculator):
    advance_draft_positions = False

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        if vllm_config.lora_config is not None:  # whose embedding takes only the verified batch
            raise InputError("drafthead's plugin cannot serve LoRA adapters; merge the adapter.")
        super().__init__(vllm_config, device)
        # vLLM then asks the model for its top tokens, and no logits are spread over the vocabulary.
        if not (self.use_draft_logits or self.use_acceptance_estimator):
            self.use_local_argmax_reduction = True

    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        config = self.speculative_config.apply_draft_overrides(self.vllm_config)
        model = get_model(
            vllm_config=config,
            model_config=self.draft_model_config,
            load_config=get_draft_load_config(config),
        )
        model.attach(target_model, self.last_token_indices, self.max_num_tokens)
        return model

    def on_prefill_begin(self, num_reqs: int) -> None:
        self.model.is_first_pass = True

    def on_multi_step_decode_begin(self, num_reqs: int) -> None:
        self.model.is_first_pass = False

    @torch.inference_mode()
    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, Tensor],
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        *rest: Any,
        **options: Any,
    ) -> Tensor:
        """vLLM's own would drop the final hidden states and the first token, which ours read."""
        self.model.chain.read(input_batch.input_ids, last_hidden_states, aux_hidden_states or [])
        batch = input_batch, attn_metadata, slot_mappings
        return super().propose(*batch, last_hidden_states, None, *rest, **options)
