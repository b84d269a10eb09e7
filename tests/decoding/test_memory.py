import gc
import random
import sys
import warnings

import torch

from drafthead import Decoder
from drafthead.kernels.twins import gemm, onednn
from tests.effort import EFFORT
from tests.helpers import DEVICE, without_stops


def held():
    """The bytes of all live tensors, and the blocks that Python has allocated."""
    gc.collect()
    with warnings.catch_warnings(action="ignore"):
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_mkldnn]
    return sum(x.nbytes for x in tensors), sys.getallocatedblocks()


def test_varied_calls_do_not_grow_a_decoders_memory(tiny, trained_head):
    decoder, draw = Decoder(without_stops(tiny), trained_head, lookup=True), random.Random(0)

    def held_after(calls):
        for call in range(calls):
            prompts = [[5 + call % 40] * draw.randint(1, 40) for _ in range(draw.randint(1, 4))]
            asked = {"max_new_tokens": 3 if call % 5 == 0 else 1, "top_k": draw.randrange(9)}
            asked["temperature"] = draw.random()
            if call % 4:
                decoder.generate(prompts, batch_size=draw.randint(1, 4), **asked)
            else:
                next(decoder.stream(prompts[0], **asked), None)  # and dropped unfinished
        decoder.generate([[5, 6]], max_new_tokens=4)  # it keeps the latest call's batch
        return held()

    calls = 120 * EFFORT
    (size, blocks), (later_size, later_blocks) = held_after(50), held_after(calls)
    assert later_size <= size
    if DEVICE.type == "cpu":  # a GPU is still compiling kernels
        assert later_blocks - blocks < 700  # Python's and the libraries' caches take about 400


def test_a_cpu_keeps_no_compiled_product_for_each_length_of_a_prompt(tiny, monkeypatch):
    """Each would hold half a megabyte for every shape of matrix, outside any tensor."""
    compiled_rows = set()

    def watched(x, *rest):
        if (out := onednn.packed_linear(x, *rest)) is not None:
            compiled_rows.add(x.numel() // x.shape[-1])
        return out

    monkeypatch.setattr(gemm, "packed_linear", watched)
    Decoder(tiny).generate([[5] * 40, [5] * 77, [5] * 300], max_new_tokens=2, batch_size=1)
    assert compiled_rows <= {1}
