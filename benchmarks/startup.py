"""Time a new process to its first result with an empty cache, beside onnxruntime, with its memory.

    python benchmarks/startup.py MODEL_OR_FOLDER... [--beside OTHER_PYTHON]

Each model has its inputs in NAME.npz. The engines take turns, and the least of the rounds counts.
`--beside` names the Python of another installation of onnxcc, to compare two versions.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LOAD = "import sys, numpy; path = sys.argv[1]; feed = dict(numpy.load(path[:-4] + 'npz'))\n"
OURS = LOAD + "import onnxcc; onnxcc.compile(path).run(feed)"
THEIRS = LOAD + "import onnxruntime; onnxruntime.InferenceSession(path).run(None, feed)"


def first_result(python, code, model):
    """Seconds, and the megabytes of the largest process and of the packed weights."""
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"XDG_CACHE_HOME": cache, "ORT_DISABLE_TELEMETRY": "1"}
        start = time.perf_counter()
        child = subprocess.Popen(
            [python, "-P", "-c", code, model], env=settings, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            raise SystemExit(f"{python} failed on {model}")
        weights = sum(file.stat().st_size for file in Path(cache).rglob("weights.bin"))
    return seconds, usage.ru_maxrss / 1e3, weights / 1e6


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="+", type=Path)
parser.add_argument("--beside")
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()
engines = [(sys.executable, OURS), (sys.executable, THEIRS)] + [(args.beside, OURS)] * bool(
    args.beside
)
for given in args.models:
    for model in sorted(given.glob("*.onnx")) if given.is_dir() else [given]:
        rounds = [[first_result(*each, model) for each in engines] for _ in range(args.rounds)]
        (ours, peak, weights), (theirs, _, _), *others = map(min, zip(*rounds))
        line = f"{model.stem:26} {ours:5.2f} s, {ours / theirs:4.1f} times onnxruntime's"
        line += f"; peak {peak:4.0f} MB, packed weights {weights:4.0f} MB"
        print(
            line + "".join(f"; beside {t:5.2f} s, {t / ours:.2f}x" for t, _, _ in others),
            flush=True,
        )
