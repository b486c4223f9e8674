"""The small C functions that expressions call, written for a target's vector width.

Vectors are GCC's and Clang's generic ones. Only the functions that a model uses are emitted.
"""

from __future__ import annotations

import re

from onnxcc.emit.ctext import either
from onnxcc.emit.mathematics import mathematics
from onnxcc.emit.products import products
from onnxcc.emit.widths import conversions
from onnxcc.target import Target

_SCALAR = {
    "int64_t min64(int64_t a, int64_t b)": "return a < b ? a : b;",
    "int64_t max64(int64_t a, int64_t b)": "return a > b ? a : b;",
    "int64_t either(int64_t a, int64_t b)": "return a == 1 ? b : a;",
    "int64_t quotient(int64_t a, int64_t b)": "return (int64_t)((uint64_t)a / (uint64_t)b);",
    "int64_t modulo(int64_t a, int64_t b)": "return (int64_t)((uint64_t)a % (uint64_t)b);",
    "int64_t floor_quotient(int64_t a, int64_t b)": "return b > 0 ? a / b - (a % b < 0) : 0;",
    "int64_t floor_modulo(int64_t a, int64_t b)": "return b > 0 ? a % b + (a % b < 0) * b : 0;",
    "int64_t divide(int64_t a, int64_t b)": (
        "return b == 0 ? 0 : b == -1 ? (int64_t)-(uint64_t)a : a / b;"
    ),
    "int64_t power(int64_t a, int64_t b)": """
        uint64_t result = 1, base = (uint64_t)a;
        if (b < 0) return a == 1 || a == -1 ? (b & 1 ? a : 1) : 0;
        for (; b; b >>= 1, base *= base) result *= b & 1 ? base : 1;
        return (int64_t)result;""",
    "int32_t to_int32(double x)": (
        "return x > -2147483649.0 && x < 2147483648.0 ? (int32_t)x : INT32_MIN;"
    ),
    "int64_t to_int64(double x)": "return x >= -0x1p63 && x < 0x1p63 ? (int64_t)x : INT64_MIN;",
    "uint64_t to_uint64(double x)": (
        "return x >= 0 && x < 0x1p64 ? (uint64_t)x : (uint64_t)to_int64(x);"
    ),
    "uint32_t float32_bits(float x)": "uint32_t b; memcpy(&b, &x, 4); return b;",
    "float float32_of(uint32_t b)": "float x; memcpy(&x, &b, 4); return x;",
    "uint64_t float64_bits(double x)": "uint64_t b; memcpy(&b, &x, 8); return b;",
    "double float64_of(uint64_t b)": "double x; memcpy(&x, &b, 8); return x;",
    "float bfloat16_of(uint16_t b)": "return float32_of((uint32_t)b << 16);",
    "uint16_t bfloat16_bits(float x)": """
        uint32_t b = float32_bits(x);
        return (uint16_t)(x != x ? b >> 16 | 64 : (b + 0x7fff + (b >> 16 & 1)) >> 16);""",
    "float float16_of(uint16_t b)": """
        uint32_t size = b & 0x7fffu, sign = (uint32_t)(b & 0x8000u) << 16;
        if (size < 0x400) return float32_of(sign | float32_bits((float)size * 0x1p-24f));
        return float32_of(sign | ((size << 13) + (size < 0x7c00 ? 0x38000000u : 0x70000000u)));""",
    "uint16_t float16_bits(float x)": """
        uint32_t b = float32_bits(x), size = b & 0x7fffffffu, sign = b >> 16 & 0x8000u;
        if (size >= 0x477ff000u) return (uint16_t)(sign | (size > 0x7f800000u ? 0x7e00u : 0x7c00u));
        if (size < 0x38800000u) return (uint16_t)(sign | (float32_bits(fabsf(x) + 0.5f) & 0x7ffu));
        return (uint16_t)(sign | (size - 0x38000000u + 0xfffu + (size >> 13 & 1)) >> 13);""",
    "int8_t int4_of(int64_t b)": "return (int8_t)(((b & 15) ^ 8) - 8);",
    "int8_t int4_bits(int8_t x)": "return x & 15;",
    "uint8_t uint4_of(int64_t b)": "return b & 15;",
    "uint8_t uint4_bits(uint8_t x)": "return x & 15;",
}

