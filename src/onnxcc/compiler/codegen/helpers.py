"""The small C functions that expressions call, in portable form for any vector width.

Vectors are GCC's and Clang's generic ones. An instruction set's table may have a faster body for
any of these. In a body, `$name` calls another helper, which must come earlier in the tables.
"""

from collections.abc import Iterable

from onnxcc.compiler.codegen.mathematics import mathematics
from onnxcc.compiler.codegen.minifloats import minifloats
from onnxcc.compiler.codegen.printer import resolved
from onnxcc.compiler.codegen.text import indented
from onnxcc.targets import Target
from onnxcc.targets.intrinsics import by_lane

_SCALAR = {
    "index_t min64(index_t a, index_t b)": "return (a < b) ? a : b;",
    "index_t max64(index_t a, index_t b)": "return (a > b) ? a : b;",
    "index_t broadcast64(index_t a, index_t b)": "return (a == 1) ? b : a;",
    "index_t quotient(index_t a, index_t b)": "return (index_t)((uindex_t)a / (uindex_t)b);",
    "index_t modulo(index_t a, index_t b)": "return (index_t)((uindex_t)a % (uindex_t)b);",
    "index_t floor_quotient(index_t a, index_t b)": (
        "return (b > 0) ? ((a / b) - ((a % b) < 0)) : 0;"
    ),
    "index_t floor_modulo(index_t a, index_t b)": (
        "return (b > 0) ? ((a % b) + (((a % b) < 0) * b)) : 0;"
    ),
    "int64_t divide(int64_t a, int64_t b)": (
        "return b == 0 ? 0 : b == -1 ? (int64_t)-(uint64_t)a : a / b;"
    ),
    "int64_t power(int64_t a, int64_t b)": """
        uint64_t result = 1u;
        uint64_t base = (uint64_t)a;
        if ((b < 0) && (a != 1) && (a != -1)) {
            return 0;
        }
        for (uint64_t rest = (uint64_t)b; rest != 0u; rest >>= 1) {
            result *= ((rest & 1u) != 0u) ? base : 1u;
            base *= base;
        }
        return (int64_t)result;""",
    # To a lower address, which may overlap.
    "void move_down(void *to, const void *from, size_t count)": "(void)memmove(to, from, count);",
    "int32_t to_int32(double x)": (
        "return x > -2147483649.0 && x < 2147483648.0 ? (int32_t)x : INT32_MIN;"
    ),
    "int32_t to_int32_single(float x)": (
        "return ((x >= -0x1p31f) && (x < 0x1p31f)) ? (int32_t)x : INT32_MIN;"
    ),
    "int64_t to_int64(double x)": "return x >= -0x1p63 && x < 0x1p63 ? (int64_t)x : INT64_MIN;",
    "uint64_t to_uint64(double x)": (
        "return x >= 0 && x < 0x1p64 ? (uint64_t)x : (uint64_t)$to_int64(x);"
    ),
    "uint32_t float32_bits(float x)": "uint32_t b; (void)memcpy(&b, &x, 4); return b;",
    "float float32_of(uint32_t b)": "float x; (void)memcpy(&x, &b, 4); return x;",
    "uint64_t float64_bits(double x)": "uint64_t b; (void)memcpy(&b, &x, 8); return b;",
    "double float64_of(uint64_t b)": "double x; (void)memcpy(&x, &b, 8); return x;",
    "float bfloat16_of(uint16_t b)": "return $float32_of((uint32_t)b << 16);",
    "uint16_t bfloat16_bits(float x)": """
        uint32_t b = $float32_bits(x);
        return (uint16_t)(x != x ? b >> 16 | 64 : (b + 0x7fff + (b >> 16 & 1)) >> 16);""",
    "float float16_of(uint16_t b)": """
        uint32_t size = b & 0x7fffu, sign = (uint32_t)(b & 0x8000u) << 16;
        if (size < 0x400) return $float32_of(sign | $float32_bits((float)size * 0x1p-24f));
        return $float32_of(sign | ((size << 13) + (size < 0x7c00 ? 0x38000000u : 0x70000000u)));""",
    "uint16_t float16_bits(float x)": """
        uint32_t b = $float32_bits(x), size = b & 0x7fffffffu, sign = b >> 16 & 0x8000u;
        if (size >= 0x477ff000u) return (uint16_t)(sign | (size > 0x7f800000u ? 0x7e00u : 0x7c00u));
        if (size < 0x38800000u) return (uint16_t)(sign | ($float32_bits(fabsf(x) + 0.5f) & 0x7ffu));
        return (uint16_t)(sign | (size - 0x38000000u + 0xfffu + (size >> 13 & 1)) >> 13);""",
    # A product that is not fused into the addition that follows.
    "float rounded_float(float x)": "volatile float stored = x; return stored;",
    "double rounded_double(double x)": "volatile double stored = x; return stored;",
    # An index that moves on step by step, for want of registers to hold all its values.
    "int64_t held_index(int64_t x)": "return x;",
    "int8_t int4_of(int64_t b)": "return (int8_t)(((b & 15) ^ 8) - 8);",
    "int8_t int4_bits(int8_t x)": "return x & 15;",
    "uint8_t uint4_of(int64_t b)": "return b & 15;",
    "uint8_t uint4_bits(uint8_t x)": "return x & 15;",
}

