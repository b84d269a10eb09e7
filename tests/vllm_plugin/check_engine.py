"""vLLM's own engine drafts the chains that we do, for every kind of head that it serves.

This needs vLLM and an installed drafthead, and is slow, so pytest runs it only by name. Without a
GPU it runs on mock_gpu.py.
"""

import json
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from drafthead import Decoder
from drafthead.data.corpus import Corpus
from drafthead.decoding.trees import Beam
from drafthead.drafters import layers
from drafthead.eval.perf.vllm_peer import decode
from drafthead.export import vllm as export
from drafthead.loading import load_head
from drafthead.models.loading.pretrained import load_pretrained
from tests.commands.running import succeed
from tests.helpers import (
    DEVICE,
    greedy_examples,
    random_head,
    random_prompts,
    roots_of,
    save_tiny_model,
    without_stops,
    write_jsonl,
)
from tests.training.runs import run
from tests.vllm_plugin import mock_gpu

WINDOW, TOKENS = 24, 14
CASES = {
    "flagship": ("redrafter_attn", {"draft_vocab_size": 40, "layers": [2, 0, 2]}),
    "wide flagship": ("redrafter_attn", {"width": 128, "ngram_rows": 0, "train_output": True}),
    **{kind: (kind, {}) for kind in export.METHODS if kind != "redrafter_attn"},
}


