import itertools
import json
import sys
from importlib.resources import files
from unittest.mock import Mock

import pytest
import torch
from omegaconf import OmegaConf

from drafthead.drafters.storage.saving import save_head
from drafthead.eval.perf.shapes import random_model
from drafthead.eval.perf.throughput import lengthened
from drafthead.loading import Decoder
from tests.commands.running import assert_one_sentence, command, succeed
from tests.helpers import DEVICE, save_tiny_model, write_jsonl

SHAPE = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SMALL = [*(f"shape.{key}={value}" for key, value in SHAPE.items()), "repeats=2", "output_dir=run"]


def bench(folder, *arguments):
    succeed(folder, "bench", *SMALL, *arguments)
    return json.loads((folder / "run/bench.json").read_bytes())


def test_any_shape_is_timed_with_random_weights(tmp_path):
    sizes = ["context=20", "rows=4", "train_tokens=32", "train_length=16", "tree.nodes=6"]
    results = bench(tmp_path, "parts=[kernels,step,training]", *sizes)
    assert len(results["kernels"]) == 9
    for spread in (row["twin µs"] for row in results["kernels"]):
        assert 0 < spread["low"] <= spread["median"] <= spread["high"]
    plain, drafting, *_ = results["step"]
    assert (plain["plain steps"], drafting["work"]) == (1, "step of 6 nodes, depth 3")
    assert results["training"][0]["tokens/s"]["median"] > 0


@pytest.mark.parametrize("name", ["smollm3_3b", "qwen3_8b"])
def test_a_shape_has_its_own_familys_layers(name):
    shape = OmegaConf.load(files("drafthead.configs") / f"shape/{name}.yaml")
    model = random_model({**shape, **SHAPE, "num_hidden_layers": 4}, torch.float32, DEVICE)
    first, *_, last = (layer.mixer for layer in model.layers)
    assert (first.qk_norms is not None) == (name == "qwen3_8b")
    assert (last.rope is not first.rope) == (name == "smollm3_3b")


def test_a_hybrids_shape_is_timed_once_it_has_an_attention_layer(tmp_path):
    heads = ["shape.linear_num_key_heads=1", "shape.linear_num_value_heads=1", "shape.head_dim=8"]
    settings = ["shape=qwen3_5_9b", *heads, "parts=step", "context=20", "tree.nodes=6"]
    assert "layer of attention" in command(tmp_path, "bench", *SMALL, *settings).err
    assert bench(tmp_path, *settings, "shape.num_hidden_layers=4")["step"][0]["plain steps"] == 1


def test_the_floor_counts_a_recurrent_state_once(tmp_path, monkeypatch):
    monkeypatch.setattr("drafthead.eval.perf.steps.bytes_per_millisecond", lambda _: 1)
    heads = ["shape.linear_num_key_heads=1", "shape.linear_num_value_heads=1", "shape.head_dim=8"]
    settings = ["shape=qwen3_5_9b", *heads, "shape.num_hidden_layers=4", "model.dtype=float32"]
    short, long = (
        bench(tmp_path, *settings, "parts=step", "tree.nodes=1", f"context={n}")["step"][-1]["ms"]
        for n in (20, 30)
    )
    assert long - short == 10 * 2 * 2 * 8 * 4  # keys and values of one layer's two heads, in fp32


def test_a_wider_tree_touches_more_experts(tmp_path):
    experts = ["shape.num_experts=16", "shape.moe_intermediate_size=8", "shape.head_dim=8"]
    settings = ["shape=qwen3_30b_a3b", *experts, "parts=experts", "rows=4", "context=20"]
    plain, tree = bench(tmp_path, *settings)["experts"]
    assert (plain["nodes"], plain["experts a layer"], plain["break-even τ"]) == (1, 8, 1)
    assert 8 < tree["experts a layer"] <= 16
    assert tree["floor ms"] > plain["floor ms"]


def test_peers_and_batches_run_on_a_real_model_and_head(tiny, trained_head, tmp_path):
    save_head(trained_head, tmp_path / "head")
    write_jsonl(tmp_path / "q.jsonl", [{"prompt": f"question {i}"} for i in range(3)])
    settings = ["head=head", "bench.path=q.jsonl", "max_new_tokens=8", "contexts=[0,60]"]
    peers = ["peers=[eager,prompt_lookup,assisted]", f"assistant={tiny.folder}"]
    results = bench(tmp_path, "parts=[batches,peers]", "batch_sizes=[1,8]", *settings, *peers)
    assert [row["decoder"] for row in results["peers"]][:2] == ["plain", "speculative"]
    assert [row["tokens/s"] > 0 for row in results["peers"]] == [True] * 5
    assert [row["nodes"] for row in results["batches"]] == [8, 1, 8, 1]
    assert results["batches"][1]["tokens per step"] == 1


