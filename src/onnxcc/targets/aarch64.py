"""64-bit Arm with NEON, and the Cortex-A and Neoverse cores that have it."""

from dataclasses import replace

from onnxcc.targets.description import (
    KB,
    Core,
    Extension,
    InstructionSet,
    Multiply,
    Target,
    by_codes,
)
from onnxcc.targets.intrinsics import Intrinsic, given, opaque

_NEON = "defined(__aarch64__)"

# GCC's first scheduling pass hoists so many loads that a tile's sums no longer fit in registers.
# A multiply-add overwrites its addend. Loading that anew is free, where a copy takes a multiplier.
_PREAMBLE = """\
#include <arm_neon.h>
typedef float16x8_t vh;
#ifndef __clang__
#define CROWDED __attribute__((optimize("no-schedule-insns")))
#endif
#define ADDEND(c, after) ({ \\
    static const float32x4_t constant = {c, c, c, c}; \\
    float32x4_t loaded; \\
    __asm__("ldr %q0, %1" : "=w"(loaded) : "m"(constant), "w"(after)); \\
    loaded; })
"""


def _by_lane(left: str, step: str, instructions: float = 1) -> Multiply:
    return Multiply(left, left, step, instructions, by_lane=True, temporaries=2)


def _pair(half: int) -> str:
    """Two of a row's bytes, in every 16-bit lane."""
    return f"(int8x16_t)vdupq_laneq_s16((int16x8_t){{2}}, 2 * {{lane}} + {half})"


_FLOAT = _by_lane("float32", "vfmaq_laneq_f32({0}, {1}, {2}, {lane})")
_HALF = _by_lane("float16", "$vmultiply_float16_{lane}({0}, {1}, {2})")
_DOT = replace(
    _by_lane("int8", "vdotq_laneq_s32({0}, (int8x16_t){1}, (int8x16_t){2}, {lane})"),
    lanewise="vdotq_s32({0}, (int8x16_t){1}, (int8x16_t){2})",
)
_CODES = by_codes(_DOT.lanewise, "int8")
_MATRIX = Multiply("int8", "int8", "vmmlaq_s32({0}, (int8x16_t){2}, (int8x16_t){1})")


# Without a dot product, bytes are multiplied into 16 bits and added to the sums in pairs. For
# that a vector of weights holds the first two bytes of each word, and then the other two.
def _widening(sum_of: str, instructions: float) -> Multiply:
    def step(low: str, high: str) -> str:
        first = f"vmull_s8(vget_low_s8((int8x16_t){{1}}), vget_low_s8({low}))"
        return sum_of.replace("LOW", first).replace("HIGH", f"(int8x16_t){{1}}, {high}")

    return replace(
        _by_lane("int8", step(_pair(0), _pair(1)), instructions),
        lanewise=step("(int8x16_t){2}", "(int8x16_t){2}"),
        pair_order=(0, 2, 4, 6, 1, 3, 5, 7),
        intermediate="int16x8_t",
        temporaries=6,
    )


_WIDENING = _widening("vpadalq_s16(vpadalq_s16({0}, LOW), vmull_high_s8(HIGH))", 3)
# Two products fit in 16 bits if no weight is -128.
_SYMMETRIC = _widening("LOW; vmlal_high_s8({3}, HIGH); vpadalq_s16({0}, {3})", 2)


def _pack(kind: str, narrow: str) -> str:
    return f"""const int16x8_t first = vqmovn_high_s32(vqmovn_s32(a), b);
        const int16x8_t second = vqmovn_high_s32(vqmovn_s32(c), d);
        {kind}8x16_t x = {narrow}_high_s16({narrow}_s16(first), second);
        x = vmaxq_{"s" if kind == "int" else "u"}8(x, ({kind}8x16_t)low);
        return (vi)vminq_{"s" if kind == "int" else "u"}8(x, ({kind}8x16_t)high);"""


