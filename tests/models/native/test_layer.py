"""A hybrid family needs only a mixer and a row of the table. LFM2 stands for one here."""

from dataclasses import dataclass

import pytest
import torch

from drafthead.models.cache import KVState
from drafthead.models.loading.config import FULL
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.models.native.attention import AttentionSpec
from drafthead.models.native.families import FAMILIES, Family
from drafthead.models.native.feed_forward import SwiGLUSpec
from drafthead.models.native.layer import Mixer, linear_shapes
from drafthead.models.native.linear import InputLinear, OutputLinear
from tests.helpers import DEVICE
from tests.models import families

TAPS = 3


@dataclass(frozen=True)
class ShortConv(Mixer):
    """A gated causal convolution. Its state is each token's input, kept as one head's keys."""

    in_proj: InputLinear
    taps: torch.Tensor  # [TAPS, H], the newest token's first
    out: OutputLinear

    def new_state(self, layers, batch, slots, like):
        return KVState.empty(layers, 1, self.taps.shape[1], batch, slots, like)

    def metadata(self, inputs):
        """The slots to write, those to read for each tap [B, N, TAPS], and which taps count."""
        back = torch.arange(TAPS, device=inputs.tokens.device)
        positions = inputs.positions[..., None] - back
        sources = inputs.slots[..., None] - back
        if inputs.tree_mask is not None:  # an ancestor in the tree, or else a committed token
            at_position = positions[..., None] == inputs.positions[:, None, None]
            is_source = at_position & inputs.tree_mask[:, :, None]
            in_tree = (is_source * inputs.slots[:, None, None]).sum(-1)
            sources = torch.where(is_source.any(-1), in_tree, positions)
        return inputs.slots, sources.clamp(min=0), positions >= 0

    def forward(self, stream, metadata, state):
        slots, sources, counts = metadata
        in_gate, out_gate, x = self.in_proj(stream).chunk(3, dim=-1)
        history, batch = state[0, :, 0], torch.arange(len(x), device=x.device)[:, None]
        history[batch, slots] = in_gate * x
        window = history[batch[..., None], sources] * counts[..., None]
        return self.out(out_gate * (window * self.taps).sum(2), residual=stream.x)


class ShortConvSpec:
    norm = "operator_norm"

    def shapes(self, config):
        hidden = config.hidden_size
        return {
            **linear_shapes(config, "conv.in_proj", 3 * hidden, hidden, bias=False),
            **linear_shapes(config, "conv.out_proj", hidden, hidden, bias=False),
            "conv.conv.weight": (hidden, 1, TAPS),
        }

    def load(self, loader, index):
        return ShortConv(
            loader.input_linear(index, self.norm, *loader.joined(index, ["conv.in_proj"])),
            loader.tensor(loader.path(index, "conv.conv.weight"))[:, 0].T.flip(0),
            loader.output_linear(*loader.joined(index, ["conv.out_proj"])),
        )


ATTENTION = AttentionSpec(
    norm="operator_norm",
    out="self_attn.out_proj",
    qkv_bias=False,
    out_bias=False,
    qk_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
)
LFM2 = Family(
    {FULL: ATTENTION, "conv": ShortConvSpec()},
    SwiGLUSpec("ffn_norm", ("feed_forward.w1", "feed_forward.w3"), "feed_forward.w2"),
    final_norm="model.embedding_norm",
)


@pytest.fixture
def hybrid(folder, monkeypatch):
    monkeypatch.setitem(FAMILIES, "lfm2", LFM2)
    module = families.random_module(
        "lfm2",
        num_hidden_layers=4,
        layer_types=["conv", FULL, "conv", FULL],
        block_auto_adjust_ff_dim=False,
        tie_word_embeddings=False,
        hidden_act="silu",
        rms_norm_eps=1e-5,
    )
    module.save_pretrained(folder)
    return load_pretrained(folder, "float32", DEVICE), families.module_logits(module)


def test_two_kinds_of_mixer_keep_a_state_each_and_give_transformers_logits(hybrid):
    base, reference = hybrid
    shapes = [tuple(state.data.shape) for state in base.model.new_cache(1, 5).states]
    assert shapes == [(2, 2, 1, 1, 5, 32), (2, 2, 1, 2, 5, 8)]
    families.check_logits(base.model, reference)
    families.check_tree_pass(base.model, reference)
    families.check_chunked_prefill(base.model, reference)


def test_each_mixer_commits_the_accepted_path(hybrid, folder):
    families.check_decoding(*hybrid, folder)
