"""What vLLM's scheduler must know of our heads: they read and cache as EAGLE-3 does."""

from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.eagle.config import Eagle3SpeculatorConfig

from drafthead.errors import InputError
from drafthead.vllm_plugin import ARCHITECTURE


class DraftheadConfig(Eagle3SpeculatorConfig):
    speculator_class = "drafthead.vllm_plugin.speculator.DraftheadSpeculator"
    supported_options = Eagle3SpeculatorConfig.supported_options - {"draft_lm_head_quantization"}

    @classmethod
    def adapt_draft_model_config(cls, spec: SpeculativeConfig) -> None:
        """The export's config needs no change, so this only checks it."""
        draft, target = spec.draft_model_config, spec.target_model_config
        if draft.architectures != [ARCHITECTURE]:
            raise InputError(
                f"{draft.model} is not for drafthead's plugin; use the command that "
                "`drafthead export vllm` prints."
            )
        sizes = {
            "hidden_size": target.get_hidden_size(),
            "vocab_size": target.get_vocab_size(),
            "num_layers": target.get_total_num_hidden_layers(),
        }
        for key, size in sizes.items():
            if (needed := draft.hf_config.base[key]) not in (size, None):
                raise InputError(f"The head needs {key} {needed}, but {target.model} has {size}.")

    @property
    def uses_aux_hidden_states(self) -> bool:
        return bool(self.spec_config.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids)
