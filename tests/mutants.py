"""Damages the bytes of small models. Each must be refused with a message, or compile and run.

python tests/mutants.py 0 20000              # as far as the C source
python tests/mutants.py 0 2000 --sanitize    # and run what compiles, under the sanitizers
"""

import contextlib
import random
import traceback
import warnings
from functools import cache

import fuzz
import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import onnxcc
from onnxcc.base import sources
from onnxcc.base.options import Options
from onnxcc.compiler import pipeline

_MOST_BYTES = 1500  # of a model that is mutated
_MOST_ELEMENTS = 100_000  # of an input that is made up
_WILD = {
    "float32": (np.nan, np.inf, -3e38, 1e19),
    "int32": (-(2**31), 2**31 - 1, -1),
    "int64": (-(2**63), 2**63 - 1, 2**32, -1),
}


@cache
def node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they overflow and divide by zero on purpose
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


@cache
def _models_by_operator():
    models = {}
    for case in node_tests():
        if case.model.ByteSize() < _MOST_BYTES and "expanded" not in case.name:
            models.setdefault(case.model.graph.node[-1].op_type, []).append(case)
    return list(models.values())


def _original(seed, generator):
    """A random graph or one of ONNX's node tests, and its inputs."""
    if seed % 3 == 0:
        graph = fuzz.graph_of(seed // 30)
        return fuzz.packed([graph]), {x.name: x.arrays[0] for x in graph.inputs}
    case = generator.choice(generator.choice(_models_by_operator()))
    return case.model, dict(zip((x.name for x in case.model.graph.input), case.data_sets[0][0]))


def mutant(seed):
    """The bytes, and inputs that suited the original."""
    generator = random.Random(seed)
    model, feed = _original(seed, generator)
    data = bytearray(model.SerializeToString())
    # Most changes go to what may be a size, a type or an attribute's value, since those get far.
    numbers = [k + 1 for k in range(len(data) - 1) if data[k] in b"\x08\x10\x18\x40"]
    for _ in range(generator.choice([1, 1, 2, 3])):
        place = generator.choice(numbers if generator.random() < 0.8 else range(len(data)))
        small = generator.choice([0, 1, 2, 3, 7, 127, (data[place] + 1) % 256])
        data[place] = small if generator.random() < 0.85 else generator.randrange(256)
    return bytes(data), feed


def _run(data, feed):
    model, numbers, arrays = onnxcc.compile(data, threads=1), np.random.default_rng(0), {}
    for name, dtype, shape in model.inputs:
        given = feed.get(name)
        given = onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given
        given = numbers.integers(0, 3, 99) if given is None else np.asarray(given)
        usual = [*given.shape, *[2] * len(shape or ())]
        sizes = [n if isinstance(n, int) else usual[k] for k, n in enumerate(shape or ())]
        if np.prod(sizes, dtype=float) > _MOST_ELEMENTS or given.dtype.kind in "OU":
            return
        with np.errstate(all="ignore"):
            arrays[name] = np.resize(given, sizes).astype(np.float64).astype(dtype)
    model.run(arrays)
    if not any(node.op_type == "Loop" for node in onnx.load_from_string(data).graph.node):
        _run_on_wild_values(model, arrays, numbers)


def _run_on_wild_values(model, arrays, numbers):
    """Whatever an input holds, the run ends with results or with a message."""
    for name, array in arrays.items():
        for wild in _WILD.get(array.dtype.name, ()):
            changed = np.where(numbers.random(array.shape) < 0.6, array.dtype.type(wild), array)
            with contextlib.suppress(onnxcc.InputError, onnxcc.UnsupportedError):
                model.run(arrays | {name: changed})


def outcome(seed, running=False):
    """Whether it was refused or compiled, or else the traceback."""
    data, feed = mutant(seed)
    try:
        options = Options()
        facts = pipeline.trace(pipeline.prepare(sources.resolve(data), options), options)
        pipeline.translate(facts, options)
        if running:
            _run(data, feed)
    except Exception as error:
        # The model's own faults are never the C compiler's to find.
        if isinstance(error, onnxcc.ModelError | onnxcc.UnsupportedError | onnxcc.InputError):
            return "refused"
        return traceback.format_exc(-3)
    return "compiled"


def search(arguments):
    counts = {"compiled": 0, "refused": 0}
    for seed in range(arguments.first, arguments.end):
        if arguments.show:
            print(seed, flush=True)
        if (result := outcome(seed, arguments.sanitize or arguments.quick)) in counts:
            counts[result] += 1
        else:
            print(f"seed {seed}: {result}", flush=True)
    failed = arguments.end - arguments.first - sum(counts.values())
    print(f"{failed} faults, {counts['refused']} refused, {counts['compiled']} compiled")
    return failed


if __name__ == "__main__":
    fuzz.main(search, __doc__)
