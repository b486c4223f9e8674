"""Time models beside onnxruntime and OpenVINO, and print the results as a Markdown table.

    python benchmarks/table.py MODEL_OR_FOLDER... --threads 1

A model runs on the .npz file of the same name beside it, or else on seeded random inputs.
"""

import argparse
import platform
import re
import statistics
import sys
from importlib.metadata import version
from pathlib import Path

import onnxcc
from onnxcc.tools.units import byte_size, duration

PEERS = ["onnxruntime", "openvino"]


def processor():
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else platform.machine()


def print_row(*cells):
    print("|", " | ".join(cell.replace("|", "\\|") for cell in cells), "|", flush=True)


def cells(result, engines):
    timings = [result.engines.get(engine) for engine in engines]
    differences = [timing.difference for timing in timings[1:] if timing]
    return [
        *(duration(timing.seconds) if timing else "fails" for timing in timings),
        f"{result.speedup:.2f}x" if result.speedup else "",
        " / ".join(byte_size(timing.peak_bytes) if timing else "-" for timing in timings),
        f"{min(differences):.0e}" if differences else "",
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path, help=".onnx files, or folders of them")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--target", default="host")
    parser.add_argument("--precision", default="f32")
    parser.add_argument("--against", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--seconds", type=float, default=1, help="for each engine and model")
    settings = vars(parser.parse_args())
    paths = settings.pop("models")
    models = [
        m for path in paths for m in (sorted(path.glob("*.onnx")) if path.is_dir() else [path])
    ]
    if not models:
        parser.error("those folders hold no .onnx files")

    engines, speedups, failed = ["onnxcc", *settings["against"]], [], False
    print_row("Model", *engines, "Speed", "Peak memory, in that order", "Difference")
    print_row("---", *["---:"] * (len(engines) + 3))
    for model in models:
        data = [path for path in [model.with_suffix(".npz")] if path.exists()]
        try:
            result = onnxcc.bench(model, *data, **settings)
        except onnxcc.Error as error:
            print(f"error: {error}", file=sys.stderr)
            print_row(model.stem, "fails", *[""] * (len(engines) + 2))
            failed = True
            continue
        print_row(model.stem, *cells(result, engines))
        speedups += [result.speedup] if result.speedup else []
    if speedups:
        mean = f"{statistics.geometric_mean(speedups):.2f}x"
        print_row(f"Geometric mean of {len(speedups)}", *[""] * len(engines), mean, "", "")
        versions = ", ".join(f"{engine} {version(engine)}" for engine in engines)
        print(
            f"\n{processor()}; threads: {settings['threads']}; {versions}. Speed is against the "
            "faster peer. Difference is from the nearer peer, relative to the outputs' scale."
        )
    return failed


if __name__ == "__main__":
    sys.exit(main())
