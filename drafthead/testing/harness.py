"""A drafter made ready for `check_drafter`: on a tiny random base model, with that model's text."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.classes import construct
from drafthead.data.corpus import Corpus
from drafthead.data.packing import pack
from drafthead.decoding.decoder import TreeDecoder
from drafthead.drafters.base import Drafter
from drafthead.errors import InputError
from drafthead.models.loading.pretrained import Pretrained, load_pretrained
from drafthead.models.loading.weights import WEIGHTS, write_file
from drafthead.training.losses import LossSettings
from drafthead.training.objective import Objective, unroll_inputs
from drafthead.training.optimizers import OptimizerSettings
from drafthead.training.train_step import TrainStep
from drafthead.training.trainer import initialize_head

VOCABULARY, STEPS = 48, 25
SIZES: dict[str, Any] = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 384,
}


def tiny_base(device: torch.device) -> Pretrained:
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    config = LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.16, eos_token_id=None, **SIZES)
    words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="0"))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        config.save_pretrained(folder)
        weights = LlamaForCausalLM(config).state_dict()
        write_file(Path(folder, WEIGHTS), weights)
        return load_pretrained(folder, "float32", device)


def random_prompts(*lengths: int) -> list[list[int]]:
    return [torch.randint(3, VOCABULARY, (length,)).tolist() for length in lengths]


class Harness:
    def __init__(self, base: Pretrained, cls: type[Drafter], options: Mapping[str, Any]) -> None:
        self.base, self.model = base, base.model
        prompts = random_prompts(*[3, 9, 5, 14] * 3)
        answers = TreeDecoder(base).generate(prompts, max_new_tokens=24)
        pairs = zip(prompts, answers, strict=True)
        self.text = Corpus.of((prompt, a.token_ids) for prompt, a in pairs if a.steps > 8)
        self.head: Drafter = construct(cls, "drafter", options, self.model.spec)
        try:
            json.dumps(self.head.options)
        except TypeError as error:
            raise InputError(f"The options of {cls.__name__} are not JSON: {error}.") from error
        initialize_head(self.model, self.head, self.text)
        self.head.eval()
        self.depth = min(self.head.max_depth or 3, 3)
        self.tree = {"nodes": 12, "width": min(self.head.vocab_size, 3), "depth": self.depth}

    def train(self) -> list[float]:
        """Briefly, so that its drafts are often accepted and often not. Returns the losses."""
        objective = Objective(self.model, self.head.train(), LossSettings("kl", self.depth, 0.85))
        captured = self.model.device.type == "cuda"
        step = TrainStep(objective, OptimizerSettings("muon", 0.01, 0, 0, 1), captured)
        losses = []
        for _ in range(STEPS):
            step(pack(self.text, range(len(self.text))), 0)
            losses.append(step.losses[0].item())
        self.head.eval()
        return losses

    @torch.no_grad()
    def logits(self, text: Corpus, head: Drafter | None = None) -> Tensor:
        """[depth, starts, V], as training computes them."""
        head = self.head if head is None else head
        batch = pack(text, range(len(text))).to(self.model.device)
        _, features = self.model.forward(batch.tokens, batch.positions, layers=head.layers)
        inputs = unroll_inputs(self.model, head, batch, features, self.depth)
        return torch.cat(list(head.drafted_logits(*inputs)))