# For integer kernels and fixed point. A word's first byte is its lowest.
_INTEGER = {
    "void fill_bytes(void *to, int byte, size_t count)": "(void)memset(to, byte, count);",
    "int32_t multiply_high(int32_t a, int32_t b)": "return (int32_t)(((int64_t)a * b) >> 32);",
    "int32_t saturate_int8(int32_t x)": "return (x < -128) ? -128 : ((x > 127) ? 127 : x);",
    "int32_t saturate_uint8(int32_t x)": "return (x < 0) ? 0 : ((x > 255) ? 255 : x);",
    "uint32_t signed_word_int8(const int8_t *p)": "uint32_t x;\n(void)memcpy(&x, p, 4);\nreturn x;",
    "uint32_t signed_word_uint8(const uint8_t *p)": (
        "return $signed_word_int8((const int8_t *)p) ^ 0x80808080u;"
    ),
    # The first and the third byte, each widened to a signed halfword.
    "uint32_t even_bytes(uint32_t x)": "return (x & 0x00ff00ffu) | ((x & 0x00800080u) * 0x1feu);",
    "uint32_t odd_bytes(uint32_t x)": "return $even_bytes(x >> 8);",
    "uint32_t integer_root(uint64_t x)": """uint32_t root = 0u;
        for (uint32_t bit = 0x80000000u; bit != 0u; bit >>= 1) {
            const uint64_t trial = root | bit;
            root |= ((trial * trial) <= x) ? bit : 0u;
        }
        return root;""",
    # Squaring a number from 1 to 2 doubles its logarithm, which gives the fraction's next bit.
    "int32_t integer_log2(uint64_t x, int bits)": """int32_t result = 63;
        uint64_t rest = x;
        while ((rest >> 63) == 0u) {
            rest <<= 1;
            result--;
        }
        for (int k = 0; k < bits; k++) {
            rest = (rest >> 32) * (rest >> 32);
            result = (2 * result) + (int32_t)(rest >> 63);
            rest <<= 1u - (rest >> 63);
        }
        return result;""",
}

# At width one a vector is a float, so that kernels are plain C there.
_ONE_LANE = {
    "vf vsplat(float x)": "return x;",
    "vf vload(const float *p)": "return *p;",
    "void vstore(float *p, vf x)": "*p = x;",
    "vi viload(const void *p)": "vi x; (void)memcpy(&x, p, sizeof x); return x;",
    "vi vword(const void *p)": "return $viload(p);",
    "vf vreal(vi x)": "return (float)x;",
    "vf vload_int8(const int8_t *p)": "return *p;",
    "vf vload_uint8(const uint8_t *p)": "return *p;",
    "vf vload_float16(const uint16_t *p)": "return $float16_of(*p);",
    "vf vload_bfloat16(const uint16_t *p)": "return $bfloat16_of(*p);",
    "int vany(int x)": "return x;",
    "vf vabs(vf x)": "return fabsf(x);",
    "vf vbelow(vf a, vf b)": "return (a < b) ? a : b;",
    "float vf_add(vf x)": "return x;",
    "void prefetch(uintptr_t at)": "(void)at;",
}


