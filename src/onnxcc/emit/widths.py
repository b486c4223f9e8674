"""The C functions that widen narrow integers to a vector's 32-bit lanes, and narrow them again.

GCC 12 does `__builtin_convertvector` between 8 and 32 bits mostly lane by lane, which made int8
models three times slower. So it is given, for each target, a form that it compiles well.
"""

from __future__ import annotations

from onnxcc.target import Target

_KINDS = {"int8": 1, "uint8": 1, "int16": 2, "uint16": 2}  # with their bytes


def _widened(target: Target, kind: str, size: int) -> str:
    if target.machine != "aarch64":
        return f"return (vi){{{', '.join(f'x[{lane}]' for lane in range(target.lanes))}}};"
    extend = "uxtl" if kind.startswith("u") else "sxtl"
    steps = f"%0.8h, %1.8b; {extend} %0.4s, %0.4h" if size == 1 else "%0.4s, %1.4h"
    return f'vi wide; __asm__("{extend} {steps}" : "=w"(wide) : "w"(x)); return wide;'


def _narrowed(target: Target, kind: str, size: int) -> str | None:
    if target.lanes == 8:
        places = (4 * lane + byte for lane in range(target.lanes) for byte in range(size))
        return f"""typedef uint8_t bytes __attribute__((vector_size(32)));
            const bytes low = __builtin_shuffle((bytes)x, (bytes){{{", ".join(map(str, places))}}});
            v{kind} narrow; memcpy(&narrow, &low, sizeof narrow); return narrow;"""
    if target.lanes == 4 and size == 1:
        return f"return __builtin_convertvector(__builtin_convertvector(x, vuint16), v{kind});"
    return None


def conversions(target: Target) -> dict[str, str]:
    """Bodies by signature."""
    gcc = "!defined(__clang__)" + " && defined(__aarch64__)" * (target.machine == "aarch64")

    def body(result: str, for_gcc: str | None) -> str:
        plain = f"return __builtin_convertvector(x, {result});"
        return f"#if {gcc}\n{for_gcc}\n#else\n{plain}\n#endif" if for_gcc else plain

    bodies = {}
    for kind, size in _KINDS.items():
        bodies[f"vi vfrom_{kind}(v{kind} x)"] = body("vi", _widened(target, kind, size))
        bodies[f"v{kind} vto_{kind}(vi x)"] = body(f"v{kind}", _narrowed(target, kind, size))
    return bodies