def test_a_head_is_timed_on_a_fine_tune_as_the_refusal_advises(trained_head, tmp_path):
    save_head(trained_head, tmp_path / "head")
    settings = ["head=head", f"model.name={save_tiny_model(tmp_path / 'other', seed=1)}"]
    settings += ["parts=peers", "peers=[]", "peer_prompts=1", "max_new_tokens=4"]
    assert "set allow_other_base" in command(tmp_path, "bench", *settings).err
    assert len(bench(tmp_path, *settings, "allow_other_base=true")["peers"]) == 2


def test_start_up_is_timed_in_new_processes(tiny, tmp_path):
    cold, cached = bench(tmp_path, "parts=startup", f"model.name={tiny.folder}")["startup"]
    assert (cold["kernels"], cached["kernels"]) == ("not compiled", "cached")
    assert 0 < cached["imports s"] < cached["in all s"]


def test_a_lengthened_prompt_ends_in_its_question_and_fills_the_context(tiny):
    decoder = Decoder(tiny)
    prompts = lengthened(decoder, ["first one?", "and the next?", "last?"], 2, 100)
    assert [90 <= len(prompt) <= 100 for prompt in prompts] == [True, True]
    assert tiny.chat.decode(prompts[1]).endswith("\n\nand the next?\na:")


def test_the_floor_counts_every_matrix_that_a_step_reads(tiny_folder, tiny):
    from safetensors.torch import load_file

    tensors = load_file(tiny_folder / "model.safetensors")
    read = [t for name, t in tensors.items() if t.ndim == 2 and "embed_tokens" not in name]
    assert tiny.model.layer_weights.read(9) + tiny.model.output.weight.numel() == sum(
        t.numel() for t in read
    )


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("parts=[step,stpe]", "stpe"),
        ("peers=assisted", "assistant="),
        ("parts=experts", "shape with experts"),
        ("rows=[1,0]", "rows"),
        ("shape.num_key_value_heads=3", "multiple"),
        ("model.quant=int3", "int3"),
        ("+shape.experts=2", "shape.experts"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, setting, named):
    assert_one_sentence(command(tmp_path, "bench", *SMALL, setting), named)


def test_every_decoder_gets_the_generation_controls(folder):
    settings = ["head=head", "parts=[peers,batches]", "peers=eager", "peer_prompts=1"]
    results = bench(folder, *settings, "batch_sizes=1", f"stop_token_ids={list(range(48))}")
    rows = results["peers"] + results["batches"]  # each answer ends at its first token
    assert [row["tokens/s"] for row in rows] == [None] * 4


@pytest.mark.parametrize(
    ("installed", "setting", "words"),
    [("0.26.0", "seed=0", "0.36.x, and 0.26.0 is"), ("0.36.0", "model.quant=int8", "model.quant")],
)
def test_vllm_is_checked_before_anything_runs(tmp_path, monkeypatch, installed, setting, words):
    monkeypatch.setattr("drafthead.commands.bench.version", lambda name: installed)
    assert_one_sentence(command(tmp_path, "bench", "parts=[step,vllm]", setting), words)


def test_vllm_gets_our_prompts_and_our_head(tiny, trained_head, tmp_path, monkeypatch):
    """Our decoder stands in for it. tests/vllm_plugin/check_engine.py runs the real one."""
    started, most = [], []

    class Engine:
        def __init__(self, model, speculative_config, **settings):
            config = speculative_config or {}
            chain = {"kind": "beam", "width": 1, "depth": config.get("num_speculative_tokens")}
            self.decoder = Decoder.from_pretrained(
                model, head=config.get("model"), tree=chain if config else None, device="cpu"
            )
            self.llm_engine, self.engine_core, self.running = self, Mock(), {}
            started.append(self)

        def add_request(self, name, prompt, params):
            (result,) = self.decoder.generate(
                [prompt["prompt_token_ids"]], max_new_tokens=params.max_tokens
            )
            self.running[name] = list(itertools.accumulate(result.runs, initial=1))
            most.append(len(self.running))

        def has_unfinished_requests(self):
            return bool(self.running)

        def step(self):
            outputs = [
                Mock(
                    request_id=name, outputs=[Mock(token_ids=range(ends.pop(0)))], finished=not ends
                )
                for name, ends in self.running.items()
            ]
            self.running = {name: ends for name, ends in self.running.items() if ends}
            return outputs

    monkeypatch.setitem(sys.modules, "vllm", Mock(LLM=Engine, SamplingParams=Mock))
    monkeypatch.setattr("drafthead.commands.bench.version", lambda name: "0.36.0")
    save_head(trained_head, tmp_path / "head")
    settings = ["head=head", "tree=chain", "chain_lengths=[1,4]", "batch_sizes=3", "fills=1"]
    results = bench(tmp_path, "parts=vllm", *settings, "max_new_tokens=8", "bench.limit=3")
    _, ours, plain, short, long = results["vllm"]
    assert [row["chain"] for row in (plain, short, long)] == [None, 1, 4]
    assert plain["tokens per step"] == 1 < short["tokens per step"] <= long["tokens per step"]
    assert long["tokens per step"] == ours["tokens per step"]
    assert (max(most), results["versions"]["vllm"]) == (3, "0.36.0")
    assert [engine.engine_core.shutdown.call_count for engine in started] == [1, 1, 1]
