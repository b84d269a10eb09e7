"""Several processes decode, then train, on one GPU, which shows the fault in docs/limits.md.

With `addmm` in Muon, 3 of 16 tries failed. It takes minutes, so pytest runs it only when it is
named. With CUDA_ENABLE_COREDUMP_ON_EXCEPTION=1 CUDA_COREDUMP_SHOW_PROGRESS=1, a failing process
prints the kernel's name.
"""

import math
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from drafthead import Decoder
from drafthead.commands.train import make_head
from drafthead.data.corpus import Corpus
from drafthead.data.packing import pack, row_shape
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.training.batches import shuffled_batches
from drafthead.training.losses import LossSettings
from drafthead.training.objective import Objective
from drafthead.training.optimizers import OptimizerSettings
from drafthead.training.train_step import TrainStep
from drafthead.training.trainer import initialize_head
from tests.helpers import DEVICE, REAL_MODEL, composed, needs_gpu, run_python

TRIES, AT_ONCE = 20, 4


def decode_then_train(prompts, steps, batch_tokens):
    base = load_pretrained(REAL_MODEL, None, DEVICE)
    decoder = Decoder(base)
    ids = [decoder.encode(f"Write about the number {n}.") for n in range(prompts)]
    results = decoder.generate(ids, batch_size=prompts)
    del decoder
    corpus = Corpus.of(zip(ids, (result.token_ids for result in results), strict=True))

    sizes = {"layers": None, "draft_vocab_size": 32768}  # as in the runs that crashed
    head = make_head(
        composed("train", "drafter=redrafter_attn")["drafter"] | sizes, base.model.spec
    )
    initialize_head(base.model, head, corpus)
    objective = Objective(base.model, head.train(), LossSettings("kl", 8, 0.85))
    optimizer = OptimizerSettings("muon", 3e-3, 0.01, 0.03, 1.0)
    step, shape = (
        TrainStep(objective, optimizer, DEVICE.type == "cuda"),
        row_shape(corpus, batch_tokens),
    )
    for n, examples in zip(range(steps), shuffled_batches(corpus, shape, 0), strict=False):
        step(pack(corpus, examples, shape), (n + 0.5) / steps)
    assert math.isfinite(step.losses[0].item())


@needs_gpu
@pytest.mark.usefixtures("real")  # which downloads the model
def test_processes_that_share_a_gpu_finish_their_training():
    def one_try(_):
        return run_python("-m", "tests.training.check_shared_gpu", "80", "900", "2048")

    with ThreadPoolExecutor(AT_ONCE) as pool:
        tries = list(pool.map(one_try, range(TRIES)))
    assert [(done.returncode, done.stderr[-2000:]) for done in tries if done.returncode] == []


if __name__ == "__main__":
    decode_then_train(*map(int, sys.argv[1:]))
