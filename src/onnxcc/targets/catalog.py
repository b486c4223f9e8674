"""The targets by name, each an instruction set on a typical core, and finding the host's."""

import platform
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from onnxcc.base.errors import UsageError, nearest, quote
from onnxcc.targets.aarch64 import AARCH64, CORES, TYPICAL
from onnxcc.targets.armv7 import ARMV7
from onnxcc.targets.cortex_m import ALIKE, CORTEX_M
from onnxcc.targets.description import KB, Core, Extension, Goal, InstructionSet, Precision, Target
from onnxcc.targets.integer_units import PLAIN
from onnxcc.targets.x86 import AVX2, AVX512, SSE2

# The best for each kind of machine comes first.
TARGETS = {
    target.name: target
    for target in (
        Target(AVX512, Core(l2=1024 * KB)),
        Target(AVX2, Core(memory_bandwidth=6)),
        Target(SSE2, Core()),
        Target(AARCH64, TYPICAL),
        *CORES.values(),
        Target(ARMV7, Core(l2=256 * KB, l3=512 * KB, multiplies_per_cycle=1, loads_per_cycle=1)),
        *(Target(isa, Core(cached=False), "memory") for isa in CORTEX_M),
        Target(InstructionSet("scalar", "", 4, 16, integer_unit=PLAIN, lookup_cost=1), Core()),
    )
}


@cache
def _cpuinfo(*keys: str) -> frozenset[str]:
    """The words that Linux gives under some keys, for any of the processors."""
    lines = (
        line for path in Path("/proc").glob("cpuinfo") for line in path.read_text().split("\n")
    )
    pairs = {line.partition(":")[::2] for line in lines if line.startswith(keys)}
    return frozenset(word for _, words in pairs for word in words.split())


def _has(extension: Extension) -> bool:
    return extension.cpuinfo in _cpuinfo("flags", "Features")


def runs_here(target: Target) -> bool:
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

    isa, machine = target.isa, platform.machine().replace("arm64", "aarch64")
    extensions = (isa.extensions[name] for name in isa.enabled)
    return (
        isa.machine in ("", machine)
        and all(map(__cpu_features__.get, isa.features))
        and all(_has(extension) for extension in extensions if extension.feature)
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
    present = (name for name, each in best.isa.extensions.items() if _has(each))
    # Of big and little cores, the big ones do most of the work.
    parts = _cpuinfo("CPU part")
    known = [each.core for part, each in CORES.items() if f"{part:#x}" in parts]
    if len(known) < len(parts):  # one that is not known is likelier to be big than little
        known = [core for core in known if not core.in_order]
    core = known[-1] if known else replace(best.core, **caches)  # type: ignore[arg-type]
    return Target(best.isa.extended(frozenset(present)), core)


def find_target(name: str, optimize: Goal | None = None, precision: Precision = "f32") -> Target:
    target = host() if name == "host" else _named(*name.split("+"))
    if precision == "half" and "half" not in target.isa.multiplies:
        precision = "f32"
    if precision not in target.isa.multiplies:
        raise UsageError(
            f"--precision bf16 needs a processor with bfloat16 arithmetic, and {target.name} has "
            "none. Leave the option out, or export for --target x86-64-avx512+bf16."
        )
    return replace(target, optimize=optimize or target.optimize, precision=precision)


def _instead_of(name: str) -> str:
    """A suggestion. A core with a similar name may have instructions that this one lacks."""
    if found := re.fullmatch(r"(?:cortex|neoverse)[-_ ]?([axnvmr])(\d+).*", name.lower()):
        family, number = found[1], int(found[2])
        if family not in "mr":
            old = family == "a" and number < 34
            safe = "armv7-linux, if it has NEON and VFPv4" if old else "aarch64-linux"
            return f" For that core, use {safe}."
        if family == "m" and number in ALIKE:
            return f" For that core, use {ALIKE[number]}."
        return " The target scalar runs on any core."
    portable = [each for each in TARGETS if not each.startswith(("cortex", "neoverse"))]
    return nearest(name, portable) or f" The targets are host, {', '.join(TARGETS)}."


def _named(name: str, *extensions: str) -> Target:
    if name not in TARGETS:
        raise UsageError(f"there is no target {quote(name)}.{_instead_of(name)}")
    isa = TARGETS[name].isa
    for extension in extensions:
        if extension not in isa.extensions:
            listed = ", ".join(isa.extensions) or "none"
            raise UsageError(
                f"the target {name} has no extension {quote(extension)}. It has {listed}."
            )
    return replace(TARGETS[name], isa=isa.extended(frozenset(extensions)))
