"""The plugin's arithmetic, in a small engine that batches and caches as vLLM does."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from drafthead import load_head
from drafthead.decoding.trees import Beam
from drafthead.drafters import layers
from drafthead.drafters.base import call_step
from drafthead.export import vllm
from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS
from drafthead.vllm_plugin.chain import Chain
from tests.helpers import DEVICE, random_head, random_prompts, roots_of, scrambled

WINDOW, BLOCK, LENGTH, CHUNK = 11, 4, 3, 7
HEADS = {
    "flagship": ("redrafter_attn", {"width": 128, "draft_vocab_size": 40, "layers": [2, 0, 2]}),
    "no n-grams": ("redrafter_attn", {"width": 64, "ngram_rows": 0, "train_output": True}),
    "redrafter": ("redrafter", {"exit_dim": 24, "draft_vocab_size": 40}),
    "no rnn": ("redrafter", {"rnn": False}),
}


def ints(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


class Engine:
    """Its batches end in a row of padding, whose attention is NaN."""

    def __init__(self, model, head):
        self.model, self.layers = model, sorted(set(head.layers))
        self.chain = Chain(head, lambda ids: model.embed(ids.long()), self.attend, 64, 8)
        self.pages, self.rows = {}, []  # the slots that each row of the batch sees, its own last

    def attend(self, queries, keys, values):
        assert FROZEN_WEIGHTS  # or the kernels would be launched without PDL
        out = torch.full_like(queries, torch.nan)
        if keys is not None:
            for row, slots in enumerate(self.rows):
                self.pages[slots[-1]] = torch.stack([keys[row], values[row]])
        for row, slots in enumerate(self.rows):
            cached = torch.stack([self.pages[slot] for slot in slots[-WINDOW:]], dim=1)
            k, v = cached.unflatten(-1, (-1, 64)).transpose(1, 2)
            out[row] = F.scaled_dot_product_attention(queries[row].view(-1, 1, 64), k, v).flatten()
        return out

    def propose(self, requests):
        """Each has its blocks, its tokens, where this step's start, how many of them are accepted,
        and the token after those. Returns the chains, and the logits of their last tokens.
        """
        features, tokens, following, positions, last, self.rows = [], [], [], [], [], []
        for blocks, text, start, end, next_token in requests:
            whole = ints([text]), ints([range(len(text))])
            features.append(self.model.forward(*whole, layers=self.layers)[1][0, start:])
            last.append(len(tokens) + end - start - 1)
            tokens += text[start:]
            following += [*text[start + 1 : end], next_token, *[5] * (len(text) - end)]
            positions += range(start, len(text))
            slots = [blocks[at // BLOCK] * BLOCK + at % BLOCK for at in range(len(text))]
            self.rows += [slots[: at + 1] for at in range(start, len(text))]
        *by_layer, final = F.pad(torch.cat(features), (0, 0, 0, 1)).chunk(len(self.layers) + 1, 1)
        chain = self.chain
        chain.read(ints([*tokens, 0], torch.int32), final, by_layer)
        padded = ints([*following, 0], torch.int32), ints([*positions, 0])
        vectors = chain.begin(*padded, ints(last + [0] * (8 - len(last))))[[*last, -1]]
        self.rows, drafts = [self.rows[row] for row in last], [chain.top_tokens(vectors)]
        for _ in range(LENGTH - 1):
            vectors = chain.step(drafts[-1].int())
            drafts.append(chain.top_tokens(vectors))
        return torch.stack(drafts, 1)[:-1].tolist(), chain.logits(vectors)[:-1]


def ours(head, model, text):
    """Our decoder's chain after the text, and the log-probabilities of its last token."""
    roots = roots_of(head, model, text)
    path, state = Beam(1, LENGTH).build(head, model.embed, roots).tokens, roots.state
    for depth in range(LENGTH):
        state, x = call_step(head, model.embed, state, path[:, depth, None], depth, roots.context)
    logits = x[0, 0] @ head.output(0).T + (0 if head.frozen_bias is None else head.frozen_bias)
    whole = logits.new_full([model.spec.vocab_size], -torch.inf)
    whole[slice(None) if head.token_ids is None else head.token_ids] = logits
    return path[0, 1:].tolist(), whole.log_softmax(-1)


