"""Time every candidate kernel of every layer, and compare the cost model's choices with the best.

    python benchmarks/kernels.py MODEL_OR_FOLDER... [--layers]

Build k of a model gives each layer its k-th cheapest candidate. So layers are timed inside the
whole model, where weights arrive cold. A layer's time includes the steps that its kernel adds. The
best is picked on half of the runs and timed on the other half, so that noise cannot favour it.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from onnxcc import Options
from onnxcc.base import sources
from onnxcc.base.variant import Variant
from onnxcc.runtime import builder
from onnxcc.runtime.executable import Executable
from onnxcc.runtime.manifest import Manifest
from onnxcc.runtime.native import Library

ROUNDS = 12


def build(path, rank):
    """The model with each layer's candidate of that rank, and those that are that layer's first."""
    chosen, seen = {}, set()

    def choose(tensor, kernels):
        ranked = sorted(kernels, key=lambda kernel: kernel.cost)
        if rank < len(ranked) and tensor.origin.name not in seen:
            chosen[tensor.origin.name] = ranked[rank]
        seen.add(tensor.origin.name)
        return ranked[rank if rank < len(ranked) else 0]

    with tempfile.TemporaryDirectory() as name:
        builder.draft(sources.resolve(path), Options(), Variant(), choose).write(Path(name))
        return Executable(Library(Path(name), Manifest.load(Path(name))), 1), chosen


def layer_seconds(executable, feed):
    """For one run after another that warms the caches, by the name of the layer's node."""
    arrays, steps = [feed[port.name] for port in executable.inputs], executable.manifest.layers
    executable.run(arrays)
    executable.run(arrays, seconds := np.zeros(len(steps)))
    totals = defaultdict(float)
    for step, time in zip(steps, seconds):
        totals[step.name] += time
    return totals


def measure(path, most, show_layers):
    feed, builds = dict(np.load(path.with_suffix(".npz"))), []
    while len(builds) < most and (found := build(path, len(builds)))[1]:
        builds.append(found)
    runs = [[layer_seconds(each, feed) for each, _ in builds] for _ in range(ROUNDS)]
    chosen = best = 0
    for name, kernel in builds[0][1].items():
        ranks = [k for k, (_, kernels) in enumerate(builds) if name in kernels]
        times = np.array([[run[k][name] for k in ranks] for run in runs])
        winner = times[::2].min(0).argmin()
        ours, theirs = times[1::2].min(0)[[0, winner]]
        chosen, best = chosen + ours, best + theirs
        if show_layers and ours > 1.03 * theirs:
            other = builds[ranks[winner]][1][name]
            print(
                f"  {name}: {kernel.name} {kernel.tile} {ours * 1e6:.0f} us, "
                f"{other.name} {other.tile} {theirs * 1e6:.0f} us "
                f"at {other.cost / kernel.cost:.2f} times the estimated cost; {kernel.problem}"
            )
    times = f"chosen {chosen * 1e3:8.3f} ms, best {best * 1e3:8.3f} ms"
    print(f"{path.stem:26} {times}: {chosen / best - 1:+.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="each with its inputs in NAME.npz")
    parser.add_argument("--most", type=int, default=10, help="candidates to time for each layer")
    parser.add_argument("--layers", action="store_true", help="show the layers that lose over 3%%")
    args = parser.parse_args()
    for given in args.models:
        for model in sorted(given.glob("*.onnx")) if given.is_dir() else [given]:
            measure(model, args.most, args.layers)
