"""Estimate the cycles that onnxcc and its peers take on an Arm core, and print a Markdown table.

    python benchmarks/arm/estimate.py MODEL... [--core cortex-a72] [--precision half]

It needs Debian 12's qemu-user, gcc, gcc-aarch64-linux-gnu and llvm-19. The peers also need
micromamba, which fetches an arm64 Python, and `pip install --no-deps ncnn pnnx mnn`, for their
converters. A bare `--against` leaves them out. docs/arm.md has the method.
"""

import argparse
import math
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import peers
import pricing

import onnxcc
from onnxcc.targets.aarch64 import CORES
from onnxcc.tools.verify.peers import load_reference

HERE = Path(__file__).absolute().parent
CLOCK_GETTIME, GETPPID = (
    113,
    173,
)  # the example calls the first around a run, and peers.py the other
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
WRONG = {"f32": 1e-3, "half": 0.25, "int8": 0.4}  # errors from which an engine does not count
WHEELS = "numpy onnxruntime ncnn mnn ai-edge-litert typing_extensions"


def execute(*command):
    subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)


def emulator(core, lap, folder):
    execute("gcc", "-O2", "-shared", "-fPIC", HERE / "trace.c", "-o", folder / "trace.so")
    plugin = f"{folder}/trace.so,lap={lap},cache={core.cache},report={folder}/report"
    return ["qemu-aarch64", "-cpu", core.qemu, "-plugin", plugin]


def run_onnxcc(given, model, feed, folder):
    precision = "half" if given.precision == "half" else "f32"
    options = {"target": given.core, "precision": precision, "check": False}
    project = onnxcc.export(model, folder / "project", **options)
    project.make(f"CC={given.cc}", "LDFLAGS=-static")
    qemu = shlex.join(emulator(pricing.CORES[given.core], CLOCK_GETTIME, folder))
    return list(project.run(feed, ["sh", "-c", f'{qemu} "$0" --repeat 1 "$@"']).values())


def install_peers(home):
    """An arm64 Python with their wheels, unless it is there already."""
    if (home / "wheels").exists():
        return
    conda = "-c conda-forge --platform linux-aarch64 libstdcxx libgomp"
    execute("micromamba", "create", "-y", "-p", home / "python", *conda.split(), f"python={PYTHON}")
    platforms = (f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37))
    with tempfile.TemporaryDirectory(dir=home, delete=False) as wheels:
        pip = f"-m pip install --no-deps --only-binary=:all: {WHEELS}"
        execute(sys.executable, *pip.split(), *platforms, "--target", wheels)
    Path(wheels).rename(home / "wheels")


def run_peer(given, engine, model, feed, folder):
    install_peers(home := given.home.absolute())
    # QEMU looks for absolute paths under this root first. Peers choose kernels by the core's part.
    root, part = folder / "root", next(k for k, each in CORES.items() if each.name == given.core)
    (root / "proc").mkdir(parents=True)
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    identity = f"CPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: {part:#x}\n"
    (root / "proc/cpuinfo").write_text(
        "".join(f"processor\t: {k}\n{identity}\n" for k in range(os.cpu_count()))
    )
    variables = {"PYTHONPATH": home / "wheels", "LD_LIBRARY_PATH": home / "python/lib"}
    execute(
        *emulator(pricing.CORES[given.core], GETPPID, folder),
        *(word for name, value in variables.items() for word in ("-E", f"{name}={value}")),
        *(
            "-E",
            "OPENBLAS_NUM_THREADS=1",
            "-L",
            root,
            home / "python/bin/python",
            HERE / "peers.py",
        ),
        *(engine, peers.convert(engine, model, feed, folder), given.precision),
        *(model.with_suffix(".npz"), folder / "outputs.npz"),
    )
    return list(np.load(folder / "outputs.npz").values())


def measure(given, engine, model, feed, folder):
    if engine == "onnxcc":
        results = run_onnxcc(given, model, feed, folder)
    else:
        results = run_peer(given, engine, model, feed, folder)
    return pricing.cycles((folder / "report").read_text(), pricing.CORES[given.core]) / 1e6, results


def error(results, reference):
    """The worst relative error of any output, in the 2-norm. Engines order outputs as they like."""

    def nearest(expected):
        expected = expected.astype(float).ravel()
        gaps = (x.ravel() - expected for x in results if x.size == expected.size)
        norms = filter(math.isfinite, map(np.linalg.norm, gaps))
        return min(norms, default=math.inf) / (np.linalg.norm(expected) or 1)

    return max(map(nearest, reference.values()))


def compare(given):
    others = peers.BY_PRECISION[given.precision] if given.against is None else given.against
    print(f"| Million cycles (error) | onnxcc | {''.join(f'{name} | ' for name in others)}Speed |")
    print("|---|" + "--:|" * (len(others) + 2))
    speeds = []
    for model in given.models:
        feed, cells, times = dict(np.load(model.with_suffix(".npz"))), [], {}
        reference = load_reference(model)(feed)
        for engine in ("onnxcc", *others):
            try:
                with tempfile.TemporaryDirectory() as folder:
                    time, results = measure(given, engine, model, feed, Path(folder))
            except subprocess.CalledProcessError as failure:
                print(f"{engine} on {model.name}: {failure.stderr[-400:]}", file=sys.stderr)
                cells.append("fails")
                continue
            if (found := error(results, reference)) < WRONG[given.precision]:
                times[engine] = time
            cells.append(f"{f'{time:.4g}' if engine in times else 'wrong'} ({found:.0e})")
        speed, ours = "", times.pop("onnxcc", None)
        if ours and times:
            speeds.append(min(times.values()) / ours)
            speed = f"{speeds[-1]:.2f}x"
        print(f"| {' | '.join([model.stem, *cells, speed])} |", flush=True)
    if speeds:
        print(f"\nAgainst the fastest peer, the mean is {statistics.geometric_mean(speeds):.2f}x.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "models",
        nargs="+",
        type=lambda text: Path(text).absolute(),
        help=".onnx files, each with its inputs in an .npz of the same name",
    )
    parser.add_argument(
        "--precision", choices=WRONG, default="f32", help="int8 is for files from onnxcc quantize"
    )
    parser.add_argument(
        "--against", nargs="*", choices=peers.BY_PRECISION["f32"], help="by default, all that can"
    )
    parser.add_argument("--core", choices=pricing.CORES, default="cortex-a76")
    parser.add_argument("--cc", default="aarch64-linux-gnu-gcc", help="builds onnxcc's export")
    parser.add_argument(
        "--home",
        type=Path,
        default=Path.home() / ".cache/onnxcc-arm-peers",
        help="for the arm64 peers",
    )
    compare(parser.parse_args())
