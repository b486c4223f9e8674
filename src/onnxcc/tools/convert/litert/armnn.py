"""Legalizes a LiteRT network for Arm NN's .tflite parser.

The baseline is release 20.08, which Debian ships. It lacks many operators, and silently ignores
some options of others. The result is still valid for LiteRT.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT8, INT32, UINT8, Array
from onnxcc.base.errors import UnsupportedError, quote
from onnxcc.tools.convert.litert import arrays, products
from onnxcc.tools.convert.litert.arithmetic import apply, erf
from onnxcc.tools.convert.litert.calls import Call
from onnxcc.tools.convert.litert.constant_gather import in_three_axes, taken
from onnxcc.tools.convert.litert.flatbuffer import is_grouped
from onnxcc.tools.convert.litert.fusion import LAYERS
from onnxcc.tools.convert.litert.network import Network, Node, QParams, constant, topological
from onnxcc.tools.convert.litert.values import Results, Rule, Values

_BROADCASTING = ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM")
_SUPPORTED = {
    *_BROADCASTING,
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"),
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN", "RESIZE_BILINEAR", "SOFTMAX"),
    *("EXP", "HARD_SWISH", "LEAKY_RELU", "LOGISTIC", "RELU", "RELU6", "TANH"),
    *("CONCATENATION", "PAD", "RESHAPE", "STRIDED_SLICE", "TRANSPOSE", "DEQUANTIZE", "QUANTIZE"),
}


def _array(x: Node) -> Array:
    assert x.array is not None
    return x.array


def _gather(node: Node) -> Node:
    x, positions = node.inputs
    return node if positions.array is None else taken(x, node.options["axis"], positions.array)


def without_sampling_layers(rule: Rule, values: Values, call: Call) -> Results:
    """Apply a rule, unless it gives a resize or a pad that the parser lacks or misreads.

    The operator's definition is then used, whose gathers at constant positions become slices.
    """
    results = rule(values, call)
    for node in topological([result.node for result in results or ()]):
        ignored = node.options.get("alignCorners") or node.options.get("halfPixelCenters")
        if ignored or node.op in ("RESIZE_NEAREST_NEIGHBOR", "MIRROR_PAD"):
            return None
    return results


def _padded_by_constants(node: Node, filler: float) -> Node:
    x = node.inputs[0]
    for axis, amounts in enumerate(_array(node.inputs[1])):
        shapes = ((*x.shape[:axis], amount, *x.shape[axis + 1 :]) for amount in amounts)
        before, after = (constant(np.full(shape, filler), x.dtype, x.qparams) for shape in shapes)
        x = arrays.concatenate([part for part in (before, x, after) if part.size], axis)
        x.qparams = node.qparams
    return x


def _sum(node: Node) -> Node:
    return apply("mul", replace(node, op="MEAN"), node.inputs[0].size // node.size)


def _maximum(x: Node, axes: Array) -> Node:
    for axis in axes:
        rows = in_three_axes(x, axis)
        rows = arrays.reshape(rows, (1, *rows.shape))
        window = {"filterHeight": 1, "filterWidth": x.shape[axis], "strideH": 1, "strideW": 1}
        shape = (*rows.shape[:2], 1, rows.shape[3])
        pooled = Node("MAX_POOL_2D", (rows,), shape, x.dtype, {"padding": "VALID", **window})
        x = arrays.reshape(pooled, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return x


def _minimum(x: Node, axes: Array) -> Node:
    return apply("neg", _maximum(apply("neg", x), axes))


def _batch_matmul(node: Node) -> Node:
    a, b = node.inputs
    b = b if node.options["adjY"] else arrays.transpose(b, (0, 1, 3, 2))
    (_, batch, rows, depth), columns = a.shape, node.shape[3]
    a, b = arrays.reshape(a, (batch, rows, 1, depth)), arrays.reshape(b, (batch, 1, columns, depth))
    return arrays.reshape(_sum(arrays.reduce("add", apply("mul", a, b), [3])), node.shape)


def _convolution(node: Node) -> Node:
    def one_group(*inputs: Node) -> Node:
        return replace(node, inputs=inputs, shape=(*node.shape[:3], inputs[1].shape[0]))

    return products.by_group(one_group, *node.inputs) if is_grouped(node) else node


def _without_bias(layer: Node) -> Node:
    *inputs, bias = layer.inputs
    return apply("add", replace(layer, inputs=tuple(inputs)), bias)


def _gelu(x: Node) -> Node:
    gate = apply("add", erf(apply("mul", x, 0.5**0.5)), 1)
    return arrays.elementwise("MUL", x, apply("mul", gate, 0.5))


def _rectified(x: Node, below_zero: Callable[[Node], Node]) -> Node:
    return apply("add", apply("max", x, 0), below_zero(apply("min", x, 0)))


_REPLACEMENTS: dict[str, Callable[..., Node]] = {
    "GATHER": lambda node, *_: _gather(node),
    "PADV2": lambda node, x, amounts, filler: _padded_by_constants(node, filler.number),
    "SUM": lambda node, *_: _sum(node),
    "REDUCE_MAX": lambda _, x, axes: _maximum(x, axes.array),
    "REDUCE_MIN": lambda _, x, axes: _minimum(x, axes.array),
    "BATCH_MATMUL": lambda node, *_: _batch_matmul(node),
    "CONV_2D": lambda node, *_: _convolution(node),
    "TRANSPOSE_CONV": lambda node, *_: _without_bias(node),
    "GELU": lambda _, x: _gelu(x),
    "ABS": lambda _, x: apply("max", x, apply("neg", x)),
    "PRELU": lambda _, x, slope: _rectified(x, lambda low: apply("mul", low, slope)),
    "ELU": lambda _, x: _rectified(x, lambda low: apply("expm1", low)),
}


def replace_operator(node: Node, _: Counter[Node]) -> Node:
    """Replace unsupported float operators. This pass runs before `QdqFusion`."""
    if node.dtype != FLOAT32 or node.op not in _REPLACEMENTS:
        return node
    return _REPLACEMENTS[node.op](node, *node.inputs)


def adapt_operands(node: Node, _: Counter[Node]) -> Node:
    """Fix up padding, ranks and 8-bit inputs. This pass runs after `QdqFusion`."""
    if (
        node.op == "PAD" and node.qparams and node.qparams.zero
    ):  # Arm NN would pad with the integer 0.
        return _padded_by_constants(node, node.qparams.zero.item())
    if node.op in _BROADCASTING:
        return replace(node, inputs=tuple(_with_rank(x, node.rank) for x in node.inputs))
    if node.op == "CAST" and node.dtype == FLOAT32 and node.inputs[0].op == "INPUT":
        return _widened(node)
    return node


def _with_rank(x: Node, rank: int) -> Node:
    shaped = arrays.with_rank(x, rank)
    shaped.qparams = x.qparams
    return shaped


def _widened(cast: Node) -> Node:
    """Cast an 8-bit input to float by dequantizing it with a scale of 1."""
    (x,) = cast.inputs
    if x.dtype not in (INT8, UINT8):
        return cast
    x.qparams = QParams(np.ones((), FLOAT32), np.zeros((), INT32))
    return replace(cast, op="DEQUANTIZE")


def require_supported(network: Network) -> None:
    for output, last in network.outputs.items():
        nodes = [node for node in topological([last]) if node.inputs]
        for place, node in enumerate(nodes):
            if not (lacking := _lacking(node)):
                continue
            name = next((later.name for later in nodes[place:] if later.name), output)
            raise UnsupportedError(
                f"{quote(name)} needs {lacking}, which Arm NN's parser lacks.\n"
                "  Cut that part off with --input or --output, or use --format litert "
                "with Arm NN's delegate, which leaves it to LiteRT."
            )
    used = set(topological(network.ends))
    if unused := [name for name, node in network.inputs.items() if node not in used]:
        raise UnsupportedError(
            f"no output depends on the values of input {quote(unused[0])}, and Arm NN cannot take "
            f"such an input.\n  Freeze it with --input {quote(unused[0] + '->VALUE')}."
        )
    if network.assertions:
        raise UnsupportedError(
            "the model has indices or sizes that must be checked in each run, which Arm NN "
            "cannot do.\n  Freeze the inputs that decide them, or use --format litert."
        )


def _lacking(node: Node) -> str | None:
    if node.op not in _SUPPORTED:
        return node.op
    if node.dtype != FLOAT32 and not node.qparams:
        return f"{node.op} of {node.dtype}"
    for rank in (node.rank, node.inputs[0].rank):
        if not 0 < rank <= arrays.MAX_RANK + (node.op == "RESHAPE"):
            return f"{node.op} on {rank} axes"
    parameters = node.inputs[1:2] if node.op == "TRANSPOSE_CONV" else node.inputs[1:]
    if node.op in LAYERS and any(x.array is None for x in parameters):
        return f"{node.op} with weights that are no constants"
    return None
