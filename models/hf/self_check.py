"""The check on loading: a small tree through the adapter, against each path run separately."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from drafthead.errors import InputError
from drafthead.models.hf.adapter import Adapter

PATHS = ((0,), (0, 1), (0, 2), (0, 3), (0, 1, 4), (0, 3, 5), (0, 2, 6), (0, 3, 5, 7))
LENGTHS = (6, 2)  # of the two sequences' prompts
WINDOW = 4
SAMPLED_ROWS = 2048  # of the output matrix
# Relative to the logits' spread. In fp32 the worst node counts. In half precision the median does,
# because rounding can send a token to another expert.
TOLERANCES = {torch.float32: 5e-3, torch.float16: 0.02, torch.bfloat16: 0.08}


@torch.no_grad()
def check_tree(model: Adapter) -> None:
    """Refuse a model that would silently decode wrong tokens."""
    name, nodes, longest = model.spec.name, len(PATHS), max(LENGTHS)
    generator = torch.Generator().manual_seed(0)
    vocab = model.spec.vocab_size
    drawn = torch.randint(vocab // 8, vocab // 2 + 1, (2, longest + nodes), generator=generator)
    prompts, tokens = drawn.to(model.device).split([longest, nodes], dim=1)
    texts = [
        torch.cat([prompts[index, :length], tokens[index, list(path)]])
        for index, length in enumerate(LENGTHS)
        for path in PATHS
    ]
    with _short_window(model.config):
        found = _tree_pass(model, prompts, tokens).flatten(0, 1)
        padded = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=vocab // 8)
        hidden, logits = _reference_pass(model, padded.to(model.input_device))
    last = list(range(len(texts))), [len(text) - 1 for text in texts]
    hidden, logits, tolerance = hidden[last], logits[last], TOLERANCES[model.dtype]

    if not logits.isfinite().all():
        raise InputError(f"{name} overflows in {model.dtype}, so choose a wider dtype.")
    if not model.embed(tokens).shape[-1] == hidden.shape[-1] == model.spec.hidden_size:
        raise InputError(f"The embeddings, final states and output of {name} differ in width.")
    ours = model.output(hidden)
    if ours.shape != logits.shape or not _errors(ours, logits).max() < tolerance:
        raise InputError(f"{name} makes its logits from the final states in an unknown way.")
    sample = model.output.weight[:SAMPLED_ROWS].float()
    sample = sample - sample.mean(0)  # what all logits share says nothing, and may be most of them
    errors = _errors(found.float() @ sample.T, hidden.float() @ sample.T)
    error = float(errors.max() if model.dtype == torch.float32 else errors.median())
    if not error < tolerance:
        raise InputError(
            f"{name} cannot verify a tree: in a small one, its logits differ from those of "
            f"sequential decoding by {error:.1%}, so its code ignores the mask or the positions."
        )


def _tree_pass(model: Adapter, prompts: Tensor, tokens: Tensor) -> Tensor:
    device, (batch, longest), nodes = model.device, prompts.shape, len(PATHS)
    cache = model.new_cache(batch, longest + nodes)
    model.forward(prompts, torch.arange(longest, device=device).expand_as(prompts), cache)
    cache.lengths.copy_(torch.tensor(LENGTHS))
    mask = torch.tensor([[node in path for node in range(nodes)] for path in PATHS], device=device)
    positions = cache.lengths[:, None] + mask.sum(1) - 1
    return model.forward(tokens, positions, cache, mask.expand(batch, -1, -1))[0]


def _reference_pass(model: Adapter, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The final states and the logits, with the model's own masks and positions."""
    hidden = model.body(input_ids=tokens, use_cache=False, return_dict=True).last_hidden_state
    logits = model.module(input_ids=tokens, use_cache=False, return_dict=True).logits
    return hidden.to(model.device, model.dtype), logits.to(model.device)


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    found, expected = found.float(), expected.float()
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)


@contextmanager
def _short_window(config: Any) -> Iterator[None]:
    """Shorten the window and the attention chunk, so that a few tokens show who uses them."""
    keys = ("sliding_window", "attention_chunk_size")
    sizes = {key: size for key in keys if (size := getattr(config, key, None))}
    config.update({key: min(size, WINDOW) for key, size in sizes.items()})
    try:
        yield
    finally:
        config.update(sizes)
