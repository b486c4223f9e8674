"""Time exported C against the same model in process, and print a Markdown table.

    python benchmarks/exported.py MODEL... [--cc gcc clang]
    python benchmarks/exported.py MODEL... --optimize memory

A model runs on the .npz file of the same name beside it, on one thread. With `--optimize memory`
the exports are compared with onnxruntime instead. The engines take turns, and each one's shortest
run counts.
"""

import argparse
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from table import print_row, processor

import onnxcc
from onnxcc.tools.timer import repeated
from onnxcc.tools.units import duration
from onnxcc.tools.verify.peers import load_onnxruntime

TURNS = 5


def run_example(project, files, repeat):
    """The arena's size in bytes, and the shortest run in seconds."""
    command = [project.folder / "example", "--repeat", str(repeat), project.folder, *files]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    figures = dict(re.findall(r"(\w+) (\S+)", printed))
    return int(figures["arena_bytes"]), float(figures["milliseconds"]) / 1000


def measure(model, folder, compilers, optimize, seconds):
    feed = dict(np.load(model.with_suffix(".npz")))
    projects = [
        onnxcc.export(model, folder / cc, check=False, optimize=optimize) for cc in compilers
    ]
    for project, cc in zip(projects, compilers):
        project.make(f"CC={cc}")
    files = [folder / f"input_{k}.npy" for k in range(len(projects[0].inputs))]
    for file, port in zip(files, projects[0].inputs):
        np.save(file, feed[port.name])
    lean = optimize == "memory"
    run = load_onnxruntime(model, 1) if lean else onnxcc.compile(model, threads=1).run
    turns = []
    for _ in range(TURNS):
        times = repeated(partial(run, feed), seconds / TURNS)
        arenas, exported = zip(*(run_example(p, files, len(times)) for p in projects))
        turns.append((min(times), *exported))
    reference, *exported = map(min, zip(*turns))
    ratios = (f"{duration(time)} ({time / reference:.2f})" for time in exported)
    return f"{arenas[0]:,}", duration(reference), *ratios


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path, help=".onnx files")
    parser.add_argument("--cc", nargs="+", default=["gcc", "clang"], help="C compilers")
    parser.add_argument("--optimize", choices=["speed", "memory"], default="speed")
    parser.add_argument("--seconds", type=float, default=2, help="for each engine and model")
    given = parser.parse_args()
    reference = "onnxruntime" if given.optimize == "memory" else "In process"
    print_row("Model", "Arena, bytes", reference, *(f"Export, {cc}" for cc in given.cc))
    print_row("---", *["---:"] * (len(given.cc) + 2))
    for model in given.models:
        with tempfile.TemporaryDirectory() as folder:
            cells = measure(model, Path(folder), given.cc, given.optimize, given.seconds)
        print_row(model.stem, *cells)
    print(f"\n{processor()}; one thread. In brackets is the time over that of the first engine.")


if __name__ == "__main__":
    main()
