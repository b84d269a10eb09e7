import pytest
import torch

from drafthead import InputError
from tests.helpers import DEVICE, random_head


def silu(x):
    return x / (1 + torch.exp(-x))


def paper_logits(weights, h, embeddings, layers):
    """The equations of Cheng et al. (2024) for one position, in float64."""
    w = {name: tensor.double() for name, tensor in weights.items()}
    s = torch.zeros_like(h)
    for e in embeddings:
        if "rnn_w.weight" in w:
            s = silu(w["rnn_w.weight"] @ e + w["rnn_u.weight"] @ s + w["rnn_u.bias"])
        else:
            s = s + e
        x = torch.cat([h, s])
        if "input_proj.weight" in w:
            x = w["input_proj.weight"] @ x + w["input_proj.bias"]
        for i in range(layers):
            x = x + silu(w[f"blocks.{i}.weight"] @ x + w[f"blocks.{i}.bias"])
        yield w["lm_head.weight"] @ x


@pytest.mark.parametrize("rnn", [True, False])
@pytest.mark.parametrize(("exit_dim", "layers"), [(None, 2), (80, 1), (64, 0)])
@torch.no_grad()
def test_the_logits_follow_the_papers_equations(tiny, rnn, exit_dim, layers):
    head = random_head(tiny, rnn=rnn, exit_dim=exit_dim, num_layers=layers)
    h, embeddings = torch.randn(1, 1, 32).to(DEVICE), torch.randn(4, 1, 1, 32).to(DEVICE)
    expected = paper_logits(
        head.state_dict(), h[0, 0].double(), embeddings[:, 0, 0].double(), layers
    )
    state, context = head.begin(h, embeddings[0], torch.zeros(1, 1, device=DEVICE).long(), None)
    for depth, logits in enumerate(expected):
        state, vectors = head.step(state, embeddings[depth], depth, context)
        ours = head.output(depth) @ vectors[0, 0]
        torch.testing.assert_close(ours, logits.float(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("rnn", [True, False])
@pytest.mark.parametrize("exit_dim", [None, 64, 80])
def test_the_head_has_the_papers_weights_and_no_others(tiny, rnn, exit_dim):
    head = random_head(tiny, rnn=rnn, exit_dim=exit_dim, num_layers=1)
    expected = {"blocks.0.weight", "blocks.0.bias", "lm_head.weight"}
    if rnn:
        expected |= {"rnn_w.weight", "rnn_u.weight", "rnn_u.bias"}
    if exit_dim == 80:
        expected |= {"input_proj.weight", "input_proj.bias"}
    assert head.state_dict().keys() == expected
    assert head.output(0).shape == (48, exit_dim or 64)


@pytest.mark.parametrize(("asked", "rows"), [(16, 16), (4096, 48)])
def test_a_draft_vocabulary_narrows_the_output_and_never_widens_it(tiny, asked, rows):
    head = random_head(tiny, draft_vocab_size=asked)
    assert len(head.output(0)) == rows
    assert (head.token_ids is None) == (rows == 48)


@pytest.mark.parametrize(
    ("name", "value"), [("exit_dim", 0), ("num_layers", -1), ("rnn", "no"), ("draft_vocab_size", 0)]
)
def test_a_bad_option_is_refused_by_name(tiny, name, value):
    with pytest.raises(InputError, match=f"drafter.{name}"):
        random_head(tiny, **{name: value})
