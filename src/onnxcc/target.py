"""The machines that code is generated for: an instruction set, its vectors and its caches."""

from __future__ import annotations

import platform
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

from onnxcc.errors import UsageError, nearest, quote

_KB = 1024

# What every build of the generated C is told. There is no fast-math: the only liberty taken with
# floats is to fuse a multiply and an add.
SEMANTICS = ("-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv")


@dataclass(frozen=True)
class Target:
    name: str
    machine: str  # as `platform.machine()` spells it; empty where the code runs anywhere
    lanes: int  # float32 values in a vector
    registers: int  # vector registers
    cpu: str = "baseline"  # for `zig cc -mcpu`
    features: tuple[str, ...] = ()  # what the processor must have, under NumPy's names
    l1: int = 32 * _KB
    l2: int = 512 * _KB
    l3: int = 16 * _KB * _KB
    flags: tuple[str, ...] = ()  # what GCC and Clang need for this instruction set
    bare: bool = False  # it has no operating system, and so no threads and no heap to count on
    optimize: Literal["speed", "memory"] = "speed"  # unless the user says otherwise

    @property
    def lean(self) -> bool:
        """Whether small weights and a small arena count for more than speed."""
        return self.optimize == "memory"


def _cortex_m(core: str, zig_unit: str, unit: str) -> Target:
    """Single precision is asked of the floating-point unit, since only some M7 parts have more."""
    flags = (f"-mcpu=cortex-{core}", "-mthumb", "-mfloat-abi=hard", f"-mfpu={unit}")
    cpu = f"cortex_{core}+{zig_unit}"
    return Target(f"cortex-{core}", "thumb", 1, 32, cpu, flags=flags, bare=True, optimize="memory")


_AVX2 = ("-mavx2", "-mfma", "-mbmi2")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq")

# The best for each machine comes first.
TARGETS = {
    target.name: target
    for target in (
        Target(
            "x86-64-avx512",
            "x86_64",
            16,
            32,
            "x86_64_v4",
            ("AVX512_SKX",),
            l2=1024 * _KB,
            flags=_AVX512,
        ),
        Target("x86-64-avx2", "x86_64", 8, 16, "x86_64_v3", ("AVX2", "FMA3"), flags=_AVX2),
        Target("x86-64", "x86_64", 4, 16),
        Target("aarch64-linux", "aarch64", 4, 32, l3=2048 * _KB),
        _cortex_m("m7", "fp_armv8d16sp", "fpv5-sp-d16"),
        _cortex_m("m4", "vfp4d16sp", "fpv4-sp-d16"),
        Target("scalar", "", 1, 16),
    )
}


def runs_here(target: Target) -> bool:
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

    machine = platform.machine().replace("arm64", "aarch64")
    return target.machine in ("", machine) and all(map(__cpu_features__.get, target.features))


@cache
def host() -> Target:
    """The best target that this processor runs, with its own cache sizes where it tells them."""
    sizes = {
        f"l{(folder / 'level').read_text().strip()}": int(size.read_text().strip("K\n")) * _KB
        for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index[023]")
        if (size := folder / "size").exists()
    }
    return replace(next(filter(runs_here, TARGETS.values())), **sizes)  # type: ignore[arg-type]


def find_target(name: str) -> Target:
    if name == "host":
        return host()
    if name not in TARGETS:
        remedy = nearest(name, TARGETS) or f" The targets are host, {', '.join(TARGETS)}."
        raise UsageError(f"there is no target {quote(name)}.{remedy}")
    return TARGETS[name]