@pytest.fixture(scope="module", autouse=True)
def vllm(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_NO_USAGE_STATS", "1")
        patch.setenv("VLLM_HOST_IP", "127.0.0.1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        if DEVICE.type == "cpu":
            mock_gpu.select(tmp_path_factory.mktemp("platform"), patch)
        yield pytest.importorskip("vllm")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"num_hidden_layers": 4, "max_position_embeddings": 2304}
    folder = save_tiny_model(tmp_path_factory.mktemp("base"), **sizes)
    return without_stops(load_pretrained(folder, "float32", DEVICE))


def trained(base, folder, examples, case):
    """A head that has learned these answers in part, in `folder`/head."""
    kind, options = CASES[case]
    head, corpus = random_head(base, kind, **options), Corpus.of(examples * 2)
    run(base, folder, head, corpus=corpus, max_steps=16, checkpoint_seconds=None)
    return load_head(folder / "head")


@pytest.mark.parametrize("case", CASES)
def test_every_chain_is_ours(vllm, base, case, tmp_path, monkeypatch):
    """With ragged batches, rejections, chunked prefills, cached prefixes and a short window."""
    from drafthead.vllm_plugin import model

    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # to watch its speculator
    if "flagship" in case:
        monkeypatch.setattr(layers.causal_span, "__defaults__", (WINDOW,))
        monkeypatch.setattr(model, "WINDOW", WINDOW)
    shared, *ends = random_prompts(36, 1, 5, 9, 3)
    prompts = [shared + ends[0], ends[1], ends[2], shared + ends[3], ends[0]]
    examples = greedy_examples(base, prompts, TOKENS)
    length = export.chain_length(head := trained(base, tmp_path, examples, case), 3)
    (folder := tmp_path / "export").mkdir()
    export.write_head(head, folder, None, str(base.folder), length)

    # At temperature 0 these too are greedy, but come from the logits.
    drafts = {"draft_sample_method": "probabilistic"} if case == "wide flagship" else {}
    engine = vllm.LLM(
        str(base.folder),
        dtype="float32",
        speculative_config=export.speculative_config(head, folder, length) | drafts,
        max_num_seqs=4,
        max_num_batched_tokens=32,
        enable_prefix_caching=True,
        compilation_config={"decode_cudagraph_capture_request_sizes": [4]},  # so 3 are padded
    ).llm_engine
    speculator = engine.model_executor.driver_worker.model_runner.speculator
    propose, drafted, firsts = speculator.propose, [], {}

    def watched(batch, *rest, **options):
        chains = propose(batch, *rest, **options)
        sampled, rejected = rest[4:6]
        for row, name in enumerate(batch.req_ids):
            index = int(name.split("-")[0])
            firsts.setdefault(index, int(batch.positions[batch.query_start_loc[row]]))
            if sampled[row]:
                end = int(batch.seq_lens[row] - rejected[row]) + 1
                drafted.append((index, end, chains[row].tolist()))
        return chains

    speculator.propose = watched
    params = vllm.SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    try:
        runs = decode(engine, params, prompts, 3)
    finally:
        engine.engine_core.shutdown()

    decoder = Decoder(base, head, {"kind": "beam", "width": 1, "depth": length})
    texts = [prompt + answer for prompt, answer in examples]
    with torch.no_grad():
        for index, end, chain in (each for each in drafted if each[1] <= len(texts[each[0]])):
            roots = roots_of(decoder.head, base.model, texts[index][:end])
            tree = Beam(1, length).build(decoder.head, base.model.embed, roots)
            assert chain == tree.tokens[0, 1:].tolist(), (index, end)
    assert runs == [result.runs for result in decoder.generate(prompts, max_new_tokens=TOKENS)]
    assert {1, 2} <= {run for answer in runs for run in answer}
    assert firsts[3] > 0  # its prefix was cached


def test_the_printed_command_serves_the_openai_client(base, tmp_path):
    """Streamed and not, with 32 requests at once, and with a prompt past the head's window."""
    import openai

    prompts, tokens = [*random_prompts(*[3] * 31), *random_prompts(layers.WINDOW + 40)], 4
    examples = greedy_examples(base, prompts, tokens)
    trained(base, tmp_path, examples[:-1], "flagship")
    printed = succeed(tmp_path, "export", "vllm", "head=head", "depth=2").out.splitlines()[-1]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program, *words = shlex.split(printed)
    words += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--max-num-seqs=32"]
    words += ["--enforce-eager"] * (DEVICE.type == "cpu")  # where so many graphs take too long
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", timeout=1800)

    def ask(index):
        settings = {"max_tokens": tokens, "temperature": 0, "stream": index % 2 == 0}
        extra = {"ignore_eos": True, "return_token_ids": True}
        reply = client.completions.create(
            model=words[1], prompt=prompts[index], extra_body=extra, **settings
        )
        chunks = reply if settings["stream"] else [reply]
        return [token for chunk in chunks for token in chunk.choices[0].token_ids]

    with subprocess.Popen([Path(sys.executable).with_name(program), *words]) as server:
        try:
            while not listens(port):
                assert server.poll() is None
                time.sleep(1)
            with ThreadPoolExecutor(32) as pool:
                assert list(pool.map(ask, range(32))) == [answer for _, answer in examples]
            metrics = client.get(f"http://127.0.0.1:{port}/metrics", cast_to=str).splitlines()
        finally:
            server.terminate()
    (line,) = [x for x in metrics if x.startswith("vllm:spec_decode_num_accepted_tokens_total")]
    assert float(line.split()[-1]) > 0


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_bench_finds_our_tokens_per_step_in_vllm(base, tmp_path):
    write_jsonl(tmp_path / "questions.jsonl", [{"prompt": "a"}, {"prompt": "bc"}])
    prompts = [Decoder(base).encode(text) for text in ("a", "bc")]
    trained(base, tmp_path, greedy_examples(base, prompts, TOKENS), "flagship")
    settings = ["head=head", "bench.path=questions.jsonl", "max_new_tokens=5", "ignore_eos=true"]
    settings += ["tree=chain", "tree.depth=2", "chain_lengths=2", "batch_sizes=4", "fills=1"]
    succeed(tmp_path, "bench", "parts=vllm", "output_dir=run", *settings)
    _, ours, plain, theirs = json.loads((tmp_path / "run/bench.json").read_bytes())["vllm"]
    assert plain["tokens per step"] == 1 < theirs["tokens per step"] == ours["tokens per step"]
