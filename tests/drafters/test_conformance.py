"""What every drafter must do. A new module in drafters/ is tested here without being named."""

import pytest
import torch

from drafthead import load_head
from drafthead.data.corpus import Corpus
from drafthead.data.packing import pack
from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.sampling import Sampling
from drafthead.decoding.step import Request
from drafthead.drafters.calibration import Confidence
from drafthead.drafters.storage import built_in_kinds, save_head
from drafthead.eval.replay import replay
from drafthead.kernels import ops
from drafthead.training.loop import start_head
from drafthead.training.objective import LossSettings, Objective, unroll
from drafthead.training.optimizers import OptimizerSettings
from drafthead.training.stepper import TrainStep
from tests.helpers import DEVICE, random_head, random_prompts

DEPTH = 3
TREE = {"nodes": 12, "width": 3, "depth": DEPTH}


@pytest.fixture(scope="module")
def text(tiny):
    torch.manual_seed(0)
    prompts = random_prompts(*[3, 9, 5, 14] * 3)
    answers = TreeDecoder(tiny).generate(prompts, max_new_tokens=24)
    return Corpus.of((p, a.token_ids) for p, a in zip(prompts, answers, strict=True) if a.steps > 8)


@pytest.fixture(scope="module", params=sorted(built_in_kinds()))
def head(request, tiny, text):
    """Briefly trained, so that its drafts are often accepted and often not."""
    torch.manual_seed(0)
    head = random_head(tiny, request.param, draft_vocab_size=40)
    start_head(tiny.model, head, text)
    objective = Objective(tiny.model, head, LossSettings("kl", DEPTH, 0.85))
    step = TrainStep(objective, OptimizerSettings("muon", 0.01, 0, 0, 1), DEVICE.type == "cuda")
    for _ in range(25):
        step(pack(text, range(len(text))), 0)
    return head.eval()


@torch.no_grad()
def training_logits(model, head, corpus):
    """[depth, starts, V]"""
    row = pack(corpus, range(len(corpus))).to(DEVICE)
    _, features = model.forward(row.tokens, row.positions, layers=head.layers)
    vectors = unroll(model, head, row, features, DEPTH)
    return torch.stack([x @ head.output(d).T for d, x in enumerate(vectors)])


@torch.no_grad()
def test_logits_are_the_same_in_training_and_in_decoding(tiny, head, text, monkeypatch):
    """Every node of a live tree that lies on the true text, at every step."""
    all_starts = training_logits(tiny.model, head, text).log_softmax(-1)
    stepper = TreeDecoder(tiny, head, TREE).engine.stepper
    logits, grown, top_tokens, grow = [], [], ops.top_tokens, ops.grow

    def watched(x, *args, **named):
        if not named:  # the head's call; the base model names its weight
            logits.append(torch.nn.functional.linear(x[0], *args[-2:]).log_softmax(-1))
        return top_tokens(x, *args, **named)

    monkeypatch.setattr(ops, "top_tokens", watched)
    monkeypatch.setattr(ops, "grow", lambda *a: grown.append(grow(*a)) or grown[-1])
    depths_seen, batch = set(), stepper.new_batch(1, 64)
    for index, want in enumerate(all_starts.split((text.answer_lengths - 1).tolist(), dim=1)):
        prompt, answer = text.example(index)
        first = stepper.prefill([Request(prompt, len(answer))], Sampling())
        batch.load(torch.tensor([0], device=DEVICE), first)
        while (root := batch.text.lengths.item() - len(prompt)) + DEPTH < len(answer):
            del logits[:], grown[:]
            stepper.step(batch, Sampling())
            node = 0
            for d, (_, origins, tokens) in enumerate(grown):
                torch.testing.assert_close(logits[d][node], want[d, root], atol=2e-4, rtol=0)
                depths_seen.add(d)
                true = ((origins == node) & (tokens == answer[root + 1 + d]))[0].nonzero()
                if not len(true):
                    break
                node = true.item()
    assert depths_seen == set(range(DEPTH))


def test_a_later_token_or_another_example_changes_no_earlier_logit(tiny, head):
    other, prompt, answer = random_prompts(6, 4, 12)
    changed = [*answer[:7], 3 + (answer[7] + 1) % 40, *answer[8:]]
    before = training_logits(tiny.model, head, Corpus.of([(prompt, answer)]))
    after = training_logits(tiny.model, head, Corpus.of([(other, other), (prompt, changed)]))[:, 5:]
    for d in range(DEPTH):  # start s has read the answer up to token s + d
        torch.testing.assert_close(after[d, : 7 - d], before[d, : 7 - d], atol=2e-4, rtol=0)
    assert (after[:, 8] - before[:, 8]).abs().max() > 1e-2


def test_a_saved_head_loads_as_it_was(tiny, head, text, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "calibration", [Confidence(1.5, 0.75, 0.5)])
    save_head(head, tmp_path / "head")
    loaded = load_head(tmp_path / "head").to(DEVICE)
    loaded.attach(tiny.model)
    assert (type(loaded), loaded.calibration) == (type(head), head.calibration)
    assert torch.equal(*(training_logits(tiny.model, h, text) for h in (head, loaded)))


@pytest.mark.parametrize("lookup", [False, True])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_k": 20}], ids=["greedy", "hot"])
def test_output_is_plain_decodings_alone_and_in_a_ragged_batch(tiny, head, text, sampling, lookup):
    prompts = [text.example(0)[0], *random_prompts(1, 300, 7)]
    settings = {"max_new_tokens": 20, "seed": 5, **sampling}
    decoder = TreeDecoder(tiny, head, TREE, lookup=lookup)
    plain = TreeDecoder(tiny).generate(prompts, **settings)
    alone, together = (decoder.generate(prompts, batch_size=n, **settings) for n in (1, 3))
    assert [r.token_ids for r in alone] == [r.token_ids for r in plain]
    assert together == alone
    assert alone[0].tokens_per_step > 1


@pytest.mark.parametrize("lookup", [False, True])
def test_replay_takes_the_steps_that_decoding_takes(tiny, head, text, lookup):
    decoder = TreeDecoder(tiny, head, TREE, lookup=lookup)
    live = decoder.generate([text.example(i)[0] for i in range(len(text))], max_new_tokens=24)
    assert replay(tiny.model, decoder.head, decoder.tree, text) == [r.runs for r in live]


@pytest.mark.parametrize("kind", ["ce", "adaptive"])
def test_the_kernels_give_the_twins_loss_and_gradients(tiny, head, text, kind):
    pytest.importorskip("triton")
    objective = Objective(tiny.model, head, LossSettings(kind, DEPTH, 0.85))
    row, results = pack(text, [0]).to(DEVICE), []
    for backend in ("triton", "twins"):
        with ops.using(backend):
            loss, _ = objective(row)
            weights = [p for p in head.parameters() if p.requires_grad]
            results.append((loss, torch.autograd.grad(loss, weights, materialize_grads=True)))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-3)
