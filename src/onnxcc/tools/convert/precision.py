"""The float types of a converted model: float64 is refused, and weights may be float16."""

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import FLOAT16, FLOAT32, Array
from onnxcc.base.errors import UnsupportedError
from onnxcc.frontend.infer.tracer import origin_of

_DOUBLE = ir.DataType.DOUBLE
_FEWEST_ELEMENTS = 64  # smaller constants are not worth an operator to widen them


def halved(array: Array) -> Array | None:
    """The array as float16 if that loses nothing, as for the weights that were rounded to it."""
    if array.dtype != FLOAT32 or array.size < _FEWEST_ELEMENTS:
        return None
    with np.errstate(over="ignore"):
        half = array.astype(FLOAT16)
    return half if np.array_equal(half, array) else None


def refuse_float64(model: ir.Model, runtime: str) -> None:
    """Both runtimes would silently use float32. The model's values must have their types."""
    for node in model.graph.all_nodes():
        types = [value.dtype for value in (*node.inputs, *node.outputs) if value is not None]
        if _DOUBLE in types and not (node.op_type == "Cast" and _fits_float32(types)):
            raise UnsupportedError(
                f"{origin_of(node)} computes in float64, and {runtime} would round that to "
                "float32.\n  Export the model from its framework in float32, or cut that part off "
                "with --input or --output."
            )


def _fits_float32(types: list[ir.DataType | None]) -> bool:
    """Whether a cast rounds to float32 or less anyway, or starts from what float32 holds."""
    source, target = types
    if source == _DOUBLE:
        return target in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    return source is not None and np.can_cast(source.numpy(), FLOAT32)