# At width one a vector is a float, so that kernels are plain C there.
_ONE_LANE = {
    "vf vsplat(float x)": "return x;",
    "vf vload(const float *p)": "return *p;",
    "void vstore(float *p, vf x)": "*p = x;",
    "vi viload(const void *p)": "vi x; memcpy(&x, p, sizeof x); return x;",
    "vi vword(const void *p)": "return viload(p);",
    "vf vreal(vi x)": "return (float)x;",
    "vf vload_int8(const int8_t *p)": "return *p;",
    "vf vload_uint8(const uint8_t *p)": "return *p;",
    "int vany(int x)": "return x;",
}


def _instruction(target: Target, fallback: str, **by_target: str) -> str:
    """A body that uses an instruction of the target where the compiler has it enabled."""
    key, macro = {
        "x86-64-avx512": ("avx512", "__AVX512F__"),
        "x86-64-avx2": ("avx2", "__AVX2__"),
    }.get(target.isa, ("", ""))
    if key not in by_target:
        return fallback
    return either(macro, by_target[key], fallback)


def _vector(target: Target) -> dict[str, str]:
    lanes = target.lanes

    def listed(pattern: str) -> str:
        return "{" + ", ".join(pattern.format(lane) for lane in range(lanes)) + "}"

    def by_lane(function: str) -> str:
        builtin = f"__builtin_elementwise_{function}"  # each came in another version of Clang
        return (
            f"#if HAS_BUILTIN({builtin})\nreturn {builtin}(x);\n#else\n"
            f"return (vf){listed(function + 'f(x[{}])')};\n#endif"
        )

    def limit(name: str, sign: str) -> str:  # GCC does not find the instruction by itself
        general = f"return vselect(a {sign} b, a, b);"
        gcc = (
            "#ifdef __clang__\n"
            + general
            + "\n#else\nreturn __builtin_ia32_"
            + name
            + "{};\n#endif"
        )
        return _instruction(
            target,
            general,
            avx2=gcc.format("ps256(a, b)"),
            avx512=gcc.format("ps512_mask(a, b, a, -1, 4)"),
        )

    def across(kind: str, combine: str) -> str:
        steps = [1 << k for k in reversed(range(lanes.bit_length() - 1))]
        swaps = (
            "(" + kind + "){" + ", ".join(f"x[{k ^ step}]" for k in range(lanes)) + "}"
            for step in steps
        )
        return (
            "".join(f"{{ {kind} y = {swap}; x = {combine}; }}\n" for swap in swaps) + "return x[0];"
        )

    # Where an image is resized, the places that one vector reads lie close together.
    nearby = f"""const vi gap = k - k[0];
        const int64_t span = (int64_t)k[{lanes - 1}] - k[0] + 1;
        if (span > 0 && span <= {2 * lanes} && !vany((vi)((vu)gap >= (uint32_t)span))) {{
        const vf low = vload_some(p + k[0], min64(span, {lanes}));
        if (span <= {lanes}) return vchoose(low, low, gap);
        return vchoose(low, vload_some(p + k[0] + {lanes}, span - {lanes}), gap);
        }}
        """
    mask = "(unsigned short)((1u << n) - 1)"
    return {
        "vf vsplat(float x)": f"return (vf){listed('x')};",
        "vi visplat(int32_t x)": f"return (vi){listed('x')};",
        "vi viota(void)": f"return (vi){listed('{}')};",
        "vf vload(const float *p)": "vf x; memcpy(&x, p, sizeof x); return x;",
        "void vstore(float *p, vf x)": "memcpy(p, &x, sizeof x);",
        "vi viload(const void *p)": "vi x; memcpy(&x, p, sizeof x); return x;",
        "vi vword(const void *p)": "int32_t x; memcpy(&x, p, sizeof x); return visplat(x);",
        **conversions(target),
        "vf vreal(vi x)": "return __builtin_convertvector(x, vf);",
        **{
            f"vf vload_{kind}(const {kind}_t *p)": f"v{kind} x; memcpy(&x, p, sizeof x);\n"
            f"return vreal(vfrom_{kind}(x));"
            for kind in ("int8", "uint8")
        },
        "vi vpick(vi mask, vi a, vi b)": "return (a & mask) | (b & ~mask);",
        "vf vselect(vi mask, vf a, vf b)": "return (vf)vpick(mask, (vi)a, (vi)b);",
        "vf vload_some(const float *p, int64_t n)": _instruction(
            target,
            "vf x = {0};\nfor (int l = 0; l < n; l++) x[l] = p[l];\nreturn x;",
            avx2="return __builtin_ia32_maskloadps256((const vf *)(const void *)p, "
            "viota() < (int32_t)n);",
            avx512=f"return __builtin_ia32_loadups512_mask(p, vsplat(0), {mask});",
        ),
        "void vstore_some(float *p, vf x, int64_t n)": _instruction(
            target,
            "for (int l = 0; l < n; l++) p[l] = x[l];",
            avx2="if (__builtin_constant_p(n)) memcpy(p, &x, (size_t)n * 4);\n"
            "else __builtin_ia32_maskstoreps256((vf *)(void *)p, viota() < (int32_t)n, x);",
            avx512=f"__builtin_ia32_storeups512_mask(p, x, {mask});",
        ),
        "vf vgather(const float *p, int64_t step)": (
            f"return step == 1 ? vload(p) : (vf){listed('p[{} * step]')};"
        ),
        "int vany(vi x)": _instruction(
            target,
            across("vi", "x | y"),
            avx2="return __builtin_ia32_movmskps256((vf)x);",
            avx512="return __builtin_ia32_cvtd2mask512(x);",
        ),
        # Lane k of a followed by b, for each k, which is taken modulo their length.
        "vf vchoose(vf a, vf b, vi k)": _instruction(
            target,
            f"k &= {2 * lanes - 1};\nfor (int l = 0; l < {lanes}; l++) "
            f"k[l] = k[l] < {lanes} ? ((vi)a)[k[l]] : ((vi)b)[k[l] - {lanes}];\nreturn (vf)k;",
            avx2='__asm__("vpermps %0, %2, %0; vpermps %1, %2, %1" : "+&x"(a), "+&x"(b)\n'
            ': "x"(k));\n'
            "return vselect((k & 8) == 0, a, b);",
            avx512='__asm__("vpermt2ps %2, %1, %0" : "+v"(a) : "v"(k), "v"(b));\nreturn a;',
        ),
        "vf vfetch(const float *p, vi k)": nearby * (lanes > 4)
        + f"return (vf){listed('p[k[{}]]')};",
        "void vscatter(float *p, vf x, int64_t step)": " ".join(
            f"p[{lane} * step] = x[{lane}];" for lane in range(lanes)
        ),
        # These two give b where either is NaN, so a constant goes first.
        "vf vabove(vf a, vf b)": limit("max", ">"),
        "vf vbelow(vf a, vf b)": limit("min", "<"),
        "vf vmax(vf a, vf b)": "return (vf)((vi)vabove(b, a) | (b != b));",
        "vf vmin(vf a, vf b)": "return (vf)((vi)vbelow(b, a) | (b != b));",
        "vf vclamp(vf x, float low, float high)": (
            "return vbelow(vsplat(high), vabove(vsplat(low), x));"
        ),
        "vf vabs(vf x)": "return (vf)((vi)x & INT32_MAX);",
        "vf vfloor(vf x)": by_lane("floor"),
        "vf vceil(vf x)": by_lane("ceil"),
        "vf vround(vf x)": by_lane("rint"),
        "vi vnearest(vf x)": _instruction(
            target,
            "return __builtin_convertvector(vround(x), vi);",
            avx2="return __builtin_ia32_cvtps2dq256(x);",
            avx512="return __builtin_ia32_cvtps2dq512_mask(x, visplat(0), -1, 4);",
        ),
        "vf vsqrt(vf x)": by_lane("sqrt"),
        "float vf_add(vf x)": across("vf", "x + y"),
        "float vf_mul(vf x)": across("vf", "x * y"),
        "float vf_min(vf x)": across("vf", "vmin(x, y)"),
        "float vf_max(vf x)": across("vf", "vmax(x, y)"),
        "int32_t vi_add(vi x)": across("vi", "(vi)((vu)x + (vu)y)"),
        "int32_t vi_mul(vi x)": across("vi", "(vi)((vu)x * (vu)y)"),
        "int32_t vi_min(vi x)": across("vi", "vpick(x < y, x, y)"),
        "int32_t vi_max(vi x)": across("vi", "vpick(x > y, x, y)"),
    }