_HELPERS = {
    "vi vrescale(vi sums, vi multipliers)": "return vqrdmulhq_s32(sums, multipliers);",
    "vi vpack_int8(vi a, vi b, vi c, vi d, vi low, vi high)": _pack("int", "vqmovn"),
    "vi vpack_uint8(vi a, vi b, vi c, vi d, vi low, vi high)": _pack("uint", "vqmovun"),
    "void vstore_bytes(void *p, vi x, int count)": """const int32_t word = count & 8 ? x[2] : x[0];
        if (count & 16) vst1q_s8(p, (int8x16_t)x);
        if (count & 8) vst1_s8(p, vget_low_s8((int8x16_t)x));
        if (count & 4) memcpy((char *)p + (count & 8), &word, 4);""",
    # These two zero the other lanes, which GCC would do again.
    "vi vload_half(const void *p)": """vi x;
        __asm__("ldr %d0, %1" : "=w"(x) : "m"(*(const char (*)[8])p));
        return x;""",
    "vi vload_word(const void *p)": """vi x;
        __asm__("ldr %s0, %1" : "=w"(x) : "m"(*(const char (*)[4])p));
        return x;""",
    "vi vflip_signs(vi x)": "return (vi)((uint8x16_t)x ^ 128);",
    **{
        f"vi vzip_{name}(vi a, vi b)": f"return (vi)vzip{part}q_s{n}(({t})a, ({t})b);"
        for name, part, n, t in (
            ("bytes", 1, 8, "int8x16_t"),
            ("pairs_low", 1, 16, "int16x8_t"),
            ("pairs_high", 2, 16, "int16x8_t"),
            ("halves_low", 1, 64, "int64x2_t"),
            ("halves_high", 2, 64, "int64x2_t"),
        )
    },
    "void held_memory(void *p)": '__asm__ volatile("" : : "r"(p) : "memory");',
    # As intrinsics, these would have GCC copy each vector of sums to change its type.
    **{
        f"vf vmultiply_float16_{lane}(vf sums, vf w, vf x)": (
            f'__asm__("fmla %0.8h, %1.8h, %2.h[{lane}]" : "+w"(sums) : "w"(w), "x"(x));\n'
            "return sums;"
        )
        for lane in range(8)
    },
    "vf vadd_float16(vf a, vf b)": (
        '__asm__("fadd %0.8h, %0.8h, %1.8h" : "+w"(a) : "w"(b));\nreturn a;'
    ),
    "vf vfma_float16(vf sums, vf a, vf b)": (
        '__asm__("fmla %0.8h, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));\nreturn sums;'
    ),
    "vf vclamp_float16(vf x, float low, float high)": """
        const vf least = (vf)vdupq_n_f16((float16_t)low), most = (vf)vdupq_n_f16((float16_t)high);
        __asm__("fmax %0.8h, %0.8h, %1.8h" : "+w"(x) : "w"(least));
        __asm__("fmin %0.8h, %0.8h, %1.8h" : "+w"(x) : "w"(most));
        return x;""",
    "vh vsplat_float16(float x)": "return vdupq_n_f16((float16_t)x);",
    "vf vload_one_float16(const void *p)": """vf x;
        __asm__("ldr %h0, %1" : "=w"(x) : "m"(*(const char (*)[2])p));
        return x;""",
    "vf vwiden_low(vf x)": "return vcvt_f32_f16(vget_low_f16((float16x8_t)x));",
    "vf vwiden_high(vf x)": "return vcvt_high_f32_f16((float16x8_t)x);",
    "vf vnarrow(vf a, vf b)": "return (vf)vcvt_high_f16_f32(vcvt_f16_f32(a), b);",
    # The larger of `peak` and the size of `x`, which counts for nothing if it is NaN.
    "vf vpeak_float16(vf peak, vf x)": (
        "return (vf)vmaxnmq_f16((float16x8_t)peak, vabsq_f16((float16x8_t)x));"
    ),
    "float vf_max_float16(vf x)": "return vmaxnmvq_f16((float16x8_t)x);",
    "uint8x16x4_t vload_table(const char *bytes)": "return vld1q_u8_x4((const uint8_t *)bytes);",
    # Every byte of the vector is looked up in a constant table of 256.
    "vi vtranslate(const char *table, vi x)": """
        uint8x16_t k = (uint8x16_t)x, y = vqtbl4q_u8($vload_table(table), k);
        y = vqtbx4q_u8(y, $vload_table(table + 64), k ^ 64);
        y = vqtbx4q_u8(y, $vload_table(table + 128), k ^ 128);
        return (vi)vqtbx4q_u8(y, $vload_table(table + 192), k ^ 192);""",
}

_INTRINSICS = given(
    _NEON,
    float16_of="__fp16 x; memcpy(&x, &b, 2); return x;",
    float16_bits="const __fp16 y = (__fp16)x; uint16_t b; memcpy(&b, &y, 2); return b;",
    vload="return vld1q_f32(p);",
    vstore="vst1q_f32(p, x);",
    viload="return (vi)vld1q_s8(p);",
    vabove="return vmaxq_f32(a, b);",
    vbelow="return vminq_f32(a, b);",
    vmax="return vmaxq_f32(a, b);",
    vmin="return vminq_f32(a, b);",
    vabs="return vabsq_f32(x);",
    vfloor="return vrndmq_f32(x);",
    vceil="return vrndpq_f32(x);",
    vround="return vrndnq_f32(x);",
    vsqrt="return vsqrtq_f32(x);",
    vnearest="return vcvtnq_s32_f32(x);",
    vjoin="return (vi)vcombine_s8(vld1_s8(a), vld1_s8(b));",
    vany="return vmaxvq_u32((uint32x4_t)x) != 0;",
    vf_add="return vaddvq_f32(x);",
    vf_max="return vmaxvq_f32(x);",
    vf_min="return vminvq_f32(x);",
    vfloat16="return (vuint16)vcvt_f16_f32(x);",
    vfrom_float16="return vcvt_f32_f16((float16x4_t)x);",
    vround_float16="return vcvt_f32_f16(vcvt_f16_f32(x));",
    # An estimate of the reciprocal and two of Newton's steps take a third of a division's time.
    vratio="""vf r = vrecpeq_f32(b);
        r *= vrecpsq_f32(b, r);
        return a * (r * vrecpsq_f32(b, r));""",
    # The reciprocal is a constant, and the exact remainder corrects the product's rounding.
    vunscale="""const vf r = 1 / b, q = a * r;
        return vfmaq_f32(q, vfmsq_f32(a, q, b), r);""",
    vrough_ratio="const vf r = vrecpeq_f32(b);\nreturn (a * r) * vrecpsq_f32(b, r);",
)


