"""Arm microcontrollers with a floating-point unit."""

from onnxcc.targets.description import InstructionSet, opaque


def _cortex_m(core: str, llvm_unit: str, unit: str) -> InstructionSet:
    """Single precision is asked of the floating-point unit, since only some M7 parts have more."""
    return InstructionSet(
        f"cortex-{core}",
        "thumb",
        vector_bytes=4,
        registers=32,
        # Zig has no C library for a bare machine. The headers of any with the same ABI will do.
        triple="thumb-linux-musleabihf",
        cpu=f"cortex_{core}+{llvm_unit}",
        flags=(f"-mcpu=cortex-{core}", "-mthumb", "-mfloat-abi=hard", f"-mfpu={unit}"),
        cross_compiler="arm-none-eabi-gcc",
        bare=True,
        intrinsics={"rounded_float": opaque("defined(__GNUC__) && defined(__ARM_FP)", "t")},
    )


CORTEX_M7 = _cortex_m("m7", "fp_armv8d16sp", "fpv5-sp-d16")
CORTEX_M4 = _cortex_m("m4", "vfp4d16sp", "fpv4-sp-d16")
