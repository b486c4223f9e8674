"""Print how far onnxcc and onnxruntime are from the same model in float64, as a Markdown table.

    python benchmarks/accuracy.py MODEL... [--precision bf16]

A model runs on the .npz file of the same name beside it. The error is the largest in any float
output, over that output's largest value. No kernel takes float64, so the reference comes from the
operators' plain definitions, and is slow.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx_ir as ir

import onnxcc
from onnxcc.tools.verify.peers import load_onnxruntime

FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE


def widened(path):
    def wide(tensor):
        return ir.tensor(tensor.numpy().astype(np.float64), name=tensor.name)

    model = ir.load(path)
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values(), *graph.outputs):
            if value.const_value is not None and value.const_value.dtype == FLOAT:
                value.const_value = wide(value.const_value)
            if value.dtype == FLOAT:
                value.dtype = DOUBLE
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == FLOAT:
                    node.attributes[name] = ir.AttrTensor(name, wide(attribute.value))
                elif name == "to" and attribute.value == FLOAT:
                    node.attributes[name] = ir.AttrInt64(name, DOUBLE)
    return ir.to_proto(model)


def error(results, exact):
    pairs = [(a, b) for a, b in zip(results, exact) if b.dtype.kind == "f" and b.size]
    if any(a.shape != b.shape for a, b in pairs):
        return "other shapes"
    return f"{np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]):.1e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--precision", default="f32")
    arguments = parser.parse_args()
    print("| Model | onnxcc | onnxruntime |\n|---|--:|--:|")
    for path in arguments.models:
        feed = dict(np.load(path.with_suffix(".npz")))
        exact = list(onnxcc.compile(widened(path)).run(feed).values())
        ours = onnxcc.compile(path, precision=arguments.precision).run(feed).values()
        theirs = load_onnxruntime(path, 1)(feed).values()
        print(f"| {path.stem} | {error(ours, exact)} | {error(theirs, exact)} |", flush=True)


if __name__ == "__main__":
    main()
