"""Arm microcontrollers, and the boards on which QEMU runs them."""

from onnxcc.targets.description import Board, InstructionSet
from onnxcc.targets.integer_units import IntegerUnit
from onnxcc.targets.intrinsics import given, opaque
from onnxcc.targets.thumb import DSP, HAS_DSP, HELIUM, HELIUM_HELPERS, THUMB1

_MB = 1 << 20

_INTRINSICS = {
    "rounded_float": opaque("defined(__GNUC__) && defined(__ARM_FP)", "t"),
    **given(
        HAS_DSP,
        even_bytes='uint32_t y;\n__asm__("sxtb16 %0, %1" : "=r"(y) : "r"(x));\nreturn y;',
        odd_bytes='uint32_t y;\n__asm__("sxtb16 %0, %1, ror #8" : "=r"(y) : "r"(x));\nreturn y;',
        saturate_int8='int32_t y;\n__asm__("ssat %0, #8, %1" : "=r"(y) : "r"(x));\nreturn y;',
        saturate_uint8='int32_t y;\n__asm__("usat %0, #8, %1" : "=r"(y) : "r"(x));\nreturn y;',
        multiply_high="""int32_t y;
            __asm__("smmul %0, %1, %2" : "=r"(y) : "r"(a), "r"(b));
            return y;""",
    ),
}
# Thumb-1 has no long multiplication, and the compilers' own would be a call for all 64 bits.
_BY_HALVES = given(
    "defined(__thumb__) && !defined(__thumb2__)",
    multiply_high="""const int32_t a_top = a >> 16, a_low = a & 0xffff;
        const int32_t b_top = b >> 16, b_low = b & 0xffff;
        const uint32_t lowest = (uint32_t)a_low * (uint32_t)b_low;
        const int32_t middle = (a_top * b_low) + (int32_t)(lowest >> 16);
        return (a_top * b_top) + (middle >> 16) + (((a_low * b_top) + (middle & 0xffff)) >> 16);""",
)


def _cortex_m(
    core: str, unit: IntegerUnit, board: Board, llvm_fpu: str = "", *fpu_flags: str
) -> InstructionSet:
    """Without `llvm_fpu` there is no floating-point unit."""
    abi = "hard" if llvm_fpu else "soft"
    helium = HELIUM_HELPERS if unit is HELIUM else {}
    return InstructionSet(
        f"cortex-{core}",
        "thumb",
        vector_bytes=4,
        registers=32 if llvm_fpu else 8,
        # Zig has no C library for a bare machine. The headers of any with the same ABI will do.
        triple=f"thumb-linux-musleabi{'hf' if llvm_fpu else ''}",
        cpu=f"cortex_{core}+{llvm_fpu}".rstrip("+"),
        flags=(f"-mcpu=cortex-{core}", "-mthumb", f"-mfloat-abi={abi}", *fpu_flags),
        cross_compiler="arm-none-eabi-gcc",
        bare=True,
        board=board,
        integer_unit=unit,
        lookup_cost=1,
        intrinsics=_BY_HALVES if unit is THUMB1 else _INTRINSICS | helium,
    )


def _mps2(image: str, constants: int) -> Board:
    return Board(f"mps2-{image}", (0, 4 * _MB), (constants, 16 * _MB), (0x2000_0000, 4 * _MB))


# These two start in the secure state, where the first has its memory at other addresses.
_AN505 = Board(
    "mps2-an505", (0x1000_0000, 4 * _MB), (0x8000_0000, 16 * _MB), (0x3800_0000, 4 * _MB)
)
_AN547 = Board("mps3-an547", (0, _MB // 2), (0x6000_0000, 16 * _MB), (0x2100_0000, 4 * _MB))

# Single precision is asked of the floating-point unit, since only some M7 parts have more.
CORTEX_M = (
    _cortex_m("m55", HELIUM, _AN547, "mve_fp"),
    _cortex_m("m33", DSP, _AN505, "dsp+fp_armv8d16sp", "-mfpu=fpv5-sp-d16"),
    _cortex_m("m7", DSP, _mps2("an500", 0x6000_0000), "fp_armv8d16sp", "-mfpu=fpv5-sp-d16"),
    _cortex_m("m4", DSP, _mps2("an386", 0x2100_0000), "vfp4d16sp", "-mfpu=fpv4-sp-d16"),
    # QEMU's only Cortex-M0 board has 16 kB of memory. This one's Cortex-M3 runs the same code.
    _cortex_m("m0", THUMB1, _mps2("an385", 0x2100_0000)),
)
# The target whose code runs on each of the other cores, by their numbers.
ALIKE = dict.fromkeys((0, 1, 3, 23), "cortex-m0") | {35: "cortex-m33", 85: "cortex-m55"}
