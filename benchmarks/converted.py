"""Exports each NAME.onnx at the sizes of NAME.npz, and compares the results with onnxruntime's.

python benchmarks/converted.py models/*.onnx --freeze downsample_ratio
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import onnxcc
from onnxcc.tools.convert import SUFFIXES
from onnxcc.tools.verify import peers
from onnxcc.tools.verify.compare import compare

TOLERANCE = 3e-4


def largest_error(model: Path, format: str, frozen: list[str], check: bool) -> float:
    sample = dict(np.load(model.with_suffix(".npz")))
    expected = peers.load_reference(model)(sample)
    feed = {name: x for name, x in sample.items() if name not in frozen}
    inputs = [
        f"{name}{list(x.shape)}" if name in feed else f"{name}->{x.tolist()}"
        for name, x in sample.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model" + SUFFIXES[format])
        onnxcc.export(model, path, feed, check=check, input=",".join(inputs))
        run = (
            peers.load_litert(path, 1) if format == "litert" else peers.load_openvino(path, 1, feed)
        )
        actual = run(feed)
    return max(compare(name, actual[name], x, TOLERANCE).error for name, x in expected.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--formats", nargs="+", choices=SUFFIXES, default=list(SUFFIXES))
    parser.add_argument("--freeze", nargs="+", default=[], help="inputs to make constants")
    parser.add_argument("--no-check", action="store_true", help="skip the exports' own checks")
    arguments = parser.parse_args()
    passed = dict.fromkeys(arguments.formats, 0)
    for model in arguments.models:
        for format in passed:
            try:
                error = largest_error(model, format, arguments.freeze, not arguments.no_check)
                print(f"{model.stem:26} {format:9} {error:.1e}", flush=True)
                passed[format] += error <= TOLERANCE
            except onnxcc.Error as refusal:
                print(f"{model.stem:26} {format:9} {refusal}", flush=True)
    for format, count in passed.items():
        print(f"{format}: {count}/{len(arguments.models)} within {TOLERANCE:g}")
    return min(passed.values()) < len(arguments.models)


if __name__ == "__main__":
    sys.exit(main())
