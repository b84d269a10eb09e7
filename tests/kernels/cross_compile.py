"""Compiling kernels for a GPU that is not there.

`python -m tests.kernels.cross_compile 89` prints, as JSON, the shared memory that each case needs
on sm89, and the cases with a WGMMA. It must be a process of its own, since the other tests switch
on Triton's interpreter.
"""

import json
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS
from drafthead.kernels.quantization import quantize
from drafthead.kernels.structs import Experts, KVSpan, Norm

# The bytes that a thread block may opt in to: A100, RTX 4090, H100 and RTX 5090
SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


@contextmanager
def compiling_for(arch):
    """A launch compiles its kernel and runs nothing. Yields the list of compiled kernels."""
    properties = {"max_shared_mem": SHARED_MEMORY[arch]}
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)
    kernels, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, **options):
        kernels.append(run(kernel, *args, **options | {"warmup": True}))

    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch("torch.cuda.current_device", return_value=0),
        patch("torch.cuda.get_device_capability", return_value=divmod(arch, 10)),
        ops.using("triton"),
        FROZEN_WEIGHTS.on(),
    ):
        yield kernels


def attention(head_dim, nodes, recent=0, gqa=4, batch=1, dtype=torch.bfloat16, training=False):
    q = torch.empty(batch, nodes, 8 * gqa, head_dim, dtype=dtype, requires_grad=training)
    keys = torch.empty(batch, 8, 1024, head_dim, dtype=dtype)
    end = torch.zeros(batch, nodes, dtype=torch.int64)
    slots = torch.zeros(batch, nodes, recent, dtype=torch.int32) if recent else None
    extra_kv = torch.empty(batch, nodes, 2, 2, 8, head_dim, dtype=dtype) if training else None
    mask = torch.zeros(batch, nodes, nodes, dtype=torch.bool) if recent else None
    span = KVSpan(end, None if recent else end, slots, mask)
    out = ops.tree_attention(q, keys, keys, span, extra_kv)
    if training:
        out.backward(torch.empty_like(out))


def linear(m, n, k, quant=None):
    x, weight = (torch.zeros(rows, k, dtype=torch.bfloat16) for rows in (m, n))
    weight = quantize(weight, quant) if quant else weight
    ops.linear(x, weight, norm=Norm(None, 1e-5))


def experts(tokens):
    x, logits = (torch.empty(tokens, width, dtype=torch.bfloat16) for width in (512, 8))
    weights = Experts(x.new_empty(8, 512, 512), x.new_empty(8, 512, 256), 2, 0, True)
    ops.add_experts(x, logits, weights, Norm(None, 1e-5, torch.empty(tokens, 4)))


def rnn_cell(rows):
    x, weight = (torch.empty(size, 1024, dtype=torch.bfloat16) for size in (rows, 1024))
    ops.rnn_cell(x, x, weight, weight, torch.empty(1024))


def delta_rule(nodes):
    qkv, gates = (torch.empty(1, nodes, width, dtype=torch.bfloat16) for width in (8192, 64))
    state, mask = torch.empty(1, 32, 128, 128), torch.ones(1, nodes, nodes, dtype=torch.bool)
    record = torch.empty(1, 32, nodes, 128), torch.empty(1, 32, nodes)
    ops.tree_delta_rule(qkv, gates, torch.empty(2, 32), state, mask, *record)
    path, counts = torch.arange(nodes)[None], torch.tensor([nodes])
    ops.chunk_delta_rule(qkv, gates, torch.empty(2, 32), state, path, counts)
    ops.commit_delta_rule(*(x[None] for x in (state, qkv, *record)), path, counts)


# Each kernel that has a `tl.dot`, at the shapes that give it its largest tiles
CASES = {
    "tree attention, batched": partial(attention, 128, nodes=8, recent=32, batch=16),
    "tree attention, Qwen3.5": partial(attention, 256, nodes=16, recent=8),
    "tree attention, batched, Jais": partial(attention, 144, nodes=8, recent=32, batch=16),
    "tree attention, large tree": partial(attention, 128, nodes=256, recent=32),
    "prefill attention, Jais": partial(attention, 144, nodes=512, gqa=1),
    "training attention, Gemma": partial(attention, 256, nodes=512, training=True),
    "training attention, fp32": partial(attention, 256, 512, dtype=torch.float32, training=True),
    "skinny GEMM": partial(linear, 64, 640, 2048),
    "tiled GEMM, long pipeline": partial(linear, 16, 640, 4096),
    "tiled GEMM, wide": partial(linear, 64, 16384, 1024),
    "tiled GEMM, 12 columns": partial(linear, 16, 1536, 3072),
    "tiled GEMM, one for each SM": partial(linear, 128, 22016, 2048),
    "tiled GEMM, TMA": partial(linear, 64, 4096, 4096),
    "tiled GEMM, int4": partial(linear, 64, 640, 4096, "int4"),
    "grouped GEMM": partial(experts, 512),
    "delta rule": partial(delta_rule, 64),
    "RNN cell": partial(rnn_cell, 512),
}

if __name__ == "__main__":
    needs, wgmma = {}, []
    with compiling_for(int(sys.argv[1])) as kernels:
        for name, case in CASES.items():
            case()
            needs[name] = max(kernel.metadata.shared for kernel in kernels)
            if any("wgmma.mma_async" in kernel.asm["ptx"] for kernel in kernels):
                wgmma.append(name)
            kernels.clear()
    print(json.dumps([needs, wgmma]))
