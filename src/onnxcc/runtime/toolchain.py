"""The C compiler: the Clang inside the ziglang package."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from onnxcc.errors import UsageError
from onnxcc.target import SEMANTICS

_FLAGS = ("-O2", "-g0", "-w", "-DONNXCC_ROOMY", *SEMANTICS)


def zig() -> Path:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise UsageError(
            "the package ziglang, which holds the C compiler, is missing. Reinstall onnxcc."
        )
    return Path(spec.origin).with_name("zig")


def _run(arguments: Sequence[str | Path], scratch: str) -> None:
    # Zig's own cache would keep a copy of everything for ever.
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), scratch)
    done = subprocess.run(
        [zig(), "cc", "-target", "native-linux-gnu", *arguments],
        env=os.environ | caches,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        raise UsageError(f"the C compiler failed:\n{done.stderr[:4000]}")


def build_library(sources: Sequence[Path], library: Path, cpu: str = "baseline") -> None:
    """Build a shared library whose calls into libc and libm are bound when it is loaded.

    It is compiled against Zig's own headers and linked apart, since linking with libc would make
    Zig build stubs for it first, which takes seconds.
    """
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        objects = [Path(scratch, f"{source.stem}.o") for source in sources]
        options = (*_FLAGS, f"-mcpu={cpu}", "-fPIC", f"-I{library.parent}", "-c")
        commands = [[*options, source, "-o", result] for source, result in zip(sources, objects)]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(_run, commands, [scratch] * len(commands)))
        _run(["-shared", "-nostdlib", *objects, "-o", library], scratch)
