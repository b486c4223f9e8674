"""Decomposes activations, normalizations and reductions into simpler ONNX operators.

Most are derived: the operator's definition in `ops` is traced on placeholders, and each primitive
in it becomes a node. ONNX's own function bodies are no substitute. They are often written for a
later opset than the model's, and use Shape and Reshape, which small targets tend to lack too.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import FLOATS, DType, computed_as
from onnxcc.base.errors import Error
from onnxcc.frontend.ops import BUILT_IN
from onnxcc.frontend.simplify.builder import GraphBuilder
from onnxcc.frontend.simplify.linear import batch_norm_terms
from onnxcc.frontend.simplify.matching import (
    Declined,
    attribute,
    is_used,
    need,
    only_if,
    operand,
)
from onnxcc.loops import Scalar, Tensor, apply
from onnxcc.loops.rewrite import loads
from onnxcc.loops.scope import Scope

_ELEMENTWISE = (
    "Clip", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mean", "Neg", "PRelu", "Reciprocal",
    "Relu", "Sum",
)  # fmt: skip
_NORMS = ("LayerNormalization", "InstanceNormalization")
_REDUCTIONS = ("ReduceL1", "ReduceL2", "ReduceSumSquare")
DERIVED = (*_ELEMENTWISE, *_NORMS, *_REDUCTIONS, "GlobalAveragePool", "GlobalMaxPool")


def _input(node: ir.Node, build: GraphBuilder) -> tuple[ir.Value, DType]:
    value = need(node.inputs[0])
    only_if(build.opset >= 7, "operators broadcast only from opset 7")
    return value, need(build.known.dtype(value), "its type is not known")


def _rank(value: ir.Value | None, build: GraphBuilder) -> int:
    return len(need(build.known.shape(value)))


def from_definition(node: ir.Node, build: GraphBuilder) -> list[ir.Value | None]:
    """For the operators in `DERIVED`, whose definitions have the same form for every size."""
    inputs, attributes = node.inputs, {name: each.value for name, each in node.attributes.items()}
    reduction = {}
    if node.op_type in _ELEMENTWISE:
        rank = 0
    elif node.op_type in _REDUCTIONS:  # Its axes, which need not be constant, are passed on.
        reduction = {"axes": operand(node, 1)} | attributes
        rank, inputs, attributes = 1, inputs[:1], {}
    elif node.op_type == "LayerNormalization" and (axis := attribute(node, "axis", -1)) < 0:
        rank = -axis  # so that the input's own rank need not be known
    else:
        rank = _rank(inputs[0], build)
    # A normalization needs float32, where its squares do not overflow. Others keep 16-bit floats.
    dtype = need(build.known.dtype(inputs[0]), "its type is not known")
    traced = computed_as(dtype) if dtype in FLOATS and node.op_type not in _NORMS else dtype
    definition = need(BUILT_IN.find("", node.op_type, build.opset))
    with (scope := Scope()).active():
        shapes = [[2] * (min(rank, 1) if position else rank) for position in range(len(inputs))]
        try:
            tensors = [value and Tensor(shape, traced) for value, shape in zip(inputs, shapes)]
            results = definition.call(tensors, attributes, len(node.outputs))
        except Error as error:
            raise Declined(f"it {error}") from error

    @cache
    def emit(x: Scalar) -> ir.Value:
        """The node or constant that gives an expression's value at every index."""
        reduced = x.args[0].detail.body if x.op == "div" and x.args[0].op == "load" else None
        if reduced is not None and reduced.op == "reduce" and x.args[1].op == "const":
            return reduce("ReduceMean", reduced)
        match x.op:
            case "const":
                return build.constant(x.detail, dtype if x.dtype == traced else x.dtype)
            case "load":
                return whole(x.detail)
            case "cast":
                return build.cast(emit(x.args[0]), x.dtype)
            case "reduce":
                return reduce("ReduceSum" if x.detail.op == "add" else "ReduceMax", x)
        return _primitive(x, emit, build)

    def reduce(op_type: str, x: Scalar) -> ir.Value:
        (load,) = loads(x)
        first = -len(load.dims) if node.op_type == "LayerNormalization" else 0
        variables = [symbol.expr for symbol in x.detail.variables]
        axes = [axis for axis, index in enumerate(load.dims, first) if index in variables]
        return build(op_type, emit(x.args[0]), **(reduction or {"axes": axes}))

    @cache
    def whole(tensor: Tensor) -> ir.Value:
        if tensor in tensors:
            return need(inputs[tensors.index(tensor)])
        value = emit(body := need(tensor.body))
        by_channel = body.op == "load" and body.detail.rank < tensor.rank
        return build("Reshape", value, [-1, *[1] * (tensor.rank - 1)]) if by_channel else value

    for step in scope.root.items if rank == 0 else ():  # in order: a long Sum would recurse deeply
        if isinstance(step, Tensor) and step.body is not None:
            whole(step)
    return [whole(result) if is_used(old) else None for result, old in zip(results, node.outputs)]


