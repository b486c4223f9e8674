"""The options and the table that estimate.py and board.py share."""

import argparse
import math
import statistics
import sys
import tempfile
from pathlib import Path
from subprocess import CalledProcessError

import numpy as np
import peers

from onnxcc.tools.verify.peers import load_reference

WRONG = {"f32": 1e-3, "half": 0.25, "int8": 0.4}  # errors from which an engine does not count


def parser(description):
    found = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    found.add_argument(
        "models",
        nargs="+",
        type=lambda text: Path(text).absolute(),
        help=".onnx files, each with its inputs in an .npz of the same name",
    )
    found.add_argument(
        "--precision", choices=WRONG, default="f32", help="int8 is for files from onnxcc quantize"
    )
    found.add_argument(
        "--against", nargs="*", choices=peers.BY_PRECISION["f32"], help="by default, all that can"
    )
    return found


def error(results, reference):
    """The worst relative error of any output, in the 2-norm. Engines order outputs as they like."""

    def nearest(expected):
        expected = expected.astype(float).ravel()
        gaps = (x.ravel() - expected for x in results if x.size == expected.size)
        norms = filter(math.isfinite, map(np.linalg.norm, gaps))
        return min(norms, default=math.inf) / (np.linalg.norm(expected) or 1)

    return max(map(nearest, reference.values()))


def compare(given, measure, unit):
    """`measure(engine, model, feed, folder)` gives a time in `unit`, and a list of outputs."""
    others = peers.BY_PRECISION[given.precision] if given.against is None else given.against
    print(f"| {unit} (error) | onnxcc | {''.join(f'{name} | ' for name in others)}Speed |")
    print("|---|" + "--:|" * (len(others) + 2))
    speeds = []
    for model in given.models:
        feed, cells, times = dict(np.load(model.with_suffix(".npz"))), [], {}
        reference = load_reference(model)(feed)
        for engine in ("onnxcc", *others):
            try:
                with tempfile.TemporaryDirectory() as folder:
                    time, results = measure(engine, model, feed, Path(folder))
            except CalledProcessError as failure:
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
