"""onnxcc as an `onnx.backend.base` backend, for ONNX's own test runner and tools like it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

import onnxcc
import onnxcc.runtime.builder  # loaded now, so that a runner that forks for each test does it once
from onnxcc.base.errors import InputError
from onnxcc.runtime.model import Model


class Representation(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Takes the inputs by name, by position, or as one array. The results allow both too."""
        if not isinstance(inputs, Mapping):
            values = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(values) != len(self._model.inputs):
                raise InputError(
                    f"the model has {len(self._model.inputs)} inputs and gets {len(values)}"
                )
            inputs = {port.name: value for port, value in zip(self._model.inputs, values)}
        executable, results = self._model.execute(inputs)
        names = [port.name for port in executable.manifest.declared_outputs]
        return base.namedtupledict("Outputs", names)(*results)


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Representation:
        if not cls.supports_device(device):
            raise onnxcc.UsageError(f"onnxcc runs on the CPU, not on {device}")
        return Representation(onnxcc.compile(model, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        helper, opset = onnx.helper, options.pop("opset_version", onnx.defs.onnx_opset_version())
        feed = {name: np.asarray(value) for name, value in zip(filter(None, node.input), inputs)}
        graph = helper.make_graph(
            [node],
            "node",
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
                )
                for name, x in feed.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        return cls.prepare(model, device, **options).run(feed)


prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
