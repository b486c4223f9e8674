"""Time every feature on the given models, through Python and the command line, beside its peer.

    python benchmarks/features.py MODEL.onnx... [--only compile verify] [--cpu]

A model's inputs are in the .npz file of its name. Each figure is one call in a fresh process, with
an empty cache unless the row says otherwise. Python's and the peer's leave out the imports, and the
command line's is the whole command. The peer of simplify needs `pip install onnxslim`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

CHILD = """
import importlib, os, pkgutil, sys, time, numpy, onnxcc
sys.modules["openvino_telemetry"] = None
import {package}
for module in pkgutil.walk_packages(onnxcc.__path__, "onnxcc.") if {package} is onnxcc else ():
    if module.name != "onnxcc.__main__":
        importlib.import_module(module.name)
model, data, sizes = sys.argv[1:]
start = {clock}
{call}
print({clock} - start)
"""
SESSION = "onnxruntime.InferenceSession(model)"


class Feature(NamedTuple):
    python: str
    command: str = ""
    peer: str = ""
    cached: bool = False


def converting(out, peer=""):
    call = f"export(model, '{out}', data, input=sizes)"
    return Feature(call, f"export MODEL DATA --input SIZES -o {out}", peer)


FEATURES = {
    "load": Feature("load(model)", "", "onnx.shape_inference.infer_shapes(onnx.load(model))"),
    "shapes": Feature("inspect(model, shapes_only=True)", "inspect MODEL --shapes_only"),
    "inspect": Feature("inspect(model)", "inspect MODEL"),
    "html": Feature("inspect(model, html='a.html')", "inspect MODEL --html a.html"),
    "simplify": Feature(
        "simplify(model, 'a.onnx')", "simplify MODEL -o a.onnx", "onnxslim.slim(model, 'a.onnx')"
    ),
    "compile": Feature("compile(model)", "", SESSION),
    "cached-compile": Feature("compile(model)", "", SESSION, cached=True),
    "cached-run": Feature(
        "run(model, data)", "run MODEL DATA", f"{SESSION}.run(None, dict(numpy.load(data)))", True
    ),
    "cached-verify": Feature("verify(model, data)", "verify MODEL DATA", cached=True),
    "quantize": Feature("quantize(model, 'a.onnx', data)", "quantize MODEL DATA -o a.onnx"),
    "export-c": Feature("export(model, 'project', data)", "export MODEL DATA -o project"),
    "export-litert": converting("a.tflite"),
    "export-openvino": converting(
        "a.xml", "openvino.save_model(openvino.Core().read_model(model), 'a.xml')"
    ),
}


def measure(line, cache, clock=None):
    """The seconds that a process takes by `clock`, or without one, those that it prints."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"XDG_CACHE_HOME": cache or folder, "ORT_DISABLE_TELEMETRY": "1"}
        start = clock() if clock else 0
        done = subprocess.run(
            [sys.executable, *line],
            cwd=folder,
            env=os.environ | settings,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            print(done.stderr.strip().rpartition("\n")[2], file=sys.stderr)
            return "fails"
        return f"{clock() - start if clock else float(done.stdout.split()[-1]):.2f} s"


def row(feature, given, cache, cpu):
    def timed(call):
        clock = "sum(os.times()[:4])" if cpu else "time.perf_counter()"
        code = CHILD.format(package=call.partition(".")[0], call=call, clock=clock)
        return measure(["-c", code, *given.values()], cache)

    words = ["-m", "onnxcc", *(given.get(word, word) for word in feature.command.split())]
    clock = (lambda: sum(os.times()[:4])) if cpu else time.perf_counter
    yield timed(f"onnxcc.{feature.python}")
    yield feature.command and measure(words, cache, clock)
    yield feature.peer and f"{timed(feature.peer)} ({feature.peer.partition('.')[0]})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=lambda path: Path(path).absolute())
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--cpu", action="store_true", help="count CPU time, for a busy machine")
    arguments = parser.parse_args()
    print("| Model | Feature | Python | Command line | Peer |\n|---|---|---|---|---|")
    for model in arguments.models:
        with np.load(data := model.with_suffix(".npz")) as feed:
            sizes = ",".join(f"{name}{list(array.shape)}" for name, array in feed.items())
        given = {"MODEL": str(model), "DATA": str(data), "SIZES": sizes}
        with tempfile.TemporaryDirectory() as warm:
            if any(FEATURES[name].cached for name in arguments.only):
                measure(["-m", "onnxcc", "run", model, data], warm, time.perf_counter)
            for name in arguments.only:
                cache = warm if FEATURES[name].cached else None
                cells = " | ".join(row(FEATURES[name], given, cache, arguments.cpu))
                print(f"| {model.stem} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
