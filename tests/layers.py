"""Independent layers side by side in one model, so that one build serves many checks."""

import shutil
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxcc
from onnxcc.targets import SEMANTICS, find_target, runs_here

TARGETS = [
    "x86-64-avx512+vbmi+vnni+zen",
    "x86-64-avx512",
    "x86-64-avx2",
    "x86-64-avx2+vnni",
    "x86-64",
    "scalar",
    "cortex-a53",
    "cortex-a76",
    "neoverse-n2",
    "armv7-linux",
]
EMULATORS = {"aarch64": "qemu-aarch64", "armv7l": "qemu-arm"}


class InstructionsNotRun(UserWarning):
    """Has pytest list the tests whose instructions neither this machine nor QEMU can run."""


class Layers:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.nodes, self.inputs, self.weights, self.outputs, self.feed = [], [], [], [], {}

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def input(self, value, free=()):
        """The axes in `free` have symbolic sizes."""
        name = f"x{len(self.inputs)}"
        shape = [f"{name}_{a}" if a in free else n for a, n in enumerate(value.shape)]
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        self.feed[name] = value
        return name

    def node(self, op, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def constant(self, value):
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def output(self, name):
        self.outputs.append(helper.make_empty_tensor_value_info(name))
        return name

    def model(self):
        graph = helper.make_graph(self.nodes, "layers", self.inputs, self.outputs, self.weights)
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])

    def plainly(self):
        """The results in float64, which no kernel takes, so they come from the definitions."""
        model = self.model()
        for weights in model.graph.initializer:
            if weights.data_type == onnx.TensorProto.FLOAT:
                wide = numpy_helper.to_array(weights).astype(np.float64)
                weights.CopyFrom(numpy_helper.from_array(wide, weights.name))
        for port in model.graph.input:
            port.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
        return onnxcc.compile(model, target="scalar").run(self.feed)

    def kernels(self, **options):
        return {layer.kernel for layer in onnxcc.inspect(self.model(), **options).schedule}

    def run(self, folder, target="host", **options):
        """In this process if it can be, and else exported, emulated or in portable form."""
        isa = find_target(target).isa
        if runs_here(find_target(target)):
            return onnxcc.compile(self.model(), target=target, **options).run(self.feed)
        project = onnxcc.export(self.model(), folder / "c", target=target, check=False, **options)
        emulator = EMULATORS.get(isa.machine, "")
        if shutil.which(emulator) and shutil.which(isa.cross_compiler):
            project.make("CFLAGS=-O1", "LDFLAGS=-static")
            return project.run(self.feed, [emulator])
        # The real instructions are compiled. The same kernels then run on the portable helpers.
        project.build_library().unlink()
        warnings.warn(f"{target} was compiled, and run in portable form", InstructionsNotRun, 1)
        if not shutil.which("clang"):
            pytest.skip(f"{target} was compiled, and running its portable form needs clang")
        project.make("CC=clang", f"MODEL_FLAGS=-O1 -march=native {' '.join(SEMANTICS)}")
        return project.run(self.feed, ["env"])


def errors(actual, expected):
    """By output, the largest error over the largest value.

    A NaN counts as an infinite error, because `max` and `>` would both pass over it.
    """
    assert {name: x.shape for name, x in actual.items()} == {
        n: x.shape for n, x in expected.items()
    }
    found = {name: np.abs(actual[name] - x).max() / np.abs(x).max() for name, x in expected.items()}
    return {name: np.inf if np.isnan(error) else float(error) for name, error in found.items()}
