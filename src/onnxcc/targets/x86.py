"""x86-64 with SSE2, AVX2 and AVX-512.

Where builtins differ among versions of GCC and Clang, the intrinsics are in assembly.
"""

import math
from collections.abc import Sequence

from onnxcc.targets.description import (
    PORTABLE_MULTIPLIES,
    Extension,
    InstructionSet,
    Multiply,
    by_codes,
    dot_product,
)
from onnxcc.targets.intrinsics import Intrinsic, Intrinsics, by_lane, given, opaque

_GCC = "!defined(__clang__)"
_NARROW = {"int8": 1, "uint8": 1, "int16": 2, "uint16": 2}  # with their bytes
# Without VNNI, the product of bytes saturates. That of 16-bit integers does not.
_MULTIPLIES = PORTABLE_MULTIPLIES | {
    "int8": dot_product("int16", "int16", instructions=1.5),
    "half": dot_product("int16", "int16", instructions=1.2),
}
_NIBBLES = by_codes("$vdot_nibbles({0}, {1}, {2})", bits=(4,))  # these are too small to saturate
_VNNI = {"int8": dot_product("uint8", "int8"), "half": dot_product("int16", "int16")}
_VNNI |= by_codes("$vdot_uint8({0}, {1}, {2})")
_SCALARS = {f"rounded_{kind}": opaque("defined(__SSE2__)", "x") for kind in ("float", "double")}


def _accumulate(instruction: str, register: str, qualifier: str = "") -> str:
    operands = f'"+{register}"(sums) : "{register}"(x), "{register}"(w)'
    return f'__asm__{qualifier}("{instruction} %2, %1, %0" : {operands});\nreturn sums;'


def _multiply_pairs(register: str) -> str:
    operands = f'"={register}"(x) : "{register}"(x), "{register}"(w)'
    return f'__asm__("vpmaddwd %2, %1, %0" : {operands});\nreturn (vi)((vu)sums + (vu)x);'


def _compact_weights(condition: str, register: str) -> Intrinsics:
    """The helpers that read 16-bit floats and multiply 4-bit codes."""

    def assembly(text: str, result: str, *operands: str) -> str:
        given = ", ".join(f'"{register}"({x})' if x.isalpha() else x for x in operands)
        return f'{result} y; __asm__("{text}" : "={register}"(y) : {given}); return y;'

    return given(
        condition,
        vload_float16=assembly("vcvtph2ps %1, %0", "vf", '"m"(*(const char (*)[sizeof y / 2])p)'),
        vfloat16=assembly("vcvtps2ph $$0, %1, %0", "vuint16", "x"),
        vfrom_float16=assembly("vcvtph2ps %1, %0", "vf", "x"),
        vround_float16="return $vfrom_float16($vfloat16(x));",
        vlarger=assembly("vpmaxsd %2, %1, %0", "vi", "a", "b"),
        vadd_halves="const vi ones = $visplat(0x10001);\n"
        + assembly("vpmaddwd %2, %1, %0", "vi", "x", "ones"),
        vdot_nibbles=f"""vi t;
            __asm__ volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
            : "+{register}"(sums), "=&{register}"(t) : "{register}"(codes), "{register}"(x));
            return sums;""",
    )


def _widening(lanes: int) -> Intrinsics:
    """GCC 12 converts between 8 and 32 bits lane by lane, unless it is given this form."""
    return given(_GCC, **{f"vfrom_{k}": f"return (vi){by_lane('x[{}]', lanes)};" for k in _NARROW})


def _gather_nearby(lanes: int) -> str:
    """Where an image is resized, the places that one vector reads lie close together."""
    return f"""const vi gap = k - k[0];
        const int64_t span = (int64_t)k[{lanes - 1}] - k[0] + 1;
        if (span > 0 && span <= {2 * lanes} && !$vany((vi)((vu)gap >= (uint32_t)span))) {{
        const vf low = $vload_some(p + k[0], $min64(span, {lanes}));
        if (span <= {lanes}) return $vchoose(low, low, gap);
        return $vchoose(low, $vload_some(p + k[0] + {lanes}, span - {lanes}), gap);
        }}
        return (vf){by_lane("p[k[{}]]", lanes)};"""


def _narrow_by_shuffle(kind: str, size: int) -> str:
    places = ", ".join(str(4 * lane + byte) for lane in range(8) for byte in range(size))
    return f"""typedef uint8_t bytes __attribute__((vector_size(32)));
        const bytes low = __builtin_shuffle((bytes)x, (bytes){{{places}}});
        v{kind} narrow; memcpy(&narrow, &low, sizeof narrow); return narrow;"""


