"""Composite custom operators: ONNX functions, and calls of built-in operators by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxcc.base.errors import ModelError, UsageError, printable, quote
from onnxcc.frontend.infer.tracer import Tracer
from onnxcc.frontend.ops import BUILT_IN, Registry
from onnxcc.loops import Tensor
from onnxcc.symbolic import Expr


def read_function(source: object) -> ir.Function:
    """From a FunctionProto, its text form or an onnxscript function."""
    if isinstance(source, str):
        try:
            source = onnx.parser.parse_function(source)
        except onnx.parser.ParseError as error:
            reason = printable(str(error))
            raise UsageError(f"the text of an ONNX function does not parse: {reason}") from None
    elif hasattr(source, "to_function_proto"):
        source = source.to_function_proto()
    if not isinstance(source, onnx.FunctionProto):
        raise UsageError(
            f"an ONNX function cannot be read from a value of type {type(source).__name__}. "
            "Pass a FunctionProto, its text or an onnxscript function."
        )
    return ir.serde.deserialize_function(source)


def _attributes(values: Mapping[str, Any]) -> list[ir.Attr]:
    plain = {name: ir.tensor(v) if isinstance(v, np.ndarray) else v for name, v in values.items()}
    return list(ir.convenience.convert_attributes(plain))


def expand(
    function: ir.Function, registry: Registry, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> list[Any]:
    """Inline a function: trace its body on these inputs and attributes."""
    if len(inputs) > len(function.inputs):
        raise ModelError(f"takes at most {len(function.inputs)} inputs and gets {len(inputs)}")
    for name in sorted(attributes.keys() - function.attributes.keys()):
        raise ModelError(f"has the attribute {quote(name)}, which its function lacks")
    arguments = {name: a for name, a in function.attributes.items() if a.value is not None}
    arguments |= {attribute.name: attribute for attribute in _attributes(attributes)}
    return Tracer(registry, function.opset_imports, {}, arguments).call(function, inputs)


def standard(
    name: str, /, *inputs: Any, outputs: int = 1, opset: int = 21, **attributes: Any
) -> Any:
    """Apply one of ONNX's operators as onnxcc defines it, whatever a plug-in has replaced.

    An input is a Tensor, None, a list of sizes, or anything that NumPy makes an array of.

        standard("Transpose", standard("Reshape", x, [n, -1, 2]), perm=[0, 2, 1])
    """
    values = [ir.Value(name=f"input{k}") for k in range(len(inputs))]
    node = ir.Node("", name, values, _attributes(attributes), num_outputs=outputs)
    for position, value in enumerate(node.outputs):
        value.name = f"output{position}"
    graph = ir.Graph(values, node.outputs, nodes=[node])
    results = Tracer(BUILT_IN, {"": opset}, {}, {}).call(graph, [_tensor(x) for x in inputs])
    return results[0] if outputs == 1 else results


def _tensor(value: Any) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and all(isinstance(n, int | Expr) for n in value):
        return Tensor.of(value)
    array = np.asarray(value)
    untyped = array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic)
    return Tensor.constant(array.astype(np.float32) if untyped else array)
