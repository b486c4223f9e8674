"""64-bit Arm with NEON."""

from onnxcc.targets.description import (
    PORTABLE_MULTIPLIES,
    Extension,
    InstructionSet,
    Intrinsic,
    dot_product,
    given,
    opaque,
)

_NEON = "defined(__aarch64__)"


def _widen(steps: str) -> str:
    return f'vi wide; __asm__("{steps}" : "=w"(wide) : "w"(x)); return wide;'


AARCH64 = InstructionSet(
    "aarch64-linux",
    "aarch64",
    vector_bytes=16,
    registers=32,
    triple="aarch64-linux-gnu",
    cross_compiler="aarch64-linux-gnu-gcc",
    multiplies=PORTABLE_MULTIPLIES | {"int8": dot_product("int8", "int8", instructions=6)},
    extensions={
        "dotprod": Extension(
            "asimddp", "dotprod", "-march=armv8.2-a+dotprod", {"int8": dot_product("int8", "int8")}
        )
    },
    intrinsics={
        **dict.fromkeys(("vrounded", "rounded_float", "rounded_double"), opaque(_NEON, "w")),
        "vdot_int8": (
            Intrinsic(
                "defined(__ARM_FEATURE_DOTPROD)",
                '__asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(x), "w"(w));\n'
                "return sums;",
            ),
            Intrinsic(
                _NEON,
                """vi low, high;
                __asm__("smull %0.8h, %2.8b, %3.8b; smull2 %1.8h, %2.16b, %3.16b;"
                "saddlp %0.4s, %0.8h; saddlp %1.4s, %1.8h; addp %0.4s, %0.4s, %1.4s"
                : "=&w"(low), "=&w"(high) : "w"(x), "w"(w));
                return (vi)((vu)sums + (vu)low);""",
            ),
        ),
        **given(
            f"{_NEON} && !defined(__clang__)",  # GCC 12 would convert lane by lane
            vfrom_int8=_widen("sxtl %0.8h, %1.8b; sxtl %0.4s, %0.4h"),
            vfrom_uint8=_widen("uxtl %0.8h, %1.8b; uxtl %0.4s, %0.4h"),
            vfrom_int16=_widen("sxtl %0.4s, %1.4h"),
            vfrom_uint16=_widen("uxtl %0.4s, %1.4h"),
            vto_int8="return __builtin_convertvector($vto_uint16(x), vint8);",
            vto_uint8="return __builtin_convertvector($vto_uint16(x), vuint8);",
        ),
    },
)