def _erf_by_table() -> str:
    """A cubic around each eighth from 0 to 31/8, whose factors one permutation looks up."""
    import numpy as np

    erf, interpolate = np.vectorize(math.erf), np.polynomial.Chebyshev.interpolate

    def around(centre: float) -> Sequence[float]:
        if centre == 0:  # with no constant term, so that small results keep their digits
            ratio = interpolate(lambda x: erf(x) / x, 2, [0, 1 / 16])
            return [0, *ratio.convert(kind=np.polynomial.Polynomial).coef]
        cubic = interpolate(lambda x: erf(x + centre), 3, [-1 / 16, 1 / 16])
        return list(cubic.convert(kind=np.polynomial.Polynomial).coef)

    lines = ["const vf size = $vbelow($vsplat(3.9f), $vabs(x)), piece = size * 8 + 0x1p23f;"]
    for power, factors in enumerate(zip(*(around(k / 8) for k in range(31)), (1, 0, 0, 0))):
        texts = [f"{np.float32(factor)!s}f" for factor in factors]
        halves = (f"(vf){{{', '.join(texts[start : start + 16])}}}" for start in (0, 16))
        lines.append(f"const vf c{power} = $vchoose({', '.join(halves)}, (vi)piece);")
    lines.append("const vf t = size - (piece - 0x1p23f) * 0.125f;")
    lines.append("const vf y = ((c3 * t + c2) * t + c1) * t + c0;")
    return "\n".join([*lines, "return (vf)((vi)y | ((vi)x & INT32_MIN));"])


def _power_of_two(exponent: str, result: str) -> str:
    """One instruction splits off an exponent's fraction, and another applies its whole part."""
    return f"""vf t = {exponent}, f, e;
        __asm__("vreduceps $$9, %1, %0" : "=v"(f) : "v"(t));
        e = ((0.0018671339f * f + 0.0090170222f) * f + 0.0557999189f) * f + 0.240164449f;
        e = (e * f + 0.693151312f) * f + 1.0f;
        __asm__("vscalefps %2, %1, %0" : "=v"(e) : "v"(e), "v"(t));
        return {result};"""


SSE2 = InstructionSet(
    "x86-64",
    "x86_64",
    vector_bytes=16,
    registers=16,
    triple="x86_64-linux-gnu",
    multiplies=_MULTIPLIES,
    intrinsics={
        **_SCALARS,
        **_widening(4),
        "vrounded": opaque("defined(__SSE2__)", "x"),
        **given(
            "defined(__SSE2__)",
            vdot_int16="""typedef int16_t shorts __attribute__((vector_size(16)));
                return (vi)((vu)sums + (vu)__builtin_ia32_pmaddwd128((shorts)x, (shorts)w));""",
        ),
        **given(
            _GCC,
            vto_int8="return __builtin_convertvector($vto_uint16(x), vint8);",
            vto_uint8="return __builtin_convertvector($vto_uint16(x), vuint8);",
        ),
    },
)

AVX2 = InstructionSet(
    "x86-64-avx2",
    "x86_64",
    vector_bytes=32,
    registers=16,
    triple="x86_64-linux-gnu",
    cpu="x86_64_v3",
    flags=("-mavx2", "-mfma", "-mbmi2"),
    features=("AVX2", "FMA3"),
    multiplies=_MULTIPLIES | _NIBBLES,
    lookup_cost=16,
    extensions={"vnni": Extension("avx_vnni", "avxvnni", "-mavxvnni", _VNNI)},
    intrinsics={
        **_SCALARS,
        **_widening(8),
        "vrounded": opaque("defined(__AVX2__)", "x"),
        **given(_GCC, **{f"vto_{k}": _narrow_by_shuffle(k, n) for k, n in _NARROW.items()}),
        **given(
            f"defined(__AVX2__) && {_GCC}",  # which does not find these two by itself
            vabove="return __builtin_ia32_maxps256(a, b);",
            vbelow="return __builtin_ia32_minps256(a, b);",
        ),
        **given(
            "defined(__AVX2__)",
            vload_some="""return __builtin_ia32_maskloadps256((const vf *)(const void *)p,
                $viota() < (int32_t)n);""",
            vstore_some="""if (__builtin_constant_p(n)) memcpy(p, &x, (size_t)n * 4);
                else __builtin_ia32_maskstoreps256((vf *)(void *)p, $viota() < (int32_t)n, x);""",
            vany="return __builtin_ia32_movmskps256((vf)x);",
            vchoose="""__asm__("vpermps %0, %2, %0; vpermps %1, %2, %1" : "+&x"(a), "+&x"(b)
                : "x"(k));
                return $vselect((k & 8) == 0, a, b);""",
            vfetch=_gather_nearby(8),
            vnearest="return __builtin_ia32_cvtps2dq256(x);",
            vstore_int16="""__asm__("vpackssdw %1, %0, %0; vpermq $$216, %0, %0"
                : "+x"(a) : "x"(b));
                memcpy(p, &a, sizeof a);""",
        ),
        **_compact_weights("defined(__AVX2__)", "x"),
        **given("defined(__AVXVNNI__)", vdot_uint8=_accumulate("%{vex%} vpdpbusd", "x")),
        "vdot_int16": (
            Intrinsic("defined(__AVXVNNI__)", _accumulate("%{vex%} vpdpwssd", "x")),
            Intrinsic("defined(__AVX2__)", _multiply_pairs("x")),
        ),
    },
)

