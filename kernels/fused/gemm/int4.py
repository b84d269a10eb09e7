"""Unpacking int4 weights by writing them into a float's mantissa, which beats a conversion."""

import triton
import triton.language as tl

from drafthead.kernels import quantization

GROUP_SIZE = tl.constexpr(quantization.GROUP_SIZE)

# Four bytes to two bf16x2. The bf16 bits of 136, XORed with a signed nibble, are 136 + its value.
_UNPACK_PTX = """{
    .reg .b32 pair<2>, offset, one, minus;
    mov.b32 offset, 0x43084308;     mov.b32 one, 0x3f803f80;     mov.b32 minus, 0xc308c308;
    prmt.b32 pair0, $2, 0, 0x4140;  prmt.b32 pair1, $2, 0, 0x4342;
    shr.b32 pair0, pair0, SHIFT;    shr.b32 pair1, pair1, SHIFT;
    lop3.b32 pair0, pair0, 0x000f000f, offset, 0x6a;
    lop3.b32 pair1, pair1, 0x000f000f, offset, 0x6a;
    fma.rn.bf16x2 $0, pair0, one, minus;
    fma.rn.bf16x2 $1, pair1, one, minus;
}"""
_LOW_PTX, _HIGH_PTX = (tl.constexpr(_UNPACK_PTX.replace("SHIFT", bits)) for bits in "04")


@triton.jit
def unpack_int4(
    packed: tl.tensor, HIGH: tl.constexpr, dtype: tl.constexpr, USE_PTX: tl.constexpr
) -> tl.tensor:
    """The low or the high nibble of each byte, as `dtype`."""
    if USE_PTX and dtype == tl.bfloat16:
        w = tl.inline_asm_elementwise(
            _HIGH_PTX if HIGH else _LOW_PTX, "=r,=r,r", [packed], tl.bfloat16, True, 4
        )
    else:
        w = (packed.to(tl.int32) << (24 if HIGH else 28) >> 28).to(dtype)
    return w