def _header(target: Target) -> str:
    if target.lanes == 1:
        return """\
#define NO_UNROLL
#define KERNEL static
#define HELPER static inline
#define PREFETCH(p) (void)(p)
typedef float vf;
typedef int32_t vi;
typedef uint32_t vu;
"""
    size = 4 * target.lanes
    return f"""\
#ifdef __clang__ /* or it would split wide vectors in two when tuning for some processors */
#define WIDE __attribute__((min_vector_width({8 * size})))
#define HAS_BUILTIN(name) __has_builtin(name)
#define SHUFFLE __builtin_shufflevector
#else
#define WIDE
#define HAS_BUILTIN(name) 0
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vi){{__VA_ARGS__}})
#pragma GCC optimize("fp-contract=fast")
#endif
#pragma GCC diagnostic ignored "-Wpsabi"
#define UNROLL _Pragma("GCC unroll {target.lanes}")
#define NO_UNROLL _Pragma("GCC unroll 1")
#define KERNEL static __attribute__((noinline)) WIDE
#define HELPER static inline __attribute__((always_inline, unused)) WIDE
#define PREFETCH(p) __builtin_prefetch((const void *)(p), 0, 2)
#define CLAIM(p) __builtin_prefetch((const void *)(p), 1, 3)
typedef float vf __attribute__((vector_size({size})));
typedef int32_t vi __attribute__((vector_size({size})));
typedef uint32_t vu __attribute__((vector_size({size})));
""" + "".join(
        f"typedef {kind}{bits}_t v{kind}{bits} __attribute__((vector_size({size * bits // 32})));\n"
        for kind in ("int", "uint")
        for bits in (8, 16)
    )


def _indented(body: str) -> str:
    text, depth = "", 1
    for line in filter(None, map(str.strip, body.splitlines())):
        depth -= line == "}"
        text += f"{'    ' * depth * (line[0] != '#')}{line}\n"
        depth += line.endswith("{")
    return text


def prelude(target: Target, code: str) -> str:
    """The definitions that `code` needs."""
    bodies = _SCALAR | (_vector(target) | mathematics(target) if target.lanes > 1 else _ONE_LANE)
    bodies |= products(target)
    used, texts = set(re.findall(r"(\w+)\(", code)), []
    for signature, body in reversed(bodies.items()):  # a function calls only earlier ones
        if re.findall(r"(\w+)\(", signature)[0] in used:
            used.update(re.findall(r"(\w+)\(", body))
            texts.append(f"HELPER {signature} {{\n{_indented(body)}}}\n")
    return "\n".join([_header(target), *reversed(texts)])
