"""Check that one process's memory stays flat over many runs, sizes and compiles.

    python benchmarks/memory.py [--compiles 200]

Each phase is warmed up with a tenth of its steps. It passes if the rest add under 8 MB of resident
memory, and leave no more files or threads open.
"""

import argparse
import gc
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import onnxcc

ALLOWED = 8_000_000
GRAPH = """<ir_version: 8, opset_import: ["": 17]>
g (float[1, 8, height, width] x) => (float[1, 8, height, width] y, int64[4, ?] places) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w)
    y = Relu(a)
    places = NonZero(y)
}"""


def network(seed):
    model = onnx.parser.parse_model(GRAPH)
    weights = np.random.default_rng(seed).standard_normal((8, 8, 3, 3), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def usage():
    """Resident bytes, mappings, open files and threads."""
    gc.collect()
    process = Path("/proc/self")
    resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    counts = [len(os.listdir(process / kind)) for kind in ("fd", "task")]
    return np.array([resident, (process / "maps").read_text().count("\n"), *counts])


def stays_flat(title, step, count):
    for number in range(count, count + count // 10):
        step(number)
    before = usage()
    for number in range(count):
        step(number)
    grown, maps, files, threads = usage() - before
    print(
        f"| {count:,} {title} | {before[0] / 1e6:.1f} MB | {grown / 1e6:+.2f} MB "
        f"| {maps:+} | {files:+} | {threads:+} |",
        flush=True,
    )
    return grown < ALLOWED and files <= 0 and threads <= 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--compiles", type=int, default=200)
    compiles = parser.parse_args().compiles
    model = onnxcc.compile(network(0))

    def run(model, height, width):
        model.run({"x": np.ones((1, 8, height, width), np.float32)})

    print("| Phase | Resident | Growth | Mappings | Files | Threads |\n|---|---|---|---|---|---|")
    phases = [
        ("runs", lambda _: run(model, 8, 8), 100_000),
        ("sizes", lambda k: run(model, 1 + k // 40 * 4, 1 + k % 40 * 4), 1000),
        ("compiles", lambda k: run(onnxcc.compile(network(1 + k)), 64, 64), compiles),
    ]
    flat = [stays_flat(*phase) for phase in phases]
    return 0 if all(flat) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # So that every compile is a real one.
        os.environ["XDG_CACHE_HOME"] = cache
        sys.exit(main())