def exported(base, folder, name):
    kind, options = HEADS[name]
    head = scrambled(random_head(base, kind, **options))
    vllm.write_head(head, folder, None, str(base.folder), LENGTH)
    return head.for_decoding(base.model), load_head(folder).to(DEVICE)


@pytest.fixture(autouse=True)
def short_window(monkeypatch):
    monkeypatch.setattr(layers.causal_span, "__defaults__", (WINDOW,))
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", HEADS)
def test_the_chains_are_our_decoders(tiny, tmp_path, name):
    """With prefills in chunks beside decoding, every count of rejections, and a shared prefix."""
    head, served = exported(tiny, tmp_path, name)
    engine, order = Engine(tiny.model, served), random.Random(0)
    texts, blocks = random_prompts(1, 5, 17), order.sample(range(48), 48)
    tables, done, drafts = [blocks[i::4] for i in range(4)], [0, 0, 0], {}
    accepted, checked = itertools.cycle(range(LENGTH + 1)), 0
    for step in range(7):
        if step == 3:  # three blocks and the token after them are the same, so they are shared
            texts.append(texts[2][: 3 * BLOCK + 1] + random_prompts(2)[0])
            tables[3][:3] = tables[2][:3]
            done.append(3 * BLOCK)
        batch, requests = order.sample(range(len(texts)), len(texts)), []
        for i in batch:
            text, start = texts[i] + drafts.get(i, []), done[i]
            if i not in drafts and start + CHUNK < len(text):
                done[i] += CHUNK
                text = text[: done[i]]
            else:
                done[i] = len(texts[i]) + (next(accepted) if i in drafts else 0)
                texts[i] = text[: done[i]] + random_prompts(1)[0]
            requests.append((tables[i], text, start, done[i], texts[i][done[i]]))
        for i, chain, logits in zip(batch, *engine.propose(requests), strict=True):
            wanted, log_probs = ours(head, tiny.model, texts[i][: done[i] + 1])
            assert chain == wanted
            torch.testing.assert_close(logits.log_softmax(-1), log_probs, atol=2e-3, rtol=0)
            checked += 1
            if done[i] + 1 == len(texts[i]):  # or its prefill goes on
                drafts[i] = chain
    assert checked == 25
    assert len(drafts) == 4


@pytest.mark.parametrize("name", ["flagship", "redrafter"])
def test_the_kernels_draft_the_same_from_an_engines_tensors(tiny, tmp_path, name):
    pytest.importorskip("triton")
    head, served = exported(tiny, tmp_path, name)
    texts = random_prompts(3, 6)
    requests = [([i, i + 2], text[:-1], 0, len(text) - 1, text[-1]) for i, text in enumerate(texts)]
    with ops.using("triton"):
        chains, _ = Engine(tiny.model, served).propose(requests)
    assert chains == [ours(head, tiny.model, text)[0] for text in texts]


def test_the_hash_of_a_large_token_id_does_not_overflow(tiny):
    head = scrambled(random_head(tiny, "redrafter_attn", train_output=True))
    found = []
    for dtype in (torch.int32, torch.int64):
        chain = Chain(head, lambda ids: tiny.model.embed(ids % 48), lambda q, k, v: q, 4, 1)
        tokens, states = ints([150_000], dtype), torch.ones(1, 32, device=DEVICE)
        chain.read(tokens, states, [states] * 3)
        found.append(torch.cat([chain.begin(tokens, ints([0]), ints([0])), chain.step(tokens)]))
    assert torch.equal(*found)
