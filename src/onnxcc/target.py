"""The machines that code is generated for: an instruction set, its vectors and its caches."""

from __future__ import annotations

import platform
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from onnxcc.base.errors import UsageError, nearest, quote

_KB = 1024

# What every build of the generated C is told. There is no fast-math: the only liberty taken with
# floats is to fuse a multiply and an add.
SEMANTICS = ("-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv")


@dataclass(frozen=True)
class Target:
    isa: str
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
    extensions: tuple[str, ...] = ()
    precision: Literal["f32", "bf16"] = "f32"

    @property
    def name(self) -> str:
        return "+".join((self.isa, *self.extensions))

    @property
    def lean(self) -> bool:
        """Whether small weights and a small arena count for more than speed."""
        return self.optimize == "memory"


class _Extension(NamedTuple):
    hint: str  # the word in /proc/cpuinfo
    feature: str = ""  # under Zig's name; without one it only tunes, and the code runs anywhere
    flag: str = ""


def _cortex_m(core: str, zig_unit: str, unit: str) -> Target:
    """Single precision is asked of the floating-point unit, since only some M7 parts have more."""
    flags = (f"-mcpu=cortex-{core}", "-mthumb", "-mfloat-abi=hard", f"-mfpu={unit}")
    cpu = f"cortex_{core}+{zig_unit}"
    return Target(f"cortex-{core}", "thumb", 1, 32, cpu, flags=flags, bare=True, optimize="memory")


_AVX2 = ("-mavx2", "-mfma", "-mbmi2")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mprfchw")

# The best for each machine comes first.
TARGETS = {
    target.isa: target
    for target in (
        Target(
            "x86-64-avx512",
            "x86_64",
            16,
            32,
            "x86_64_v4+prfchw",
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

# What may follow a target's name after a plus.
EXTENSIONS = {
    "x86-64-avx512": {
        "bf16": _Extension("avx512_bf16", "avx512bf16", "-mavx512bf16"),
        "vbmi": _Extension("avx512vbmi", "avx512vbmi", "-mavx512vbmi"),
        "vnni": _Extension("avx512_vnni", "avx512vnni", "-mavx512vnni"),
        "zen": _Extension("sse4a"),  # AMD's cores, which can add while they multiply
    },
    "x86-64-avx2": {"vnni": _Extension("avx_vnni", "avxvnni", "-mavxvnni")},
    "aarch64-linux": {"dotprod": _Extension("asimddp", "dotprod", "-march=armv8.2-a+dotprod")},
}


def _extended(target: Target, names: Iterable[str]) -> Target:
    chosen = {name: EXTENSIONS[target.isa][name] for name in sorted(names)}
    needed = [extension for extension in chosen.values() if extension.feature]
    return replace(
        target,
        extensions=tuple(chosen),
        cpu="+".join([target.cpu, *(extension.feature for extension in needed)]),
        flags=(*target.flags, *(extension.flag for extension in needed)),
    )


@cache
def _hints() -> frozenset[str]:
    """What Linux says that the first processor has."""
    for path in Path("/proc").glob("cpuinfo"):
        with path.open() as lines:
            listed = (line for line in lines if line.startswith(("flags", "Features")))
            return frozenset(next(listed, "").split())
    return frozenset()


def runs_here(target: Target) -> bool:
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

    machine = platform.machine().replace("arm64", "aarch64")
    extensions = (EXTENSIONS[target.isa][name] for name in target.extensions)
    return (
        target.machine in ("", machine)
        and all(map(__cpu_features__.get, target.features))
        and all(extension.hint in _hints() for extension in extensions if extension.feature)
    )


@cache
def host() -> Target:
    """The best target that this processor runs, with its own cache sizes where it tells them."""
    sizes = {
        int((folder / "level").read_text()): int(size.read_text().strip("K\n")) * _KB
        for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index[023]")
        if (size := folder / "size").exists()
    }
    best = next(filter(runs_here, TARGETS.values()))
    best = replace(
        best, l1=sizes.get(1, best.l1), l2=sizes.get(2, best.l2), l3=sizes.get(3, best.l3)
    )
    known = EXTENSIONS.get(best.isa, {})
    return _extended(best, (name for name in known if known[name].hint in _hints()))


def find_target(
    name: str,
    optimize: Literal["speed", "memory"] | None = None,
    precision: Literal["f32", "bf16"] = "f32",
) -> Target:
    target = host() if name == "host" else _named(*name.split("+"))
    if precision == "bf16" and "bf16" not in target.extensions:
        raise UsageError(
            f"--precision bf16 needs a processor with bfloat16 arithmetic, and {target.name} has "
            "none. Leave the option out, or export for --target x86-64-avx512+bf16."
        )
    return replace(target, optimize=optimize or target.optimize, precision=precision)


def _named(isa: str, *extensions: str) -> Target:
    if isa not in TARGETS:
        remedy = nearest(isa, TARGETS) or f" The targets are host, {', '.join(TARGETS)}."
        raise UsageError(f"there is no target {quote(isa)}.{remedy}")
    known = EXTENSIONS.get(isa, {})
    for name in extensions:
        if name not in known:
            listed = ", ".join(known) or "none"
            raise UsageError(f"the target {isa} has no extension {quote(name)}. It has {listed}.")
    return _extended(TARGETS[isa], extensions)
