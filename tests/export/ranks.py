"""A forward pass over TensorRT-LLM rank files, from their config alone, as its layers define it."""

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.export.exporting import config_of


def rotated_attention(q, k, v, positions, theta):
    """Causal, on [T, heads, D]. Returns [T, heads * D]."""
    angles = positions[:, None, None] * theta ** -(torch.arange(0, q.shape[-1], 2) / q.shape[-1])

    def turn(x):
        turned = torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    heads_first = (x.transpose(0, 1) for x in (turn(q), turn(k), v))
    seen = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    return seen.transpose(0, 1).flatten(1)


class Ranks:
    def __init__(self, folder):
        self.config = config_of(folder)
        self.tp, self.pp = (self.config["mapping"][key] for key in ("tp_size", "pp_size"))
        assert len(list(folder.glob("rank*"))) == self.config["mapping"]["world_size"]
        self.files = [load_file(folder / f"rank{r}.safetensors") for r in range(self.tp * self.pp)]
        self.unread = {(r, name) for r, file in enumerate(self.files) for name in file}

    def get(self, rank, name):
        self.unread.discard((rank, name))
        tensor = self.files[rank][name]
        assert tensor.dtype in (torch.int8, getattr(torch, self.config["dtype"]))
        return tensor.float()

    def same(self, ranks, name):
        first, *others = (self.get(rank, name) for rank in ranks)
        assert all(torch.equal(first, other) for other in others)
        return first

    def weight(self, rank, name):
        """[out, in]"""
        weight = self.get(rank, f"{name}.weight")
        if self.files[rank][f"{name}.weight"].dtype == torch.int8:
            return (weight * self.get(rank, f"{name}.per_channel_scale")).T
        return weight

    def column(self, ranks, name, x, bias):
        """Each rank's outputs."""
        biases = [self.get(rank, f"{name}.bias") if bias else None for rank in ranks]
        return [F.linear(x, self.weight(r, name), b) for r, b in zip(ranks, biases, strict=True)]

    def row(self, ranks, name, parts, bias):
        total = sum(x @ self.weight(r, name).T for r, x in zip(ranks, parts, strict=True))
        return total + self.same(ranks, f"{name}.bias") if bias else total

    def gathered(self, ranks, name, x, bias):
        parts = self.column(ranks, name, x, bias)
        assert len({part.shape for part in parts}) == 1
        return torch.cat(parts, dim=-1)

    def embed(self, tokens):
        name, ranks = "transformer.vocab_embedding.weight", range(self.tp)
        if not self.config["use_parallel_embedding"]:
            return self.same(ranks, name)[tokens]
        tables = [self.get(rank, name) for rank in ranks]
        assert len({table.shape for table in tables}) == 1
        return torch.cat(tables, dim=self.config["embedding_sharding_dim"])[tokens]

    def norm(self, ranks, name, x):
        weight = self.same(ranks, f"{name}.weight")
        return F.rms_norm(x, x.shape[-1:], weight, self.config["norm_epsilon"])

    def layer(self, ranks, at, x, positions, vision):
        config = self.config
        attn_bias, mlp_bias = config["attn_bias"], config["mlp_bias"]

        def by_expert(compute):
            if vision is None:
                return compute("")
            return torch.where(vision[:, None], compute("vis_"), compute(""))

        def attend(qkv):
            heads = config["num_attention_heads"] // self.tp
            kv_heads = -(-config["num_key_value_heads"] // self.tp)
            parts = qkv.unflatten(1, (-1, config["head_size"])).split([heads, *[kv_heads] * 2], 1)
            return rotated_attention(*parts, positions, config["rotary_base"])

        def mlp(vis):
            fc, gate = (
                self.column(ranks, f"{at}.{vis}mlp.{n}", y, mlp_bias) for n in ("fc", "gate")
            )
            inner = [F.silu(a) * b for a, b in zip(fc, gate, strict=True)]
            return self.row(ranks, f"{at}.{vis}mlp.proj", inner, mlp_bias)

        y = self.norm(ranks, f"{at}.input_layernorm", x)
        qkv = by_expert(lambda v: self.gathered(ranks, f"{at}.attention.{v}qkv", y, attn_bias))
        seen = [attend(part) for part in qkv.chunk(self.tp, dim=1)]
        dense_bias = attn_bias and "qwen_type" not in config
        x = x + by_expert(lambda v: self.row(ranks, f"{at}.attention.{v}dense", seen, dense_bias))
        y = self.norm(ranks, f"{at}.post_layernorm", x)
        return x + by_expert(mlp)

    def forward(self, x, positions=None, vision=None):
        """From embeddings [T, H]: the final hidden states, and the logits."""
        positions = torch.arange(len(x)) if positions is None else positions
        for stage in range(self.pp):
            ranks = range(stage * self.tp, (stage + 1) * self.tp)
            for index in range(self.config["num_hidden_layers"] // self.pp):
                x = self.layer(ranks, f"transformer.layers.{index}", x, positions, vision)
        hidden = self.norm(ranks, "transformer.ln_f", x)
        logits = self.gathered(ranks, "lm_head", hidden, False)
        return hidden, logits[:, : self.config["vocab_size"]]

    def draft(self, hidden, embeddings, depths=3):
        """[depths, T, V], as `draft_logits`."""
        config, state, logits = self.config, torch.zeros_like(hidden), []

        def linear(name, x, bias=True):
            return self.gathered(range(self.tp), f"drafter.{name}", x, bias)

        for e in (embeddings[d : d + len(hidden)] for d in range(depths)):
            if config["redrafter_is_rnn"]:
                state = F.silu(linear("rnn_w", e, False) + linear("rnn_u", state))
            else:
                state = state + e
            x = torch.cat([hidden, state], dim=-1)
            if config["redrafter_exit_dim"] != 2 * config["redrafter_hidden_size"]:
                x = linear("input_proj", x)
            for index in range(config["redrafter_num_layers"]):
                x = x + F.silu(linear(f"layers.{index}.linear", x))
            logits.append(linear("lm_head", x, False)[:, : config["vocab_size"]])
        return torch.stack(logits)
