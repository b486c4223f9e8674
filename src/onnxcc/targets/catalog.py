"""The targets by name, each an instruction set on a typical core, and finding the host's."""

import platform
from dataclasses import replace
from functools import cache
from pathlib import Path

from onnxcc.base.errors import UsageError, nearest, quote
from onnxcc.targets.aarch64 import AARCH64
from onnxcc.targets.armv7 import ARMV7
from onnxcc.targets.cortex_m import CORTEX_M4, CORTEX_M7
from onnxcc.targets.description import KB, Core, Goal, InstructionSet, Precision, Target
from onnxcc.targets.x86 import AVX2, AVX512, SSE2

# The best for each kind of machine comes first.
TARGETS = {
    target.name: target
    for target in (
        Target(AVX512, Core(l2=1024 * KB)),
        Target(AVX2, Core()),
        Target(SSE2, Core()),
        Target(AARCH64, Core(l3=2048 * KB)),
        Target(ARMV7, Core(l2=256 * KB, l3=512 * KB, multiplies_per_cycle=1, loads_per_cycle=1)),
        Target(CORTEX_M7, Core(cached=False), "memory"),
        Target(CORTEX_M4, Core(cached=False), "memory"),
        Target(InstructionSet("scalar", "", vector_bytes=4, registers=16), Core()),
    )
}


@cache
def _cpuinfo() -> frozenset[str]:
    """What Linux says that the first processor has."""
    for path in Path("/proc").glob("cpuinfo"):
        with path.open() as lines:
            listed = (line for line in lines if line.startswith(("flags", "Features")))
            return frozenset(next(listed, "").split())
    return frozenset()


def runs_here(target: Target) -> bool:
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

    isa, machine = target.isa, platform.machine().replace("arm64", "aarch64")
    extensions = (isa.extensions[name] for name in isa.name.split("+")[1:])
    return (
        isa.machine in ("", machine)
        and all(map(__cpu_features__.get, isa.features))
        and all(extension.cpuinfo in _cpuinfo() for extension in extensions if extension.feature)
    )


@cache
def host() -> Target:
    """The best target that this processor runs, with its own cache sizes where it tells them."""
    caches = {
        f"l{int((folder / 'level').read_text())}": int(size.read_text().strip("K\n")) * KB
        for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index[023]")
        if (size := folder / "size").exists()
    }
    best = next(filter(runs_here, TARGETS.values()))
    present = (name for name, each in best.isa.extensions.items() if each.cpuinfo in _cpuinfo())
    core = replace(best.core, **caches)  # type: ignore[arg-type]
    return Target(best.isa.extended(frozenset(present)), core)


def find_target(name: str, optimize: Goal | None = None, precision: Precision = "f32") -> Target:
    target = host() if name == "host" else _named(*name.split("+"))
    if precision not in target.isa.multiplies:
        raise UsageError(
            f"--precision bf16 needs a processor with bfloat16 arithmetic, and {target.name} has "
            "none. Leave the option out, or export for --target x86-64-avx512+bf16."
        )
    return replace(target, optimize=optimize or target.optimize, precision=precision)


def _named(name: str, *extensions: str) -> Target:
    if name not in TARGETS:
        remedy = nearest(name, TARGETS) or f" The targets are host, {', '.join(TARGETS)}."
        raise UsageError(f"there is no target {quote(name)}.{remedy}")
    isa = TARGETS[name].isa
    for extension in extensions:
        if extension not in isa.extensions:
            listed = ", ".join(isa.extensions) or "none"
            raise UsageError(
                f"the target {name} has no extension {quote(extension)}. It has {listed}."
            )
    return replace(TARGETS[name], isa=isa.extended(frozenset(extensions)))
