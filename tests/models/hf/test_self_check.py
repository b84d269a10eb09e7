import pytest
import torch

from drafthead import Decoder, InputError
from tests.models.families import (
    random_module,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ignored", ["attention_mask", "position_ids"])
def test_the_self_check_finds_an_ignored_mask_or_position(tiny, ignored, dtype):
    module = random_module("llama").to(dtype)

    def forget(_, args, given):
        if (value := given.get(ignored)) is not None:
            causal = value.tril(value.shape[-1] - value.shape[-2]) != value
            given[ignored] = value * causal if ignored == "attention_mask" else None
        return args, given

    module.model.register_forward_pre_hook(forget, with_kwargs=True)
    with pytest.raises(InputError, match="differ from those of sequential decoding"):
        Decoder.from_pretrained(module, tokenizer=tiny.chat.tokenizer)


def test_the_self_check_finds_a_long_window_that_the_model_does_not_use(tiny):
    module = random_module("phi", sliding_window=100)
    with pytest.raises(InputError, match="differ from those of sequential decoding"):
        Decoder.from_pretrained(module, tokenizer=tiny.chat.tokenizer)
    assert module.config.sliding_window == 100


def test_the_self_check_finds_logits_that_are_made_in_another_way(tiny):
    module = random_module("llama")
    module.lm_head.register_forward_hook(lambda *call: call[-1] * 2)
    with pytest.raises(InputError, match="logits from the final states"):
        Decoder.from_pretrained(module, tokenizer=tiny.chat.tokenizer)
