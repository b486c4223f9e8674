"""Records the operator call behind each traced tensor, for operators that LiteRT has built in."""

import functools
import inspect
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import onnx

from onnxcc.frontend.ops import BUILT_IN, Registry
from onnxcc.frontend.ops.registry import Definition
from onnxcc.loops import Tensor


@dataclass(frozen=True, eq=False)
class Call:
    """One traced call. `attributes` includes defaults, and `inputs` has None for omitted ones."""

    op_type: str
    since: int
    inputs: tuple[Any, ...]
    attributes: dict[str, Any]
    results: list[Tensor]

    @property
    def input(self) -> Tensor:
        first: Tensor = self.inputs[0]
        return first

    @property
    def result(self) -> Tensor:
        return self.results[0]


class Recorder(Registry):
    """Wraps a registry, and records the calls of the built-in `op_types` in `calls`."""

    def __init__(self, operators: Registry, op_types: Collection[str]) -> None:
        super().__init__()
        self._operators, self._op_types = operators, op_types
        self.calls: dict[Tensor, Call] = {}

    def find(self, domain: str, name: str, opset: int, node: str = "") -> Definition | None:
        found = self._operators.find(domain, name, opset, node)
        # onnxruntime's domain has some of these too, with the same definitions.
        standard = BUILT_IN.find("", name, onnx.defs.onnx_opset_version() if domain else opset)
        if found and standard and name in self._op_types and found.function is standard.function:
            return self._recording(found)
        return found

    def _recording(self, definition: Definition) -> Definition:
        @functools.wraps(definition.function)
        def function(*inputs: Any, **attributes: Any) -> Any:
            given = definition.function(*inputs, **attributes)
            results = list(given) if isinstance(given, tuple | list) else [given]
            arguments = inspect.signature(definition.function).bind(*inputs, **attributes)
            arguments.apply_defaults()
            call = Call(definition.name, definition.since, inputs, arguments.kwargs, results)
            self.calls |= {result: call for result in results if result not in inputs}
            return given

        return replace(definition, function=function)