def _primitive(x: Scalar, emit: Callable[[Scalar], ir.Value], build: GraphBuilder) -> ir.Value:
    """A primitive of `loops`, by the ONNX operator of its name or by more widely supported ones."""
    a, b = x.args[0], x.args[-1]
    match x.op:
        case "neg":
            return emit(a * -1)
        case "gate":  # a * sigmoid(b)
            return emit(a * (apply("tanh", b * 0.5) * 0.5 + 0.5))
        case "select":  # a leaky rectifier: where(b < 0, b * slope, b)
            below = apply("min", b, 0) * x.args[1].args[1]
            return emit(apply("max", b, 0) + below)
        case "min" if a.op == "max" and build.allows("Clip"):
            low, high = (emit(c) if build.opset >= 11 else c.detail for c in (a.args[1], b))
            return build("Clip", emit(a.args[0]), min=low, max=high)
    op_type, since = x.op.title(), 8 if x.op in ("min", "max") else 7
    only_if(a is b or build.opset >= since, f"{op_type} broadcasts only from opset {since}")
    return build(op_type, *map(emit, x.args))


def batch_norm(node: ir.Node, build: GraphBuilder) -> ir.Value:
    x, dtype = _input(node, build)
    shape = (-1, *[1] * (_rank(x, build) - 2))
    scale, shift = (build.constant(a.reshape(shape), dtype) for a in batch_norm_terms(node, build))
    return build("Add", build("Mul", x, scale), shift)


def old_softmax(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Softmax and LogSoftmax before opset 13, which work on every axis from the given one."""
    only_if(build.opset < 13)
    x, _ = _input(node, build)
    rank = _rank(x, build)
    axes = list(range(attribute(node, "axis", 1) % rank, rank))
    shifted = build("Sub", x, build("ReduceMax", x, axes=axes))
    powers = build("Exp", shifted)
    total = build("ReduceSum", powers, axes=axes)
    if node.op_type == "Softmax":
        return build("Div", powers, total)
    return build("Sub", shifted, build("Log", total))


def gemm(node: ir.Node, build: GraphBuilder) -> ir.Value:
    _, dtype = _input(node, build)

    def matrix(value: ir.Value | None, flag: str) -> ir.Value | None:
        if not attribute(node, flag):
            return value
        array = build.known.stored(value)
        return build("Transpose", value, perm=[1, 0]) if array is None else build.constant(array.T)

    def scaled(value: ir.Value, name: str) -> ir.Value:
        factor = attribute(node, name, 1.0)
        only_if(np.asarray(factor, dtype) == np.float32(factor) or dtype.kind not in "iu")
        return value if factor == 1 else build("Mul", value, build.constant(factor, dtype))

    left, right = matrix(node.inputs[0], "transA"), matrix(node.inputs[1], "transB")
    result, bias = scaled(build("MatMul", left, right), "alpha"), operand(node, 2)
    return result if bias is None else build("Add", result, scaled(bias, "beta"))
