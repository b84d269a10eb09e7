import pytest
import torch
import torch.nn.functional as F

from drafthead.data.corpus import Corpus
from drafthead.data.packing import pack
from drafthead.training.losses import LossSettings
from drafthead.training.objective import Objective
from tests.helpers import DEVICE, random_head, random_prompts


@pytest.fixture
def examples():
    return list(zip(random_prompts(3, 6), random_prompts(7, 2), strict=True))


@torch.no_grad()
def losses_one_by_one(model, head, examples, kind, depth):
    """Each depth's mean loss, from a separate draft at every answer position."""
    losses = [[] for _ in range(depth)]
    known = list(range(48)) if head.token_ids is None else head.token_ids.tolist()
    for prompt, answer in examples:
        tokens = torch.tensor([prompt + answer], device=DEVICE)
        hidden, _ = model.forward(tokens, torch.arange(tokens.shape[1], device=DEVICE)[None])
        for root in range(len(prompt), tokens.shape[1]):
            state, _ = head.begin(hidden[:, root - 1 : root], None, None, None)
            for d, at in enumerate(range(root, min(root + depth, tokens.shape[1] - 1))):
                state, x = head.step(state, model.embed(tokens[:, at : at + 1]), d, None)
                log_q, target = (
                    (x[0, 0] @ head.output(d).T).log_softmax(0),
                    tokens[0, at + 1].item(),
                )
                if kind == "kl":
                    p = model.output(hidden[0, at])[known].softmax(0)
                    losses[d].append(F.kl_div(log_q, p, reduction="sum"))
                elif target in known:
                    losses[d].append(-log_q[known.index(target)])
    return torch.stack([torch.stack(found).mean() for found in losses])


@pytest.mark.parametrize("vocab", [None, 36])
@pytest.mark.parametrize("kind", ["ce", "kl"])
def test_the_loss_covers_the_answers_and_weighs_the_depths(tiny, examples, kind, vocab):
    head = random_head(tiny, draft_vocab_size=vocab)
    objective = Objective(tiny.model, head, LossSettings(kind, 3, 0.5))
    want = losses_one_by_one(tiny.model, head, examples, kind, 3)
    for padded_to in (None, (32, 16)):
        loss, by_depth = objective(pack(Corpus.of(examples), [0, 1], padded_to).to(DEVICE))
        torch.testing.assert_close(by_depth, want, atol=1e-4, rtol=0)
        assert loss.item() == pytest.approx(
            (want[0] + want[1] / 2 + want[2] / 4).item() / 1.75, 1e-4
        )


def test_only_the_head_is_trained(tiny):
    head = random_head(tiny)
    objective = Objective(tiny.model, head, LossSettings("kl", 3, 1))
    assert set(objective.parameters()) == set(head.parameters())


def test_a_head_is_trained_no_deeper_than_it_drafts(tiny, examples):
    objective = Objective(
        tiny.model, random_head(tiny, "medusa", heads=2), LossSettings("kl", 6, 1)
    )
    assert len(objective(pack(Corpus.of(examples), [0]).to(DEVICE))[1]) == 2