_FIRST_N = "(unsigned short)((1u << n) - 1)"

AVX512 = InstructionSet(
    "x86-64-avx512",
    "x86_64",
    vector_bytes=64,
    registers=32,
    triple="x86_64-linux-gnu",
    cpu="x86_64_v4+prfchw",
    flags=(*AVX2.flags, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mprfchw"),
    features=("AVX512_SKX",),
    multiplies=_MULTIPLIES | _NIBBLES | {"half": dot_product("int16", "int16", instructions=2)},
    lookup_cost=math.inf,
    extensions={
        "bf16": Extension(
            "avx512_bf16",
            "avx512bf16",
            "-mavx512bf16",
            {"bf16": dot_product("bfloat16", "bfloat16")},
        ),
        "vbmi": Extension("avx512vbmi", "avx512vbmi", "-mavx512vbmi", lookup_cost=12),
        "vnni": Extension("avx512_vnni", "avx512vnni", "-mavx512vnni", _VNNI),
        # AMD's cores can add while they multiply.
        "zen": Extension(
            "sse4a", multiplies={"paired": Multiply("float32", "float32", "", 1, True)}
        ),
    },
    intrinsics={
        **_SCALARS,
        **_widening(16),
        "vrounded": opaque("defined(__AVX512F__)", "v"),
        "verf": (Intrinsic("defined(__AVX512F__)", _erf_by_table),),
        **given(
            f"defined(__AVX512F__) && {_GCC}",
            vabove="return __builtin_ia32_maxps512_mask(a, b, a, -1, 4);",
            vbelow="return __builtin_ia32_minps512_mask(a, b, a, -1, 4);",
        ),
        **given(
            "defined(__AVX512F__)",
            vload_some=f"return __builtin_ia32_loadups512_mask(p, $vsplat(0), {_FIRST_N});",
            vstore_some=f"__builtin_ia32_storeups512_mask(p, x, {_FIRST_N});",
            vany="return __builtin_ia32_cvtd2mask512(x);",
            vchoose='__asm__("vpermt2ps %2, %1, %0" : "+v"(a) : "v"(k), "v"(b));\nreturn a;',
            vfetch=_gather_nearby(16),
            vnearest="return __builtin_ia32_cvtps2dq512_mask(x, $visplat(0), -1, 4);",
            # Paired tiles use every register. Left to order these three, compilers spill some.
            vheld='__asm__ volatile("" : "+v"(x));\nreturn x;',
            vsingle=_accumulate("vfmadd231ps", "v", " volatile"),
            vpaired="""vf first, second;
                __asm__ volatile("vaddps %3, %4, %1; vaddps %5, %6, %2; vfmadd231ps %2, %1, %0"
                : "+v"(sums), "=&v"(first), "=&v"(second) : "v"(a), "v"(b), "v"(c), "v"(d));
                return sums;""",
        ),
        **given(
            "defined(__AVX512DQ__)",
            vdecay=_power_of_two("$vselect(x < -87, $vsplat(-INFINITY), x * 1.44269504f)", "e"),
            vgate=_power_of_two("x * -1.44269504f", "a / (e + 1)"),
        ),
        "vdot_int16": (
            Intrinsic("defined(__AVX512VNNI__)", _accumulate("vpdpwssd", "v")),
            Intrinsic("defined(__AVX512BW__)", _multiply_pairs("v")),
        ),
        **_compact_weights("defined(__AVX512BW__)", "v"),
        **given("defined(__AVX512VNNI__)", vdot_uint8=_accumulate("vpdpbusd", "v")),
        **given(
            "defined(__AVX512BF16__)",
            vdot_bfloat16=_accumulate("vdpbf16ps", "v"),
            vbfloat16='vuint16 y; __asm__("vcvtneps2bf16 %1, %0" : "=v"(y) : "v"(x)); return y;',
        ),
        **given(
            "defined(__AVX512VBMI__)",
            vlookup="""const vi first = $viload(bytes), second = $viload(bytes + 64);
                const vi third = $viload(bytes + 128), fourth = $viload(bytes + 192);
                vi low = k, high = k;
                __asm__("vpermi2b %2, %1, %0" : "+v"(low) : "v"(first), "v"(second));
                __asm__("vpermi2b %2, %1, %0" : "+v"(high) : "v"(third), "v"(fourth));
                return $vpick((k & 128) == 0, low, high);""",
        ),
    },
)
