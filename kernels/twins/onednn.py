"""CPU GEMMs with few rows, on weights that are prepacked in oneDNN's layout.

BLAS repacks the weight in every call, which costs more than the matmul itself. With a packed copy,
eight rows take little longer than one. A single row needs no packing, and a call of oneDNN has five
times the overhead, so that stays with BLAS wherever its GEMV uses every thread.
"""

import threading
from functools import cache

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

TUNED_ROWS = 8  # the layout is tuned for this many rows, and works for any number
MAX_ROWS = 32  # more rows gain nothing, and oneDNN caches half a megabyte for each shape
MAX_BYTES = 4 << 30  # of all the packed copies; a larger model's other weights use BLAS
_packed_weights = WeakIdKeyDictionary()  # weight -> (its version, its packed copy or None)
_lock = threading.Lock()  # decoders in several threads share the copies


@cache
def _available() -> bool:
    # Inductor uses these two ops, but they are private.
    ops = ("_reorder_linear_weight", "_linear_pointwise")
    has_ops = all(hasattr(torch.ops.mkldnn, name) for name in ops)
    return has_ops and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@cache
def _least_rows() -> int:
    """MKL's GEMV runs on one thread on an AMD CPU."""
    return 1 if "AMD" in torch.cpu.get_capabilities().get("cpu_name", "") else 2


def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`F.linear` for a weight that will be used again, or None where prepacking does not apply."""
    applies = x.is_cpu and x.dtype == weight.dtype == torch.float32
    if not (applies and _available()) or weight.is_inference():
        return None
    if not _least_rows() <= x.numel() // max(x.shape[-1], 1) <= MAX_ROWS:
        return None
    with _lock:
        version, packed = _packed_weights.get(weight, (None, None))
        if version != weight._version:
            used = sum(w.nbytes for w, (_, copy) in _packed_weights.items() if copy is not None)
            fits = used + weight.nbytes <= MAX_BYTES
            dense = weight.detach().contiguous()
            packed = torch.ops.mkldnn._reorder_linear_weight(dense, TUNED_ROWS) if fits else None
            _packed_weights[weight] = weight._version, packed
    if packed is None:
        return None
    return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), packed, bias, "none", [], "")
