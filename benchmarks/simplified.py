"""Simplifies each model, checks the file in full, and compares it with the original in onnxruntime.

    python benchmarks/simplified.py MODELS... [--avoid Expand]

A model's samples are NAME.npz beside it, and other/NAME.*.npz.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import onnxcc
from onnxcc.tools.verify.compare import compare
from onnxcc.tools.verify.peers import load_onnxruntime

TOLERANCE = 1e-3


def row(model: Path, avoid: str, out: Path) -> tuple[str, bool]:
    start = time.process_time()
    graph, _, after = onnxcc.simplify(model, out, avoid=avoid)
    seconds = time.process_time() - start
    onnx.checker.check_model(out, full_check=True)
    written = onnx.load(model, load_external_data=False).graph.node
    before = sum(node.op_type != "Constant" for node in written)
    samples = [model.with_suffix(".npz"), *model.parent.glob(f"other/{model.stem}.*.npz")]
    feeds = [dict(np.load(sample)) for sample in samples]
    expected, actual = (list(map(load_onnxruntime(f, 1, False), feeds)) for f in (model, out))
    outputs = [
        compare(name, ours[name], theirs[name], TOLERANCE)
        for ours, theirs in zip(actual, expected)
        for name in theirs
    ]
    cells = (
        model.stem,
        before,
        len(graph.nodes()),
        f"{out.stat().st_size - model.stat().st_size:+,}",
        len(feeds),
        f"{max(each.error for each in outputs):.0e}",
        f"{seconds:.1f}",
    )
    right = all(each.agrees for each in outputs) and after.keys().isdisjoint(avoid.split(","))
    return f"| {' | '.join(map(str, cells))} |{'' if right else ' WRONG'}", right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="files, or folders of them")
    parser.add_argument("--avoid", default="")
    arguments = parser.parse_args()
    models = [
        f for p in arguments.models for f in (sorted(p.glob("*.onnx")) if p.is_dir() else [p])
    ]
    print("| Model | Nodes | Left | Bytes | Samples | Error | CPU seconds |\n" + "|---" * 7 + "|")
    passed = 0
    with tempfile.TemporaryDirectory() as folder:
        for model in models:
            text, right = row(model, arguments.avoid, Path(folder, "simplified.onnx"))
            print(text, flush=True)
            passed += right
    print(f"{passed} of {len(models)} are valid and give the same results")
    return int(passed < len(models))


if __name__ == "__main__":
    sys.exit(main())
