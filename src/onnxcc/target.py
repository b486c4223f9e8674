"""The machines that code is generated for: an instruction set, its vectors and its caches."""

from __future__ import annotations

import platform
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from onnxcc.errors import UsageError, nearest, quote

_KB = 1024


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


# The best for each machine comes first.
TARGETS = {
    target.name: target
    for target in (
        Target("x86-64-avx512", "x86_64", 16, 32, "x86_64_v4", ("AVX512_SKX",), l2=1024 * _KB),
        Target("x86-64-avx2", "x86_64", 8, 16, "x86_64_v3", ("AVX2", "FMA3")),
        Target("x86-64", "x86_64", 4, 16),
        Target("aarch64-linux", "aarch64", 4, 32, l3=2048 * _KB),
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
