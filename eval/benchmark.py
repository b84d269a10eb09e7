"""Running prompts through speculative decoding and its baselines, side by side."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from tqdm.auto import tqdm

from drafthead.data.conversations import Conversation
from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.sampling import Sampling, penalize
from drafthead.eval.prompts import BenchSettings
from drafthead.eval.timing import Timed, Transformers, time_decoder
from drafthead.kernels.twins.top import gumbel
from drafthead.models.base import BaseModel

WARM_UP_TOKENS = 4
BATCHES_A_TURN = 8  # in one call, so that finished rows take new prompts, as they do in use


@dataclass(frozen=True)
class Difference:
    """Where an output first departs from plain decoding's."""

    position: int
    logit_margin: float  # between the two tokens with their noise, in a third pass over the prefix


@dataclass(frozen=True)
class Trial:
    prompt: Conversation
    seed: int
    text: str
    speculative: Timed
    plain: Timed
    transformers: Timed | None
    difference: Difference | None

    @property
    def group(self) -> str:
        return self.prompt.category or "other"


def run_benchmark(
    decoder: TreeDecoder,
    prompts: Sequence[Conversation],
    settings: BenchSettings,
    sampling: Sampling,
    max_new_tokens: int,
    seed: int,
) -> list[Trial]:
    """The decoders take turns on each prompt, so that a drift in speed meets them alike."""
    encoded = [decoder.encode(p.messages, f"The prompt at {p.place}") for p in prompts]
    plain = TreeDecoder(decoder.base)
    # Speed is always set against the fastest plain decoding, which an invariant one is not.
    exact = TreeDecoder(decoder.base, invariant=True) if decoder.invariant else None
    size = settings.batch_size
    turn = 1 if size == 1 else size * BATCHES_A_TURN
    compared = settings.transformers_prompts and size == 1 and decoder.base.model.in_transformers
    peer = Transformers(decoder.base) if compared else None
    by_length, startup = sorted(encoded, key=len), 0.0
    for batch in (by_length[-size:], by_length[:size]):
        warm = time_decoder(decoder, batch, WARM_UP_TOKENS, sampling, seed, size)
        startup += sum(answer.setup_seconds for answer in warm)
        time_decoder(plain, batch, WARM_UP_TOKENS, sampling, seed, size)
    if peer:
        peer.time(encoded[0], WARM_UP_TOKENS, sampling, seed)

    trials = []
    seen: Counter[str | None] = Counter()
    for start in tqdm(range(0, len(prompts), turn), "Evaluating"):
        call = (encoded[start : start + turn], max_new_tokens, sampling, seed + start, size)
        sides = (decoder, plain) if start // turn % 2 else (plain, decoder)
        timed = {side: time_decoder(side, *call) for side in sides}
        wanted = time_decoder(exact, *call) if exact else timed[plain]
        answers = zip(timed[decoder], timed[plain], wanted, strict=True)
        for index, (ours, baseline, reference) in enumerate(answers, start):
            if index == 0:
                ours = replace(ours, setup_seconds=ours.setup_seconds + startup)
            prompt, ids, theirs = prompts[index], encoded[index], None
            seen[prompt.category] += 1
            if peer and seen[prompt.category] <= settings.transformers_prompts:
                tokens = min(max_new_tokens, settings.transformers_tokens)
                theirs = peer.time(ids, tokens, sampling, seed + index)
            difference = first_difference(
                decoder.base.model, ids, ours.token_ids, reference.token_ids, sampling, seed + index
            )
            text = decoder.base.chat.decode(ours.token_ids)
            trials.append(Trial(prompt, seed + index, text, ours, baseline, theirs, difference))
    return trials


@torch.no_grad()
def first_difference(
    model: BaseModel,
    prompt: list[int],
    ours: list[int],
    plain: list[int],
    sampling: Sampling | None = None,
    seed: int = 0,
) -> Difference | None:
    if ours == plain:
        return None
    sampling = sampling or Sampling()
    position = next(i for i, (a, b) in enumerate(zip(ours, plain, strict=False)) if a != b)
    tokens = torch.tensor([prompt + plain[:position]], device=model.device)
    hidden, _ = model.forward(tokens, torch.arange(tokens.shape[1], device=model.device)[None])
    pair = torch.tensor([ours[position], plain[position]])
    logits = model.output(hidden[:, -1:]).cpu()
    scores = penalize(logits, tokens[:, None].cpu(), sampling.repetition_penalty)[0, 0, pair]
    if not sampling.greedy:  # what the two competed on, in units of logits
        noise = gumbel(torch.tensor([seed]), torch.tensor([[position]]), pair)
        scores += sampling.temperature * noise[0, 0]
    return Difference(position, abs(float(scores[0] - scores[1])))