def _vector(lanes: int) -> dict[str, str]:
    def elementwise(function: str) -> str:
        builtin = f"__builtin_elementwise_{function}"  # each came in another version of Clang
        return (
            f"#if HAS_BUILTIN({builtin})\nreturn {builtin}(x);\n#else\n"
            f"return (vf){by_lane(function + 'f(x[{}])', lanes)};\n#endif"
        )

    def across(kind: str, combine: str) -> str:
        steps = [1 << k for k in reversed(range(lanes.bit_length() - 1))]
        swaps = (", ".join(f"x[{k ^ step}]" for k in range(lanes)) for step in steps)
        return (
            "".join(f"{{ {kind} y = {{{swap}}}; x = {combine}; }}\n" for swap in swaps)
            + "return x[0];"
        )

    narrow = ("int8", "uint8", "int16", "uint16")
    return {
        "void prefetch(uintptr_t at)": "__builtin_prefetch((const void *)at, 0, 2);",
        "void prefetch_write(uintptr_t at)": "__builtin_prefetch((const void *)at, 1, 3);",
        "vf vsplat(float x)": f"return (vf){by_lane('x', lanes)};",
        "vi visplat(int32_t x)": f"return (vi){by_lane('x', lanes)};",
        "vi viota(void)": f"return (vi){by_lane('{}', lanes)};",
        "vf vload(const float *p)": "vf x; memcpy(&x, p, sizeof x); return x;",
        "void vstore(float *p, vf x)": "memcpy(p, &x, sizeof x);",
        "vi viload(const void *p)": "vi x; memcpy(&x, p, sizeof x); return x;",
        "vi vword(const void *p)": "int32_t x; memcpy(&x, p, sizeof x); return $visplat(x);",
        **{f"vi vfrom_{k}(v{k} x)": "return __builtin_convertvector(x, vi);" for k in narrow},
        **{
            f"v{k} vto_{k}(vi x)": f"return __builtin_convertvector(x, v{k});" for k in narrow[::-1]
        },
        "vf vreal(vi x)": "return __builtin_convertvector(x, vf);",
        "vi vtruncate(vf x)": "return __builtin_convertvector(x, vi);",
        **{
            f"vf vload_{k}(const {k}_t *p)": f"""v{k} x; memcpy(&x, p, sizeof x);
                return $vreal($vfrom_{k}(x));"""
            for k in narrow[:2]
        },
        "vi vpick(vi mask, vi a, vi b)": "return (a & mask) | (b & ~mask);",
        "vf vselect(vi mask, vf a, vf b)": "return (vf)$vpick(mask, (vi)a, (vi)b);",
        "vf vload_some(const float *p, int64_t n)": (
            "vf x = {0};\nfor (int l = 0; l < n; l++) x[l] = p[l];\nreturn x;"
        ),
        "void vstore_some(float *p, vf x, int64_t n)": "for (int l = 0; l < n; l++) p[l] = x[l];",
        "vf vgather(const float *p, int64_t step)": (
            f"return step == 1 ? $vload(p) : (vf){by_lane('p[{} * step]', lanes)};"
        ),
        "vuint16 vgather_halves(const uint16_t *p, int64_t step)": f"""vuint16 x;
            if (step != 1) return (vuint16){by_lane("p[{} * step]", lanes)};
            memcpy(&x, p, sizeof x);
            return x;""",
        "void vscatter(float *p, vf x, int64_t step)": " ".join(
            f"p[{lane} * step] = x[{lane}];" for lane in range(lanes)
        ),
        "int vany(vi x)": across("vi", "x | y"),
        # Lane k of a followed by b, for each k, which is taken modulo their length.
        "vf vchoose(vf a, vf b, vi k)": f"""k &= {2 * lanes - 1};
            for (int l = 0; l < {lanes}; l++)
            k[l] = k[l] < {lanes} ? ((vi)a)[k[l]] : ((vi)b)[k[l] - {lanes}];
            return (vf)k;""",
        "vf vfetch(const float *p, vi k)": f"return (vf){by_lane('p[k[{}]]', lanes)};",
        # It takes the low byte of each lane, and leaves the other bytes undefined.
        "vi vlookup(const char *bytes, vi k)": (
            f"return (vi){by_lane('bytes[k[{}] & 255]', lanes)};"
        ),
        # These two give NaN where b is, and need not where a is. So a constant goes first.
        "vf vabove(vf a, vf b)": "return $vselect(a > b, a, b);",
        "vf vbelow(vf a, vf b)": "return $vselect(a < b, a, b);",
        "vf vmax(vf a, vf b)": "return (vf)((vi)$vabove(b, a) | (b != b));",
        "vf vmin(vf a, vf b)": "return (vf)((vi)$vbelow(b, a) | (b != b));",
        "vf vclamp(vf x, float low, float high)": (
            "return $vbelow($vsplat(high), $vabove($vsplat(low), x));"
        ),
        "vf vabs(vf x)": "return (vf)((vi)x & INT32_MAX);",
        "vf vfloor(vf x)": elementwise("floor"),
        "vf vceil(vf x)": elementwise("ceil"),
        "vf vround(vf x)": elementwise("rint"),
        "vi vnearest(vf x)": "return $vtruncate($vround(x));",
        "vf vratio(vf a, vf b)": "return a / b;",  # where the last bit may be wrong
        "void vstore_int16(int16_t *p, vi a, vi b)": """
            const vint16 low = $vto_int16(a), high = $vto_int16(b);
            memcpy(p, &low, sizeof low);
            memcpy((char *)p + sizeof low, &high, sizeof high);""",
        "vf vrough_ratio(vf a, vf b)": "return a / b;",  # where 15 bits are enough
        "vf vunscale(vf a, vf b)": "return a / b;",  # exact, where b is a constant
        "vf vsqrt(vf x)": elementwise("sqrt"),
        "vf vrounded(vf x)": "volatile vf stored = x; return stored;",
        "vf vround_bfloat16(vf x)": """const vu bits = (vu)x, up = bits + 0x7fff + (bits >> 16 & 1);
            return (vf)($vpick(x != x, (vi)bits | 0x400000, (vi)up) & -65536);""",
        "vuint16 vbfloat16(vf x)": "return $vto_uint16((vi)((vu)$vround_bfloat16(x) >> 16));",
        "vf vfrom_bfloat16(vuint16 x)": "return (vf)((vu)$vfrom_uint16(x) << 16);",
        "vf vfrom_float16(vuint16 x)": """const vi bits = $vfrom_uint16(x), size = bits & 0x7fff;
            const vi normal = (size << 13) + 0x38000000 + ((size >= 0x7c00) & 0x38000000);
            const vi y = $vpick(size < 0x400, (vi)($vreal(size) * 0x1p-24f), normal);
            return (vf)((vu)y | (vu)(bits & 0x8000) << 16);""",
        "vuint16 vfloat16(vf x)": """const vi size = (vi)$vabs(x), sign = (vi)x >> 16 & 0x8000;
            const vi normal = (vi)(((vu)size - 0x37fff001 + (vu)(size >> 13 & 1)) >> 13);
            const vi tiny = (vi)($vrounded((vf)size) + 0.5f) & 0x7ff;
            const vi y = $vpick(size < 0x38800000, tiny, normal);
            const vi special = ((size > 0x7f800000) & 0x200) | 0x7c00;
            return $vto_uint16(sign | $vpick(size >= 0x477ff000, special, y));""",
        **{
            f"vf vload_{k}(const uint16_t *p)": f"""vuint16 x; memcpy(&x, p, sizeof x);
                return $vfrom_{k}(x);"""
            for k in ("float16", "bfloat16")
        },
        # Adding 2^13 times the value's power of two rounds it to 11 bits.
        "vf vround_float16(vf x)": """const vf size = $vabs($vrounded(x));
            const vf power = $vclamp((vf)((vi)size & 0x7f800000), 0x1p-14f, 0x1p16f) * 0x1p13f;
            const vf y = $vselect(size >= 65520, $vsplat(INFINITY), (size + power) - power);
            return (vf)((vi)y | ((vi)x & INT32_MIN));""",
        "float vf_add(vf x)": across("vf", "x + y"),
        "float vf_mul(vf x)": across("vf", "x * y"),
        "float vf_min(vf x)": across("vf", "$vmin(x, y)"),
        "float vf_max(vf x)": across("vf", "$vmax(x, y)"),
        "int32_t vi_add(vi x)": across("vi", "(vi)((vu)x + (vu)y)"),
        "int32_t vi_mul(vi x)": across("vi", "(vi)((vu)x * (vu)y)"),
        "int32_t vi_min(vi x)": across("vi", "$vpick(x < y, x, y)"),
        "vi vlarger(vi a, vi b)": "return $vpick(a > b, a, b);",
        "int32_t vi_max(vi x)": across("vi", "$vlarger(x, y)"),
        # The rest are the multiply forms of micro-kernels.
        "vi vjoin(const int8_t *a, const int8_t *b)": f"""vi x; memcpy(&x, a, {2 * lanes});
            memcpy((char *)&x + {2 * lanes}, b, {2 * lanes});
            return x;""",
        "const float *or_zeros(const float *p)": (
            f"static const float zeros[{16 * lanes}];\nreturn p ? p : zeros;"
        ),
        "const float *held_address(const float *x)": "return x;",
        "vf vheld(vf x)": "return x;",
        "vf vmultiply_float64(vf sums, vf w, double x)": f"""
            typedef double vd __attribute__((vector_size({4 * lanes})));
            return (vf)((vd)sums + (vd)w * x);""",
        "vf vsingle(vf sums, vf x, vf w)": "return sums + x * w;",
        "vf vpaired(vf sums, vf a, vf b, vf c, vf d)": "return sums + (a + b) * (c + d);",
        "vi vadd_halves(vi x)": "return (x >> 16) + ((vi)((vu)x << 16) >> 16);",
        "vi vdot_nibbles(vi sums, vi codes, vi x)": f"""
            typedef int16_t halves __attribute__((vector_size({4 * lanes})));
            const halves q = (halves)codes, a = (halves)x, low = ((a & 255) ^ 128) - 128;
            return (vi)((halves)sums + (q & 255) * low + (q >> 8) * (a >> 8));""",
        "vf vdot_bfloat16(vf sums, vi x, vi w)": """sums += (vf)((vu)x << 16) * (vf)((vu)w << 16);
            return sums + (vf)(x & -65536) * (vf)(w & -65536);""",
    }


