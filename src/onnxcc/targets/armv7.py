"""32-bit Arm with NEON and VFPv4: Cortex-A7 and later, as under a 32-bit Raspberry Pi OS."""

from onnxcc.targets.description import InstructionSet, Multiply, dot_product
from onnxcc.targets.intrinsics import given, opaque

_NEON = "defined(__arm__) && defined(__ARM_NEON)"

ARMV7 = InstructionSet(
    "armv7-linux",
    "armv7l",
    vector_bytes=16,
    registers=16,
    triple="arm-linux-gnueabihf",
    cpu="generic+v7a+neon+vfp4",
    flags=("-march=armv7-a", "-mfpu=neon-vfpv4"),
    cross_compiler="arm-linux-gnueabihf-gcc",
    multiplies={
        # This NEON flushes denormals to zero, so GCC uses it for floats only where it is told to.
        "f32": Multiply("float32", "float32", "$vsingle({0}, $vsplat({2}), {1})"),
        "int8": dot_product("int8", "int8", instructions=6),
    },
    intrinsics={
        "vrounded": opaque(_NEON, "w"),
        "rounded_float": opaque(_NEON, "t"),
        **given(
            _NEON,
            vsingle='__asm__("vfma.f32 %q0, %q1, %q2" : "+w"(sums) : "w"(x), "w"(w));\n'
            "return sums;",
            vdot_int8="""vi low, high;
                __asm__("vmull.s8 %q0, %e2, %e3; vmull.s8 %q1, %f2, %f3;"
                "vpaddl.s16 %q0, %q0; vpaddl.s16 %q1, %q1;"
                "vpadd.i32 %e0, %e0, %f0; vpadd.i32 %f0, %e1, %f1"
                : "=&w"(low), "=&w"(high) : "w"(x), "w"(w));
                return (vi)((vu)sums + (vu)low);""",
        ),
    },
)
