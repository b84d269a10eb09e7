"""What conformance does not cover. tests/export/test_block_heads.py compares with the authors."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from drafthead import Decoder, InputError
from drafthead.data.corpus import Corpus
from drafthead.decoding.expansion import expand, top_tokens
from drafthead.drafters.dflash import DFlash
from drafthead.drafters.dspine import whiten
from drafthead.drafters.search import BeamSearch, Roots
from drafthead.kernels import ops
from drafthead.kernels.structs import Calibration, Noise
from drafthead.kernels.twins.topk import gumbel
from drafthead.models.base import ModelSpec
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.training.trainer import initialize_head
from tests.helpers import (
    DEVICE,
    random_head,
    random_prompts,
    roots_of,
    save_tiny_model,
    scrambled,
    without_stops,
)


def test_the_default_layers_are_the_papers():
    sizes = {"heads": 2, "kv_heads": 1, "head_size": 4, "mlp_size": 8, "rope_theta": 1e4}
    base = ModelSpec(None, None, 8, 16, num_layers=36, **sizes)
    head = DFlash(base, block_size=16, num_layers=5, layers=None)
    assert [index - 1 for index in head.layers] == [1, 9, 17, 25, 33]
    assert head.max_depth == 15


@torch.no_grad()
@pytest.mark.parametrize("temperature", [0.0, 0.6, 2.0])
@pytest.mark.parametrize("kind", ["dflash2", "dspine"])
def test_rescored_candidates_get_the_calibration_and_the_noise(tiny, kind, temperature):
    """With every token a candidate, the scores are a plain softmax of the rescored logits."""
    key = {"dflash2": "selector_top_k", "dspine": "transition_top_k"}[kind]
    head, model = scrambled(random_head(tiny, kind, **{key: 48})), tiny.model
    head.calibration = [Calibration(1.5, 0.7, 0.5)]
    noise = Noise(*(torch.tensor(x, device=DEVICE) for x in ([temperature], [7], [[3]])))
    roots = roots_of(head, model, *random_prompts(6), noise)
    (logits,) = head.drafted_logits(model.embed, roots, roots.tokens[..., None])
    blend, tokens = min(temperature, 1), torch.arange(48, device=DEVICE)
    a = (1.5 - 0.8 * blend) / max(temperature, 1)
    wanted = (a * logits + 0.5 * blend * gumbel(*noise[1:], tokens)).log_softmax(-1)[0, 0].topk(5)
    pool, _ = expand(head, model.embed, roots, 5, 1)
    assert pool.tokens[0, 1:].tolist() == wanted.indices.tolist()
    torch.testing.assert_close(pool.scores[0, 1:], wanted.values, atol=1e-4, rtol=1e-4)


class DepthByDepth(BeamSearch):
    def extend(self, log_probs, tokens):
        super().extend(log_probs, tokens)


@torch.no_grad()
@pytest.mark.parametrize(("width", "temperature"), [(1, 0.0), (3, 0.6), (20, 2.0)])
@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspine"])
def test_all_depths_at_once_give_the_search_by_depth(tiny, kind, width, temperature, monkeypatch):
    head, embed = scrambled(random_head(tiny, kind, draft_vocab_size=30)), tiny.model.embed
    head.calibration = [Calibration(1.5, 0.7, 0.5), Calibration(0.8, 1.2, 0.9)]
    noise = Noise(*(torch.tensor(x, device=DEVICE) for x in ([temperature], [7], [[3]])))
    roots = roots_of(head, tiny.model, *random_prompts(6), noise if temperature else None)
    search = DepthByDepth(roots, partial(top_tokens, head), width, width, 3)
    head.propose_candidates(embed, roots, search)
    monkeypatch.delattr(ops, "grow_tree")
    got = expand(head.for_decoding(tiny.model), embed, roots, width, 3)
    torch.testing.assert_close(got, (search.pool, search.frontier), atol=2e-4, rtol=0)


@torch.no_grad()
def test_a_tree_wider_than_the_candidates_has_the_other_tokens_too(tiny):
    head = scrambled(random_head(tiny, "dflash2", selector_top_k=3, draft_vocab_size=20))
    roots = roots_of(head, tiny.model, *random_prompts(6))
    pool, _ = expand(head, tiny.model.embed, roots, 20, 1)
    assert sorted(pool.tokens[0, 1:].tolist()) == head.token_ids.tolist()
    assert pool.scores[0, 1:].exp().sum().item() == pytest.approx(1, abs=1e-5)


@torch.no_grad()
def test_a_causal_block_may_end_before_its_convolutions_do(tiny):
    head = scrambled(random_head(tiny, "dflash2", causal=True, conv_kernel_size=4))
    roots = roots_of(head, tiny.model, *random_prompts(6))
    short, whole = (head.run_block(tiny.model.embed, roots, depth) for depth in (1, 3))
    torch.testing.assert_close(short, whole[:, :, :1], atol=1e-4, rtol=1e-4)


def test_a_frozen_head_takes_its_draft_vocabularys_rows_to_another_device(tiny):
    head = random_head(tiny, "dspine", draft_vocab_size=20).for_decoding(tiny.model)
    assert head.to("meta").rows.is_meta
    assert "rows" not in head.state_dict()


@pytest.mark.parametrize("option", ["own_embedding", "own_output"])
def test_a_new_head_cannot_own_a_matrix_that_would_stay_zero(tiny, option):
    head, corpus = random_head(tiny, "dspine", **{option: True}), Corpus.of([random_prompts(4, 4)])
    with pytest.raises(InputError, match=f"drafter.{option} is for imported heads"):
        initialize_head(tiny.model, head, corpus)


def test_codes_are_whitened_directions_of_the_output_rows():
    rows = torch.randn(100, 8) * torch.tensor([9, 5, 3, 2, 1, 1, 1, 1.0]) + 2
    codes, axes = whiten(rows, 4)
    left, _, right = torch.linalg.svd((unit := F.normalize(rows)) - unit.mean(0), False)
    wanted = F.normalize(left[:, :4])  # up to a rotation, which changes no cosine
    torch.testing.assert_close(codes @ codes.T, wanted @ wanted.T, atol=1e-3, rtol=0)
    torch.testing.assert_close(axes.T @ axes, right[:4].T @ right[:4], atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["dspark", "dflash2", "dspine"])
def test_the_kernels_give_the_twins_gradients_and_tree(tiny, kind):
    pytest.importorskip("triton")
    head = scrambled(random_head(tiny, kind, block_size=2 + (kind != "dspark"), window=4))
    frozen, results = head.for_decoding(tiny.model), []
    tokens = torch.tensor(random_prompts(7), device=DEVICE)
    positions = torch.arange(7, device=DEVICE)[None]
    hidden, features = tiny.model.forward(tokens, positions, layers=head.layers)
    for backend in ("triton", "twins"):
        with ops.using(backend):
            state, context = head.begin(features, hidden, positions, None)
            roots = Roots(tokens[:, 1:], tuple(x[:, :-1] for x in state), context)
            states = head.run_block(tiny.model.embed, roots, 2)
            weights = [head.fc.weight, head.blocks[0].qkv.weight]
            gradients = torch.autograd.grad((states * hidden[:, 1:, None]).sum(), weights)
            with torch.no_grad():
                state, context = frozen.begin(features, hidden, positions, frozen.new_cache(1, 16))
                roots = Roots(tokens[:, -1:], tuple(x[:, -2:-1] for x in state), context)
                results.append((gradients, *expand(frozen, tiny.model.embed, roots, 2, 2)[0]))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_a_head_size_that_is_no_power_of_two_drafts_as_in_replay(tmp_path):
    base = without_stops(load_pretrained(save_tiny_model(tmp_path, head_dim=6), "float32", DEVICE))
    decoder = Decoder(base, scrambled(random_head(base, "dflash")), {"nodes": 6, "width": 2})
    (prompt,) = random_prompts(5)
    (result,) = decoder.generate([prompt], max_new_tokens=2, trace=True)
    roots = roots_of(decoder.head, base.model, [*prompt, result.token_ids[0]])
    with torch.no_grad():
        want = decoder.tree.build(decoder.head, base.model.embed, roots).draft_probs[0].tolist()
    assert result.trace[0].draft_probs == pytest.approx(want, abs=1e-4)


def test_a_block_fits_after_the_last_position_of_the_context(tiny):
    head, prompt = random_head(tiny, "dflash", block_size=32), random_prompts(380)
    ours, plain = (Decoder(tiny, h, {"nodes": 2}).generate(prompt)[0] for h in (head, None))
    assert ours.token_ids == plain.token_ids


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("dflash", {"block_size": 1}, "drafter.block_size"),
        ("dflash", {"window": 4}, "drafter.window"),
        ("dflash", {"mask_token_id": 48}, "drafter.mask_token_id"),
        ("dflash", {"layers": [3]}, "drafter.layers"),
        ("dflash", {"full_layers": 1}, "drafter.full_layers must be a list"),
        ("dspark", {"markov_rank": 0}, "drafter.markov_rank"),
        ("dflash2", {"conv_group_size": 5}, "does not divide"),
        ("dspine", {"transfer_dim": 33}, "drafter.transfer_dim"),
        ("dspine", {"causal": False}, "needs causal"),
        ("dspine", {"transfer_dims": 3}, "do not suit.*transfer_dims"),
    ],
)
def test_a_bad_option_is_named(tiny, kind, options, cause):
    with pytest.raises(InputError, match=cause):
        random_head(tiny, kind, **options)