def _dot_product(bits: int, signed: bool) -> str:
    """Each narrow value is shifted to the top of its word, and back down with its sign."""

    def part(word: str, k: int, signed: bool) -> str:
        return f"(vi)(({'vi' if signed else 'vu'})((vu){word} << {32 - bits - k}) >> {32 - bits})"

    terms = (f"\n+ (vu)({part('x', k, signed)} * {part('w', k, True)})" for k in range(0, 32, bits))
    return f"return (vi)((vu)sums{''.join(terms)});"


_DOT_PRODUCTS = {
    f"vi vdot_{name}(vi sums, vi x, vi w)": _dot_product(bits, signed)
    for name, bits, signed in (("uint8", 8, False), ("int8", 8, True), ("int16", 16, True))
}


def _header(target: Target) -> str:
    if target.lanes == 1:
        return """\
#ifdef __clang__ /* which would fill the flash with copies of loops */
#define NO_UNROLL _Pragma("nounroll")
#else
#define NO_UNROLL
#endif
#ifdef __GNUC__ /* each step keeps its own registers, stack frame and symbol */
#define KERNEL static __attribute__((noinline))
#define HELPER static inline __attribute__((unused))
#else
#define KERNEL static
#define HELPER static inline
#endif
#define COLD KERNEL
typedef float vf;
typedef int32_t vi;
typedef uint32_t vu;
"""
    size = target.isa.vector_bytes
    return f"""{target.isa.preamble}\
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
#ifndef ADDEND
#define ADDEND(constant, x) (constant)
#endif
#ifndef CROWDED /* a function that needs every register */
#define CROWDED
#endif
#pragma GCC diagnostic ignored "-Wpsabi"
#define UNROLL _Pragma("GCC unroll {target.lanes}")
#define NO_UNROLL _Pragma("GCC unroll 1")
#define KERNEL static __attribute__((noinline)) WIDE
#if defined(ONNXCC_ROOMY) && defined(__clang__) /* in process, where compile time counts */
#define COLD KERNEL __attribute__((optnone))
#else
#define COLD KERNEL
#endif
#define HELPER static inline __attribute__((always_inline, unused)) WIDE
""" + "".join(
        f"typedef {element} {name} __attribute__((vector_size({int(share * size)})));\n"
        for name, (element, share) in target.isa.vector_types.items()
    )


