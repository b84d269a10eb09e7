"""A step's expected time, from its launches, bytes and FLOPs. Nothing is timed.

    pass = launches · launch · (1 + tokens / doubling) + GEMMs + attention + recurrence

The last three each take hypot(bytes / bandwidth, FLOPs / rate): a roofline with a rounded corner.
The constants are fitted to the steps in docs/performance.md.
"""

import math
from dataclasses import dataclass, replace

import torch

from drafthead.drafters.base import Drafter
from drafthead.kernels import ops
from drafthead.models.base import BaseModel
from drafthead.models.layer_weights import LayerWeights
from drafthead.models.workload import Workload

QUANTIZED_BYTES = {"int8": 1, "fp8": 1, "w8a8": 1, "int4": 0.56}  # of a weight, with its scale
ATTENTION_EFFICIENCY = 0.25  # its FLOP rate over a GEMM's
LARGE_LAUNCH = 4e6  # weights; from so many on, a GEMM over several tokens splits K
STATE_TRAFFIC = 3  # a pass reads a recurrent state, and the commit reads and writes it
STATE_MULTIPLICATIONS = 75  # of a GEMM, that take as long as a token takes for each byte of it
SEARCH = Workload(5, LayerWeights(0))  # at each depth: top-k, growing the pool, gathering states
LOOKUP = Workload(4, LayerWeights(0))


@dataclass(frozen=True)
class Hardware:
    bandwidth: float  # bytes/s
    flops: float  # of a GEMM, per second
    launch: float  # seconds that a fused op takes besides its bytes and FLOPs
    gemv: float  # the share of that which a pass over one token takes
    doubling: float  # tokens with which it doubles, for the activations' traffic
    unfused: float  # how many times as long a layer's launches take in transformers' code
    unpacking: float  # a quantized weight costs the FLOPs of so many more tokens
    host: float = 0.0  # seconds more for a launch outside a CUDA graph
    split_k: float = 0.0  # seconds more for a large launch, to sum its splits
    child: float = 0.0  # seconds for each round of a top-k

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "Hardware":
        if device.type == "cpu":
            cores = torch.get_num_threads()
            return replace(CORE, bandwidth=CORE.bandwidth * cores**0.5, flops=CORE.flops * cores)
        # GPUs differ far more in their bandwidth than in their FLOPs for each byte of it.
        gpu = torch.cuda.get_device_properties(device)
        scale = gpu.memory_clock_rate * gpu.memory_bus_width / H200_MEMORY or 1.0
        flops = H200.flops * scale / (12 if dtype == torch.float32 else 1)
        launch = H200.launch * (1 if ops.uses_triton(device) else H200.unfused)
        return replace(H200, bandwidth=H200.bandwidth * scale, flops=flops, launch=launch)


H200 = Hardware(
    4.2e12, 600e12, 2.1e-6, gemv=0.72, doubling=180, unfused=8, unpacking=50, host=3e-5,
    split_k=1.1e-6, child=0.3e-6,
)  # fmt: skip
H200_MEMORY = 3_201_000 * 6016  # its clock in kHz, times its bus in bits
CORE = Hardware(14e9, 60e9, 200e-6, gemv=0.65, doubling=64, unfused=1.5, unpacking=30)  # an EPYC's


@dataclass(frozen=True)
class StepCost:
    hardware: Hardware
    itemsize: int
    base: Workload
    head: tuple[Workload, Workload] | None = None  # see `Drafter.workloads`

    @classmethod
    def of(cls, model: BaseModel, head: Drafter | None) -> "StepCost":
        hardware = Hardware.of(model.device, model.dtype)
        if model.can_capture_step:
            hardware = replace(hardware, host=0)
        drafting = head.workloads() if head else None
        return cls(hardware, model.dtype.itemsize, Workload.of(model), drafting)

    def seconds(
        self, batch: int, context: int, nodes: int, width: int = 0, depth: int = 0, chain: int = 0
    ) -> float:
        """With `context` tokens of text in each sequence. `chain` is the length of lookup's."""
        passes = [(self.base, nodes, 1), (LOOKUP, 1, bool(chain))]  # each with its tokens and count
        searching = 0.0
        if self.head and depth:
            searching = depth * width * self.hardware.child
            once, each = self.head
            passes += [(once, max(depth, chain) + 1, 1), (SEARCH, width, depth)]
            passes += [(each, 1, 1), (each, width, depth - 1)]
        each_pass = (count * self._pass(work, batch, context, size) for work, size, count in passes)
        return searching + sum(each_pass)

    def _pass(self, work: Workload, batch: int, context: int, size: int) -> float:
        hardware, tokens = self.hardware, batch * size

        def roofline(nbytes: float, multiplications: float) -> float:
            return math.hypot(nbytes / hardware.bandwidth, 2 * multiplications / hardware.flops)

        launch = hardware.host + hardware.launch * (hardware.gemv if tokens == 1 else 1)
        launch *= 1 if work.is_fused else hardware.unfused
        if work is self.base and tokens > 1 and work.weights.dense > LARGE_LAUNCH * work.launches:
            launch += hardware.split_k
        launches = work.launches * (launch + hardware.launch * tokens / hardware.doubling)
        read, used = work.weights.read(tokens), work.weights.read(1) * tokens
        if work.quant:  # whose GEMMs also run at half the rate
            layers = roofline(
                read * QUANTIZED_BYTES[work.quant], 2 * used + read * hardware.unpacking
            )
        else:
            layers = roofline(read * self.itemsize, used)
        output = roofline(work.output * self.itemsize, work.output * tokens)
        cached = work.cached * batch * context
        attention = roofline(
            cached * self.itemsize, cached * work.group * size / ATTENTION_EFFICIENCY
        )
        state = work.state * batch
        recurrence = roofline(state * STATE_TRAFFIC, state * size * STATE_MULTIPLICATIONS)
        return launches + layers + output + attention + recurrence
