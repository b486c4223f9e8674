"""Measures the peak floating-point throughput of one core of this machine."""

import ctypes
from pathlib import Path

from onnxcc.runtime import cache
from onnxcc.runtime.toolchain import build_library
from onnxcc.targets import host
from onnxcc.tools.timer import repeated

_ROUNDS = 200_000  # about half a millisecond, which usually passes without an interruption


def peak_flops() -> float:
    """Measured in float32 at the widest vectors, with a multiply-add as two operations."""
    target = host()
    chains = target.isa.registers * 3 // 4
    text = f"#define LANES {target.lanes}\n#define CHAINS {chains}\n"
    text += Path(__file__).with_suffix(".c").read_text()

    def build(folder: Path) -> None:
        (folder / "peak.c").write_text(text)
        build_library([folder / "peak.c"], folder / "peak.so", target.isa.cpu)

    with cache.entry(f"{text} {target.isa.cpu} {cache.toolchain_fingerprint()}", build) as folder:
        multiply_adds = ctypes.CDLL(str(folder / "peak.so")).multiply_adds
    multiply_adds.argtypes = (ctypes.c_long, ctypes.c_float, ctypes.c_float)
    seconds = min(repeated(lambda: multiply_adds(_ROUNDS, 0.5, 1.0), 0.2))
    return 2 * target.lanes * chains * _ROUNDS / seconds