def _widen(steps: str) -> str:
    return f'vi wide; __asm__("{steps}" : "=w"(wide) : "w"(x)); return wide;'


AARCH64 = InstructionSet(
    "aarch64-linux",
    "aarch64",
    vector_bytes=16,
    registers=32,
    triple="aarch64-linux-gnu",
    cross_compiler="aarch64-linux-gnu-gcc",
    architecture="-march=armv8.2-a",
    preamble=_PREAMBLE,
    helpers=_HELPERS,
    lookup_cost=4,
    slow_functions=True,
    multiplies={"f32": _FLOAT, "int8": _WIDENING, "symmetric int8": _SYMMETRIC},
    extensions={
        "dotprod": Extension("asimddp", "dotprod", "+dotprod", {"int8": _DOT, **_CODES}),
        "fp16": Extension("asimdhp", "fullfp16", "+fp16", {"half": _HALF}),
        "i8mm": Extension("i8mm", "i8mm", "+i8mm", {"matrix int8": _MATRIX}),
    },
    intrinsics={
        **dict.fromkeys(
            ("vheld", "vrounded", "rounded_float", "rounded_double"), opaque(_NEON, "w")
        ),
        "held_index": opaque(_NEON, "r"),
        "held_address": (Intrinsic(_NEON, '__asm__ volatile("" : "+r"(x));\nreturn x;'),),
        **_INTRINSICS,
        **given(
            f"{_NEON} && !defined(__clang__)",  # GCC 12 would convert lane by lane
            vfrom_int8=_widen("sxtl %0.8h, %1.8b; sxtl %0.4s, %0.4h"),
            vfrom_uint8=_widen("uxtl %0.8h, %1.8b; uxtl %0.4s, %0.4h"),
            vfrom_int16=_widen("sxtl %0.4s, %1.4h"),
            vfrom_uint16=_widen("uxtl %0.4s, %1.4h"),
            # As an intrinsic, it would not be moved out of a loop that stores.
            vload_table="""uint8x16x4_t x;
                __asm__("ld1 {%S0.16b - %V0.16b}, [%1]" : "=w"(x) : "r"(bytes));
                return x;""",
            vto_int8="return __builtin_convertvector($vto_uint16(x), vint8);",
            vto_uint8="return __builtin_convertvector($vto_uint16(x), vuint8);",
        ),
    },
)


def _core(name: str, extensions: str, core: Core) -> Target:
    isa = AARCH64.extended(frozenset(extensions.split()))
    return Target(replace(isa, name=name, flags=(*isa.flags, f"-mtune={name}")), core)


def _memory(core: Core, bandwidth: float, from_l3: float) -> Core:
    rates = replace(core, memory_bandwidth=bandwidth, peak_bandwidth=bandwidth)
    return replace(rates, l3_bandwidth=from_l3, streams=True)


# The caches and the bandwidth are those of a common chip with each core: the Raspberry Pi 3, an
# RK3566, the Raspberry Pi 4 and 5, and a server. Where the last level is the second, both fields
# name it, and `l2` is one core's share.
_IN_ORDER = Core(
    l2=256 * KB, l3=512 * KB, in_order=True, multiplies_per_cycle=1, loads_per_cycle=0.5
)
_A72 = Core(l3=1024 * KB, multiplies_per_cycle=1, loads_per_cycle=1, multiply_latency=3)
_A76 = Core(l1=64 * KB, l2=512 * KB, l3=2048 * KB)
_N2 = Core(l1=64 * KB, l2=1024 * KB, l3=8192 * KB, loads_per_cycle=3)
TYPICAL = _memory(Core(l3=2048 * KB), 6, 12)
CORES = {  # by the part number in /proc/cpuinfo, the weakest first
    0xD03: _core("cortex-a53", "", _memory(_IN_ORDER, 1.7, 8)),
    0xD05: _core("cortex-a55", "dotprod fp16", _memory(_IN_ORDER, 2, 8)),
    0xD08: _core("cortex-a72", "", _memory(_A72, 3, 8)),
    0xD0B: _core("cortex-a76", "dotprod fp16", _memory(_A76, 6, 12)),
    0xD49: _core("neoverse-n2", "dotprod fp16 i8mm", _memory(_N2, 10, 16)),
}
