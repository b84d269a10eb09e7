from collections import Counter

import pytest
import torch

from drafthead import Decoder, InputError
from drafthead.decoding.expansion import expand
from drafthead.decoding.sampling import Sampling
from drafthead.decoding.trees import FIXED_BUDGET
from drafthead.decoding.verification.verifiers import Exact
from drafthead.eval.evaluator import Evaluator
from drafthead.eval.live.diagnostics import overlaps
from drafthead.eval.live.exactness import reference_probs
from drafthead.eval.replay.replayer import LIMITS, Limits
from tests.eval.evaluating import PROMPTS, asking, task
from tests.helpers import DEVICE, random_head, roots_of, scrambled

PROMPT, ANSWER = [5, 6, 7], [8, 5, 9, 10]


@pytest.mark.parametrize("sampling", [Sampling(0.7), Sampling(1.3, 12, 0.9, 1.4)], ids=str)
@torch.no_grad()
def test_the_rejection_rate_is_how_often_that_rule_accepts(tiny, sampling):
    head = random_head(tiny, "eagle3", draft_vocab_size=24)
    frozen = head.for_decoding(tiny.model)
    frozen.frozen_bias = torch.randn(24, device=DEVICE)
    found = overlaps(tiny.model, frozen, PROMPT, ANSWER, sampling)

    _, wanted = reference_probs(tiny.model, PROMPT, ANSWER, sampling)
    for count in range(1, len(ANSWER)):  # each prefix alone, ending at its root
        text = torch.tensor([PROMPT + ANSWER[:count]], device=DEVICE)
        positions = torch.arange(text.shape[1] - 1, device=DEVICE)[None]
        _, features = tiny.model.forward(text[:, :-1], positions, layers=frozen.layers)
        following = tiny.model.embed(text[:, 1:])
        state, context = frozen.begin(features, following, positions, None)
        vector = frozen.step(state, following, 0, context)[1][0, -1]
        logits, order = (frozen.output(0) @ vector + frozen.frozen_bias).sort(descending=True)
        q = (logits[: sampling.top_k] / sampling.temperature).softmax(0)
        q = q[q.cumsum(0) - q < (sampling.top_p or 2)]
        drafts = torch.multinomial(q, 40_000, replacement=True)
        ratio = wanted[count, frozen.token_ids[order[drafts]]] / (q / q.sum())[drafts]
        accepted = (torch.rand_like(ratio) < ratio).float().mean()
        assert float(found[count - 1]) == pytest.approx(float(accepted), abs=0.01)  # 4 deviations
    assert found.max() > 0.1


@pytest.mark.parametrize("kind", ["dflash2", "dspine"])
@torch.no_grad()
def test_the_rejection_rate_is_that_of_the_rescored_candidates(tiny, kind):
    head = scrambled(random_head(tiny, kind)).for_decoding(tiny.model)
    found = overlaps(tiny.model, head, PROMPT, ANSWER, Sampling(1.0))
    _, p = reference_probs(tiny.model, PROMPT, ANSWER, Sampling(1.0))
    pool, _ = expand(
        head, tiny.model.embed, roots_of(head, tiny.model, PROMPT + ANSWER[:-1]), 48, 1
    )
    wanted = pool.scores[0, 1:].exp().minimum(p[-1].to(DEVICE)[pool.tokens[0, 1:]]).sum()
    assert found[-1].item() == pytest.approx(wanted.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "temperature", "verifier"),
    [
        (None, 0.8, "typical"),
        (None, 0.8, "rejection"),
        ("redrafter_attn", 0.8, "exact"),
        ("dflash2", 0, "exact"),
    ],
)
def test_the_causes_are_those_of_a_trace_and_add_up_to_the_steps(
    tiny, trained_head, tmp_path, monkeypatch, kind, temperature, verifier
):
    head = random_head(tiny, kind, draft_vocab_size=24) if kind else trained_head
    decoder = Decoder(tiny, head, {"nodes": 6, "width": 4, "depth": 2}, verifier=verifier)
    workload = task(Sampling(temperature), PROMPTS[1:], batch_size=2)
    monkeypatch.setattr("drafthead.eval.live.diagnostics.drafting_share", lambda *_: 0)  # slow
    results = Evaluator().live(decoder, workload)
    asked = {"max_new_tokens": 16, "temperature": temperature, "seed": 0, "trace": True}
    traced = decoder.generate(["two", "three"], **asked)
    assert results["step_ends"] == Counter(step.cause for each in traced for step in each.trace)
    assert sum(results["step_ends"].values()) == results["steps"]
    assert len(results["step_ends"]) > 1
    if verifier == "exact":  # in a GPU's way, with padded chunks
        monkeypatch.setitem(LIMITS, "cpu", Limits(24, 200, True))
        assert Evaluator().replay(decoder, workload, tmp_path)["step_ends"] == results["step_ends"]
    else:
        with pytest.raises(InputError, match=f"Replay cannot score the verifier {verifier}"):
            Evaluator().replay(decoder, workload, tmp_path)


def test_replay_refuses_a_rule_whose_drafts_lack_the_noise(tiny, trained_head, tmp_path):
    class Uncoupled(Exact):
        drafts = "greedy"

    decoder = Decoder(tiny, trained_head, {"nodes": 4}, verifier=Uncoupled())
    workload = task(Sampling(1.0), PROMPTS[:1])
    assert Evaluator().live(decoder, workload)["drawn_tree"] is None
    with pytest.raises(InputError, match="whose drafts are greedy"):
        Evaluator().replay(decoder, workload, tmp_path)


def test_results_describe_the_automatic_tree_of_most_answers(tiny, trained_head, tmp_path):
    """The last call has one prompt, and so a larger tree."""
    workload = task(prompts=[asking(str(number)) for number in range(17)], batch_size=2)
    results = Evaluator().replay(Decoder(tiny, trained_head), workload, tmp_path)
    assert results["tree"]["nodes"] == FIXED_BUDGET[DEVICE.type] // 2
    assert len(results["drawn_tree"]["tokens"]) == results["tree"]["nodes"]
