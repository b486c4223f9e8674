"""The helpers that round, encode and decode floats of eight bits or fewer.

They follow NumPy's casts: to the nearest, with ties to even. What is too large becomes infinity,
or NaN in a type without infinities, or the largest number in a type with neither.
"""

from functools import cache

import numpy as np

from onnxcc.base.dtypes import MINIFLOATS, UINT8, DType, float_info


def _literal(value: float) -> str:
    special = {"nan": "NAN", "inf": "INFINITY"}
    return special.get(str(float(value))) or f"{float(value)!r}f"


def _helpers(dtype: DType, vectors: bool) -> dict[str, str]:
    info = float_info(dtype)
    with np.errstate(all="ignore"):
        special = np.array([np.inf, np.nan, -0.0], np.float32).astype(dtype)
    overflow_code, nan_code, negative_zero_code = special.view(UINT8).tolist()
    overflow, sign = float(special[0]), 1 << (info.bits - 1)
    normal, tiny, most = map(_literal, (info.smallest_normal, info.smallest_subnormal, info.max))
    spare = 23 - info.nmant  # the bits of a float32's fraction that are dropped
    rebias = (126 + info.minexp) << info.nmant
    # Adding 2^spare times the value's power of two rounds it to the type's precision.
    magnifier = _literal(2.0**spare)
    # In a type without a negative zero, that code stands for NaN.
    unsigned_zero = "" if negative_zero_code else "if (!code) return 0;"
    if vectors:
        signed = "(vf)((vi)y | ((vi)x & INT32_MIN))"
        return {
            f"vf vround_{dtype}(vf x)": f"""const vf size = $vabs($vrounded(x));
                const vf power = $vclamp((vf)((vi)size & 0x7f800000), {normal}, 0x1p16f);
                const vf big = power * {magnifier}, near = (size + big) - big;
                const vf y = $vselect(near > {most}, $vsplat({_literal(overflow)}), near);
                return {signed if negative_zero_code else f"$vselect(y == 0, y, {signed})"};"""
        }
    return {
        f"float {dtype}_of(uint8_t b)": f"""const uint32_t code = b & {sign - 1}u;
            float size = $float32_of((code + {rebias}u) << {spare});
            if (code < {1 << info.nmant}) size = (float)code * {tiny};
            if (size > {most}) size = code == {overflow_code} ? {_literal(overflow)} : NAN;
            {"" if negative_zero_code else f"if (b == {nan_code}) return NAN;"}
            return b & {sign} ? -size : size;""",
        f"uint8_t {dtype}_bits(float x)": f"""const uint32_t size = $float32_bits(fabsf(x));
            const uint32_t up = size + {(1 << spare - 1) - 1:#x}u + (size >> {spare} & 1);
            uint32_t code = (up >> {spare}) - {rebias}u;
            if (x != x) return {nan_code};
            if (fabsf(x) < {normal}) code = (uint32_t)rintf(fabsf(x) / {tiny});
            if (code > {int(np.asarray(info.max, dtype).view(UINT8))}) code = {overflow_code};
            {unsigned_zero}
            return (uint8_t)($float32_bits(x) >> 31 ? code | {sign} : code);""",
    }


@cache
def minifloats(vectors: bool) -> dict[str, str]:
    """The helpers for vectors, or else those for scalars, by signature."""
    return {k: body for dtype in MINIFLOATS for k, body in _helpers(dtype, vectors).items()}
