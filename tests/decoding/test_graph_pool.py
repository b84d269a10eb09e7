import gc
import random

import pytest
import torch

from drafthead import Decoder
from drafthead.data.corpus import Corpus
from drafthead.data.packing import pack
from drafthead.decoding.graph_pool import MAX_IDLE, STEP
from drafthead.decoding.sampling import SamplingMode
from drafthead.kernels.cuda_graphs import Graphs
from drafthead.training.losses import LossSettings
from drafthead.training.objective import Objective
from drafthead.training.optimizers import OptimizerSettings
from drafthead.training.train_step import TrainStep
from tests.helpers import greedy_examples, needs_gpu, random_head, random_prompts, without_stops


def test_only_a_few_batches_are_kept(tiny):
    decoder = Decoder(tiny)
    for size in range(1, MAX_IDLE + 3):
        decoder.generate(random_prompts(*[3] * size), max_new_tokens=2)
    assert len(decoder.scheduler.pool.idle) == (MAX_IDLE if tiny.model.device.type == "cuda" else 1)


@needs_gpu
def test_new_settings_and_a_return_to_an_earlier_shape_capture_nothing(
    tiny, trained_head, monkeypatch
):
    decoder, (prompt,) = Decoder(tiny, trained_head), random_prompts(5)
    decoder.generate([prompt], temperature=0.5, top_p=0.9)
    decoder.generate([prompt] * 12, temperature=0.5, top_p=0.9)
    monkeypatch.setattr(Graphs, "capture", lambda *_: pytest.fail("a graph was captured"))
    settings = {"temperature": 0.9, "top_k": 7, "min_p": 0.1, "stop_token_ids": [5], "seed": 0}
    got = decoder.generate([prompt], **settings)
    monkeypatch.undo()
    assert got == Decoder(tiny, trained_head).generate([prompt], **settings)


@needs_gpu
def test_decoders_and_trainers_may_be_dropped_in_any_order(tiny, trained_head):
    """Freeing one's graphs must free nothing that another's graphs point into."""
    base, prompts, draw = without_stops(tiny), random_prompts(4, 9), random.Random(0)
    examples = greedy_examples(base, prompts, 12)
    row, start = pack(Corpus.of(examples), [0, 1]), random_head(base, "redrafter_attn").state_dict()

    def new_decoder():
        decoder, size = Decoder(base, trained_head), draw.randint(1, 2)

        def replay():
            results = decoder.generate(prompts, max_new_tokens=12, batch_size=size)
            assert [r.token_ids for r in results] == [answer for _, answer in examples]

        return replay

    losses = {}  # by step: all trainers start alike

    def new_trainer():
        head, taken = random_head(base, "redrafter_attn"), []
        head.load_state_dict(start)
        objective = Objective(base.model, head, LossSettings("kl", 3, 0.85))
        step = TrainStep(objective, OptimizerSettings("muon", 0.01, 0, 0, 1), True)

        def replay():
            step(row, 0)
            taken.append(step.losses[0].item())
            assert taken[-1] == pytest.approx(losses.setdefault(len(taken), taken[-1]), rel=0.05)

        return replay

    alive = []
    for _ in range(24):
        alive.append(draw.choice([new_decoder, new_trainer])())
        for replay in draw.sample(alive, len(alive)):
            replay()
            gc.collect()
            torch.cuda.empty_cache()
        while len(alive) > draw.randint(1, 4):
            del alive[draw.randrange(len(alive))]
    assert len(losses) > 2


@needs_gpu
@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("tokens", [2, 9, 40])
def test_an_answer_that_ends_at_its_limit_takes_no_step_too_many(
    tiny, trained_head, drafts, tokens
):
    decoder = Decoder(without_stops(tiny), trained_head if drafts else None)
    prompts, steps = random_prompts(5), []
    decoder.generate(prompts, max_new_tokens=tokens)
    captured, key = decoder.scheduler.latest.captured, (SamplingMode(), STEP)
    replay = captured[key]
    captured[key] = lambda: steps.append(replay())
    (result,) = decoder.generate(prompts, max_new_tokens=tokens)
    assert len(steps) == len(result.runs) > 0
