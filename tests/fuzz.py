"""Compares onnxcc with onnxruntime on random graphs, and prints each seed on which they differ.

python tests/fuzz.py 0 20000              # these seeds
python tests/fuzz.py 0 20000 --quick      # with the C unoptimised, in a quarter of the time
python tests/fuzz.py 0 500 --sanitize     # with the address and undefined-behaviour sanitizers
python tests/fuzz.py 0 500 --exact        # graphs in which the last bit of a float matters
python tests/fuzz.py 137 138 --show       # one graph, as text
"""

import argparse
import ctypes
import os
import re
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import random_exactness
from random_graphs import RUNS, Graph, packed
from random_layers import RULES

import onnxcc
from onnxcc.runtime import builder, native, toolchain

PACK = 25  # graphs to a model; they share an opset
_OPSETS = (13, 18, 11, 21, 17, 9, 19, 12, 22, 10, 14, 20)


def graph_of(seed, exact=False):
    opset = _OPSETS[seed // PACK % len(_OPSETS)]
    if exact:
        return random_exactness.graph_of(seed, opset)
    graph = Graph(seed, opset)
    graph.grow(RULES, graph.start(), graph.between(1, 5))
    graph.finish()
    return graph


def _difference(value, actual, expected):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
    errors = np.abs(actual.astype(np.float64) - expected)
    allowed = 0 if value.exact else 2e-4 * np.abs(expected.astype(np.float64)).max(initial=1)
    if not (errors <= allowed).all():
        return f"is off by {errors.max():.3g} in {np.sum(~(errors <= allowed))} of {errors.size}"
    return None


def faults(graphs, **options):
    """What is wrong with any of the graphs, by seed."""
    try:
        model, found = onnxcc.compile(packed(graphs), **options), {}
        for run in range(RUNS):
            results = model.run({x.name: x.arrays[run] for g in graphs for x in g.inputs})
            for graph in graphs:
                for y in graph.outputs:
                    if difference := _difference(y, results[y.name], y.arrays[run]):
                        found.setdefault(graph.seed, f"{y.name} in run {run} {difference}")
        return found
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    if len(graphs) == 1:
        return {graphs[0].seed: fault}
    named = re.search(r'"g(\d+)_', fault)
    first = [g for g in graphs if named and g.seed == int(named[1])] or graphs[: len(graphs) // 2]
    found = faults(first, **options) | faults([g for g in graphs if g not in first], **options)
    return found or {graphs[0].seed: f"only in a model with the graphs after it, {fault}"}


def _preload_sanitizers():
    """Start again with the sanitizers' runtime, which must be the first library to load."""
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    settings = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | settings)


def _allocate(size):
    """Exactly as much as was asked for, and full of NaNs for whatever reads it too early."""
    address = ctypes.c_void_p()
    ctypes.CDLL(None).posix_memalign(ctypes.byref(address), 64, ctypes.c_size_t(size))
    ctypes.memset(address, 0xFF, size)
    return np.frombuffer((ctypes.c_char * size).from_address(address.value), np.uint8)


def _build_sanitized(sources, library, *_):
    flags = "-shared -fPIC -w -march=native -fsanitize=address,undefined -fno-sanitize-recover"
    command = ["gcc", *flags.split(), f"-I{library.parent}", *sources, "-o", library]
    subprocess.run(command, env=os.environ | {"LD_PRELOAD": ""}, check=True)


def search(arguments):
    first, end, failed, nodes = arguments.first, arguments.end, 0, 0
    for start in range(first // PACK * PACK, end, PACK):
        seeds = range(max(start, first), min(start + PACK, end))
        graphs = [graph_of(seed, arguments.exact) for seed in seeds]
        if arguments.show:
            print(onnx.printer.to_text(packed(graphs)))
        nodes += sum(len(graph.nodes) for graph in graphs)
        for seed, fault in faults(graphs, threads=1, target=arguments.target).items():
            failed += 1
            operators = " ".join(node.op_type for node in graphs[seed - seeds[0]].nodes)
            print(f"seed {seed} ({operators}): {' '.join(fault.split())[:400]}", flush=True)
    print(f"{failed} of {end - first} graphs differ ({nodes} nodes)")
    return failed


def main(search, description, *flags):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("--target", default="host")
    for flag in ("--quick", "--sanitize", "--show", *flags):
        parser.add_argument(flag, action="store_true")
    arguments = parser.parse_args()
    if arguments.sanitize and "libasan" not in os.environ.get("LD_PRELOAD", ""):
        _preload_sanitizers()
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        if arguments.sanitize:
            builder.build_library, native.allocate = _build_sanitized, _allocate
        elif arguments.quick:
            toolchain._IN_PROCESS += ("-O0", "-fno-sanitize=all")
        sys.exit(search(arguments) > 0)


if __name__ == "__main__":
    main(search, __doc__, "--exact")