def prelude(target: Target, called: Iterable[str], index_bits: int = 64) -> str:
    """The macros and types of a target, and the helpers that some calls need."""
    indices = "".join(f"typedef {u}int{index_bits}_t {u}index_t;\n" for u in ("", "u"))
    return "\n".join([_header(target) + indices, *definitions(target, called)])


def definitions(target: Target, called: Iterable[str]) -> list[str]:
    """Each starts with the macro HELPER, and comes after those that it calls."""
    lanes, used, texts = target.lanes, set(called), []
    bodies = (
        _SCALAR
        | _INTEGER
        | (
            _vector(lanes) | mathematics(lanes, target.precision == "half")
            if lanes > 1
            else _ONE_LANE
        )
    )
    bodies |= minifloats(vectors=False) | (minifloats(vectors=True) if lanes > 1 else {})
    for signature, body in reversed((bodies | _DOT_PRODUCTS | dict(target.isa.helpers)).items()):
        if (name := signature.split("(")[0].split()[-1].lstrip("*")) in used:
            for condition, faster in reversed(target.isa.intrinsics.get(name, ())):
                faster = faster if isinstance(faster, str) else faster()
                body = f"#if {condition}\n{faster}\n#else\n{body}\n#endif"
            body, helpers = resolved(body)
            used.update(helpers)
            texts.append(f"HELPER {signature} {{\n{indented(body)}}}\n")
    return texts[::-1]
