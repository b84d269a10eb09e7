"""Matrix products of a few rows on a CPU, where the weight's layout decides the speed.

BLAS repacks the weight in every call, which costs more than multiplying by it. oneDNN can keep a
packed copy, and then eight rows take little longer than one.
"""

import threading
from functools import cache

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

ROWS = 8  # that the layout is chosen for; it serves other counts too
MOST_ROWS = 32  # more gain nothing, and oneDNN keeps half a megabyte for each shape that it meets
MOST_BYTES = 4 << 30  # of all the copies; the rest of a larger model goes to BLAS
_copies = WeakIdKeyDictionary()  # a weight -> its version, and its packed copy or None
_lock = threading.Lock()  # decoders in several threads share the copies


@cache
def _available() -> bool:
    # PyTorch's compiler is built on these two ops, but they are not public.
    ops = ("_reorder_linear_weight", "_linear_pointwise")
    has_ops = all(hasattr(torch.ops.mkldnn, name) for name in ops)
    return has_ops and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`F.linear` for a weight that will be used again, or None where this cannot serve."""
    suits = x.is_cpu and x.dtype == weight.dtype == torch.float32
    suits = suits and 0 < x.numel() <= MOST_ROWS * x.shape[-1]
    if not (suits and _available()) or weight.is_inference():
        return None
    with _lock:
        version, packed = _copies.get(weight, (None, None))
        if version != weight._version:
            held = sum(key.nbytes for key, (_, copy) in _copies.items() if copy is not None)
            fits = held + weight.nbytes <= MOST_BYTES
            dense = weight.detach().contiguous()
            packed = torch.ops.mkldnn._reorder_linear_weight(dense, ROWS) if fits else None
            _copies[weight] = weight._version, packed
    if packed is None:
        return None
    return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), packed, bias, "none", [], "")
