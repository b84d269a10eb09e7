import ast
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import drafthead
from drafthead import Decoder, InputError, check_drafter
from drafthead.testing.conformance import CHECKS
from tests.drafters import outside_drafters
from tests.drafters.outside_drafters import Block, LanguageModel
from tests.helpers import DEVICE, random_prompts, without_stops

OPTIONS = {Block: {"size": 3, "depth": 2}, LanguageModel: {"width": 32, "depth": 2}}


@pytest.mark.parametrize("cls", OPTIONS)
def test_a_block_drafter_and_a_language_model_pass_every_check(cls):
    assert len(check_drafter(cls, OPTIONS[cls])) == len(CHECKS)


def test_they_import_public_names_alone():
    public = {"drafthead": drafthead.__all__, "drafthead.nn": drafthead.nn.__all__}
    source = ast.parse(Path(outside_drafters.__file__).read_bytes())
    ours = [n for n in source.body if isinstance(n, ast.ImportFrom) and "drafthead" in n.module]
    assert len(ours) == 2
    assert all(name.name in public[node.module] for node in ours for name in node.names)


def test_a_block_drafter_runs_its_backbone_once_a_step(tiny, monkeypatch):
    decoder = Decoder(tiny, Block(tiny.model.spec, **OPTIONS[Block]), {"nodes": 12, "depth": 3})
    decoder.generate("ab", max_new_tokens=2, trace=True)  # which captures the graphs, on a GPU
    calls, block = [], decoder.head._block
    monkeypatch.setattr(decoder.head, "_block", lambda *a: calls.append(1) or block(*a))
    result = decoder.generate("ab", max_new_tokens=12, trace=True)
    drafts = len(calls) / 2  # a trace drafts again, for the rank of the base model's token
    assert 0 <= drafts - result.steps <= (DEVICE.type == "cuda")  # a GPU runs one step ahead


def whole_text_probabilities(head, ids):
    """Of the token after `ids`, with no cache."""
    tokens = torch.tensor([ids], device=DEVICE)
    x, positions = head.embedding(tokens), torch.arange(len(ids), device=DEVICE)[None]
    for block in head.blocks:
        q, k, v = (part.transpose(1, 2).contiguous() for part in block.project(x, positions))
        x = block.finish(x, F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2))
    return head.lm_head(head.norm(x))[0, -1].softmax(-1)


@torch.no_grad()
def test_a_trace_has_the_draft_probabilities_of_a_language_model_that_sees_the_whole_text(tiny):
    head = LanguageModel(tiny.model.spec, **OPTIONS[LanguageModel]).to(DEVICE)
    decoder = Decoder(without_stops(tiny), head, {"nodes": 14, "width": 2, "depth": 3})
    (prompt,) = random_prompts(9)
    (result,) = decoder.generate([prompt], max_new_tokens=6, trace=True)
    length = 1
    for step, run in zip(result.trace, result.runs, strict=True):
        texts = [prompt + result.token_ids[:length]]
        assert step.draft_probs[0] == 1
        for token, parent, got in list(
            zip(step.tokens, step.parents, step.draft_probs, strict=True)
        )[1:]:
            assert got == pytest.approx(
                whole_text_probabilities(head, texts[parent])[token].item(), rel=1e-3
            )
            texts.append([*texts[parent], token])
        length += run


class Short(Block):
    def propose_candidates(self, embed, roots, search):
        search.extend(*search.top_tokens(self._block(embed, roots)[:, :, 0]))


def test_a_drafter_that_skips_a_depth_is_told(tiny):
    decoder = Decoder(tiny, Short(tiny.model.spec, **OPTIONS[Block]), {"nodes": 8, "depth": 3})
    with pytest.raises(InputError, match=r"once for each of search.depth=3 depths, not 1 times"):
        decoder.generate([[5, 6]])


class OnlyProposes(drafthead.Drafter):
    begin, output, propose_candidates = Block.begin, Block.output, Block.propose_candidates


def test_step_is_needed_unless_both_its_callers_are_overridden():
    with pytest.raises(InputError, match="it lacks step"):
        check_drafter(OnlyProposes)
