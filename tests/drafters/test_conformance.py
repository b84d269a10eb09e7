"""What every drafter must do. A new module in drafters/ is tested here without being named."""

import pytest
import torch
from torch import nn

from drafthead import Drafter, InputError, check_drafter, load_head
from drafthead.data.packing import pack
from drafthead.decoding.decoder import TreeDecoder
from drafthead.drafters.storage.loading import built_in_kinds
from drafthead.drafters.storage.saving import save_head
from drafthead.kernels import ops
from drafthead.kernels.structs import Calibration
from drafthead.testing.conformance import CHECKS
from drafthead.testing.harness import Harness
from drafthead.training.losses import LossSettings
from drafthead.training.objective import Objective
from tests.helpers import DEVICE, small_options


def options_of(kind):
    return small_options(kind) | {"draft_vocab_size": 40}


@pytest.mark.parametrize("kind", sorted(built_in_kinds()))
def test_a_built_in_drafter_passes_every_check(kind):
    state = torch.get_rng_state()
    assert len(check_drafter(built_in_kinds()[kind], options_of(kind))) == len(CHECKS)
    assert torch.equal(state, torch.get_rng_state())


# The block drafters have shorter tests of these, in test_block_drafters.py.
@pytest.fixture(scope="module", params=[k for k, cls in built_in_kinds().items() if cls.step])
def harness(request, tiny):
    torch.manual_seed(0)
    harness = Harness(tiny, built_in_kinds()[request.param], options_of(request.param))
    harness.train()
    return harness


def test_the_checks_meet_drafts_that_are_often_accepted_and_often_not(tiny, harness):
    prompts = [harness.text.example(i)[0] for i in range(4)]
    results = TreeDecoder(tiny, harness.head, harness.tree).generate(prompts, max_new_tokens=24)
    assert results[0].tokens_per_step > 1
    assert len({run for result in results for run in result.runs}) > 2


def test_a_saved_head_keeps_its_class_and_calibration(harness, tmp_path, monkeypatch):
    monkeypatch.setattr(head := harness.head, "calibration", [Calibration(1.5, 0.75, 0.5)])
    save_head(head, tmp_path / "head")
    loaded = load_head(tmp_path / "head")
    assert (type(loaded), loaded.calibration) == (type(head), head.calibration)


@pytest.mark.parametrize("kind", ["ce", "adaptive"])
def test_the_kernels_give_the_twins_loss_and_gradients(tiny, harness, kind):
    pytest.importorskip("triton")
    objective = Objective(tiny.model, harness.head, LossSettings(kind, harness.depth, 0.85))
    row, results = pack(harness.text, [0]).to(DEVICE), []
    for backend in ("triton", "twins"):
        with ops.using(backend):
            loss, _ = objective(row)
            weights = [p for p in harness.head.parameters() if p.requires_grad]
            results.append((loss, torch.autograd.grad(loss, weights, materialize_grads=True)))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-3)


class Sound(Drafter):
    def __init__(self, base):
        super().__init__(base)
        self.mix = nn.Linear(2 * base.hidden_size, base.hidden_size)
        self.lm_head = nn.Linear(base.hidden_size, self.vocab_size, bias=False)

    def begin(self, features, next_embeddings, positions, cache):
        return (self.read(features),), None

    def read(self, features):
        return features

    def step(self, state, embeddings, depth, context):
        s = torch.tanh(self.mix(torch.cat([state[0], embeddings], dim=-1)))
        return (s,), s

    def output(self, depth):
        return self.lm_head.weight


class BareState(Sound):
    def begin(self, features, next_embeddings, positions, cache):
        return features, None


class Transposed(Sound):
    def output(self, depth):
        return self.lm_head.weight.T


class Branches(Sound):
    def read(self, features):
        return features if features.sum() > 0 else -features


class Masks(Sound):
    def read(self, features):
        return features - features[features > 0].mean()


class Stuck(Sound):
    def output(self, depth):
        return self.lm_head.weight * 0


class Peeks(Sound):
    def read(self, features):
        return features + features.roll(-2, 1)


class Forgets(Sound):
    """It reads the position before, which in decoding it would have to keep in a cache."""

    def begin(self, features, next_embeddings, positions, cache):
        before = torch.cat([features[:, :1] * 0, features[:, :-1]], dim=1)
        return (features + before * (positions > 0)[..., None],), None


class Unsaved(Sound):
    def __init__(self, base):
        super().__init__(base)
        self.register_buffer("gain", torch.rand(base.hidden_size), persistent=False)

    def read(self, features):
        return features * self.gain


class KeepsAnOption(Sound):
    def __init__(self, base, *, width):
        super().__init__(base)


class Unfinished(Drafter):
    def output(self, depth):
        return None


def test_a_drafter_from_outside_passes_by_its_class_or_its_path():
    assert check_drafter(f"{__name__}.Sound") == [check.__doc__ for check in CHECKS]


@pytest.mark.parametrize(
    ("drafter", "options", "fault"),
    [
        (BareState, {}, "pair from begin"),
        (Transposed, {}, r"shape \(32, 48\)"),
        (Branches, {}, "on the host .__bool__ in read"),
        (Masks, {}, "on the host"),
        (Stuck, {}, "does not learn"),
        (Peeks, {}, "a later token"),
        (Forgets, {}, "between training and decoding"),
        (Unsaved, {}, "saved and loaded"),
        (KeepsAnOption, {"width": 3}, "pass all its options"),
        (Sound, {"width": 3}, "do not suit"),
        (Unfinished, {}, "lacks begin, step"),
        (nn.Linear, {}, "not a drafter"),
        (3, {}, "takes a drafter's class"),
    ],
)
def test_a_fault_is_named(drafter, options, fault):
    with pytest.raises(InputError, match=fault):
        check_drafter(drafter, options)
