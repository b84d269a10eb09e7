"""A matrix product for decoding, in the form that the device's BLAS runs fastest."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    width, rows = x.shape[-1], x.numel() // x.shape[-1]
    if not x.is_cpu or x.dtype != torch.float32 or not 0 < rows <= 64:
        return F.linear(x, weight, bias)
    # For a few rows, MKL may repack the weight or leave threads idle. With the weight on the left,
    # in one slice for each thread, it does neither.
    slices = math.gcd(len(weight), torch.get_num_threads())
    columns = x.reshape(rows, width).T.expand(slices, width, rows)
    out = torch.bmm(weight.reshape(slices, -1, width), columns).view(-1, rows)
    out = out.T.contiguous().view(*x.shape[:-1], -1)
    return out if bias is None else out + bias
