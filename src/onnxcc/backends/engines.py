"""onnxruntime and OpenVINO as backends. Support for a node is tested with a one-node model."""

import os
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from onnxcc.backends.exact import CPU, exact_session, saturates
from onnxcc.backends.interface import Backend, Run, failures, single_node_model
from onnxcc.base.errors import UsageError, quote
from onnxcc.extras import cause_of, import_onnxruntime, import_openvino, onnxruntime_options
from onnxcc.frontend.simplify.analysis import reads

_SUFFIX = "ExecutionProvider"


@dataclass
class OnnxRuntime(Backend):
    """`provider` is an execution provider, such as "CUDA", and `options` are that provider's.

    `libraries` are the files of a vendor's custom operators.
    """

    provider: str = CPU
    options: Mapping[str, Any] = field(default_factory=dict)
    libraries: Sequence[str | os.PathLike[str]] = ()

    def __post_init__(self) -> None:
        offered: list[str] = import_onnxruntime().get_available_providers()
        wanted = str(self.provider).lower().removesuffix(_SUFFIX.lower())
        found = [each for each in offered if each.removesuffix(_SUFFIX).lower() == wanted]
        if not found:
            raise UsageError(
                f"the installed onnxruntime has no provider {quote(self.provider)}. It has "
                f"{', '.join(offered)}. Others come with its other builds, such as onnxruntime-gpu."
            )
        self.provider = found[0]
        with failures(self, UsageError):
            self._settings(1)

    @property
    def name(self) -> str:
        return f"onnxruntime:{self.provider.removesuffix(_SUFFIX)}".removesuffix(":CPU")

    def _settings(self, threads: int) -> Any:
        settings = onnxruntime_options(threads)
        # Its idle threads would spin and take the cores from the next partition.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        for library in self.libraries:
            settings.register_custom_ops_library(os.fspath(library))
        return settings

    def _session(self, model: onnx.ModelProto, threads: int, provider: str) -> Any:
        options = dict(self.options) if provider == self.provider else {}
        settings = self._settings(threads)
        arguments = {"providers": [(provider, options)], "enable_fallback": False}
        if provider == CPU and saturates():
            return exact_session(model, settings, **arguments)
        return import_onnxruntime().InferenceSession(
            model.SerializeToString(), settings, **arguments
        )

    def _trial(self, node: ir.Node) -> Any:
        """A session of one node. The CPU provider goes first, as every other falls back on it."""
        model = single_node_model(node)
        if self.provider != CPU:
            with suppress(Exception):
                return self._session(model, 1, CPU)
        return self._session(model, 1, self.provider)

    def refusal(self, node: ir.Node) -> str | None:
        if not all(value.type for value in reads(node)):
            return None  # a type is unknown, as after a map, so assume that it is supported
        try:
            self._trial(node)
        except Exception as error:  # Its exceptions share no other base.
            return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", cause_of(error))
        return None

    def describe(self, node: ir.Node) -> None:
        if not all(value.type for value in reads(node)):
            return
        for value in node.outputs:  # so that it infers the shapes, and does not echo ours
            value.shape = None
        found = {output.name: output for output in self._trial(node).get_outputs()}
        for value in (value for value in node.outputs if value.name):
            if kind := re.fullmatch(r"tensor\((\w+)\)", found[value.name].type):
                value.dtype = ir.DataType[kind[1].upper()]
                # onnxruntime reports a scalar and an unknown rank alike.
                sizes = [n if isinstance(n, int) else None for n in found[value.name].shape]
                value.shape = ir.Shape(sizes) if sizes else None

    def compile(self, model: onnx.ModelProto, threads: int) -> Run:
        session = self._session(model, threads, self.provider)
        if self.provider not in session.get_providers():
            raise UsageError(
                f"onnxruntime could not start {self.provider}, and would use the CPU instead. "
                "Install the provider's libraries, or ask for plain onnxruntime."
            )
        names = [output.name for output in model.graph.output]
        return lambda feed: dict(zip(names, session.run(names, feed)))


@cache
def _core() -> Any:
    return import_openvino().Core()


@dataclass
class OpenVINO(Backend):
    """`device` is one such as "GPU", and `options` are its properties. It computes in float32."""

    device: str = "CPU"
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.device, offered = str(self.device).upper(), _core().available_devices
        if not any(self.device in (each, each.partition(".")[0]) for each in offered):
            raise UsageError(
                f"OpenVINO finds no device {quote(self.device)}. It has {', '.join(offered)}."
            )

    @property
    def name(self) -> str:
        return f"openvino:{self.device}".removesuffix(":CPU")

    def refusal(self, node: ir.Node) -> str | None:
        if not all(isinstance(v.type, ir.TensorType) and v.shape is not None for v in reads(node)):
            return "it needs tensors of a known type and rank"
        if any(not isinstance(value.type, ir.TensorType | None) for value in node.outputs):
            return "it gives only tensors"
        try:
            model = _core().read_model(single_node_model(node).SerializeToString())
            taken = _core().query_model(model, self.device)
        except Exception as error:  # Its exceptions share no other base.
            lacking = "No conversion rule found" in str(error)
            return "it lacks the operator" if lacking else cause_of(error)
        left = [op.get_type_name() for op in model.get_ops() if op.friendly_name not in taken]
        return f"its {self.device} cannot run {', '.join(sorted(set(left)))} here" if left else None

    def compile(self, model: onnx.ModelProto, threads: int) -> Run:
        settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
        if self.device != "NPU":  # which has only float16
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        if self.device == "CPU":
            settings |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        read = _core().read_model(model.SerializeToString())
        compiled = _core().compile_model(read, self.device, settings | dict(self.options))
        used = {name for port in compiled.inputs for name in port.names}
        names, own = [output.name for output in model.graph.output], threading.local()

        def run(feed: dict[str, Any]) -> dict[str, Any]:
            if not hasattr(own, "request"):
                own.request = compiled.create_infer_request()
            results = own.request.infer({name: x for name, x in feed.items() if name in used})
            return dict(zip(names, results.to_tuple(), strict=True))

        return run
