"""The rules by which a random graph grows. Each proposes nodes that read the value `x`.

Where a rule avoids valid nodes, it is because onnxruntime departs from ONNX there.
"""

import numpy as np
from onnx import TensorProto
from random_graphs import RUNS, Rejected, Value

RULES = []
_FAR = 2**63 - 1


def rule(weight=1):
    def register(function):
        RULES.extend([function] * weight)
        return function

    return register


def only(condition):
    if not condition:
        raise Rejected


def filled(x):
    return all(array.size for array in x.arrays)


def real(x):
    return x.dtype.kind == "f"


def scalar(x, value):
    return np.array(value, x.dtype)


def length(g, x, axis=None):
    """The size of one axis as a vector, worked out in the graph."""
    axis = g.axis(x.rank) if axis is None else axis
    return g.add("Gather", g.add("Shape", x), [axis % x.rank])


def formula(g, x):
    """A vector of one small integer that depends on sizes, in the ways that exporters write."""
    size = length(g, x)
    for _ in range(g.between(0, 2)):
        if g.chance(0.25):
            number = np.float32(g.pick(0.5, 0.7, 1.5, 2, 3))
            scaled = g.add(g.pick("Mul", "Div"), g.add("Cast", size, to=1), number)
            size = g.add("Cast", g.add(g.pick("Floor", "Ceil", "Identity"), scaled), to=7)
            size.exact = True
        elif g.chance(0.3):
            size = g.add(g.pick("Add", "Sub", "Min", "Max"), size, length(g, g.pick(*g.pool)))
        else:
            size = g.add(g.pick("Add", "Sub", "Mul", "Div", "Mod"), size, [g.pick(-2, 1, 2, 3)])
    return size


def integers(g, x, values):
    """A vector that is constant, given as an input, or has an entry that depends on sizes."""
    if g.chance(0.6) or not values:
        return values
    if g.chance(0.25):
        return g.given([np.array(values)] * RUNS)
    parts = [[value] for value in values]
    parts[g.between(0, len(parts) - 1)] = formula(g, x)
    return g.add("Concat", *parts, axis=0)


@rule(3)
def smooth(g, x):
    name = g.pick(
        *("Sigmoid", "Tanh", "Erf", "Softplus", "Softsign", "Elu", "Selu", "HardSigmoid"),
        *("HardSwish", "Mish", "Gelu", "Celu", "LeakyRelu", "Atan", "Asinh"),
    )
    only(real(x))
    return g.add(name, x, rounds=True)


@rule(2)
def steep(g, x):
    only(x.exact and real(x))
    name = g.pick("Exp", "Log", "Sqrt", "Reciprocal", "Sin", "Cos", "Pow")
    if name in ("Log", "Sqrt", "Reciprocal", "Pow"):
        x = g.add("Add", g.add("Abs", x), scalar(x, 0.5))
    exponent = [scalar(x, g.pick(-1, 0.5, 1.5, 2, 3))] * (name == "Pow")
    return g.add(name, x, *exponent, rounds=True)


@rule(3)
def unary(g, x):
    steps = ("Floor", "Ceil", "Round", "Sign", "ThresholdedRelu", "Not", "BitwiseNot", "Shrink")
    return g.add(g.pick("Relu", "Relu", "Abs", "Neg", "Identity", *steps * x.exact), x)


@rule(8)
def binary(g, x):
    name = g.pick("Add", "Add", "Sub", "Mul", "Mul", "Min", "Max", "Sum", "PRelu", "BitwiseXor")
    if name == "PRelu":
        only(x.rank)
        return g.add(name, x, g.weights([x.fixed(-1)], x.dtype))
    return g.add(name, *[x, g.partner(x)][:: g.pick(1, -1)])


@rule(2)
def divide(g, x):
    only(x.exact and x.dtype != bool)
    divisor = g.partner(x, low=1, high=5)
    only(all(array.all() for array in divisor.arrays))
    divisor = g.add("Neg", divisor) if g.chance(0.3) else divisor
    if g.chance(0.5):
        return g.add("Div", x, divisor, rounds=real(x))
    return g.add("Mod", x, divisor, fmod=int(real(x) or g.chance(0.5)))


@rule(3)
def compare(g, x):
    other = g.partner(x)
    only(x.exact and other.exact)
    names = ("And", "Or", "Xor") if x.dtype == bool else ("Less", "GreaterOrEqual", "Equal")
    mask = g.add(g.pick(*names), x, other)
    return g.add("Where", mask, x, g.partner(x)) if g.chance(0.6) else mask


@rule(3)
def cast(g, x):
    only(x.exact)
    name = g.pick("FLOAT", "FLOAT", "FLOAT", "DOUBLE", "INT64", "INT32", "BOOL", "INT8", "UINT8")
    if real(x) and name.endswith("8"):  # out of range, the result is undefined
        x = g.add("Cast", x, to=TensorProto.INT32)
    return g.add("Cast", x, to=getattr(TensorProto, name))


@rule()
def clip(g, x):
    low, high = (g.pick(None, scalar(x, limit)) for limit in (1, 2))
    only(g.opset >= 11)
    return g.add("Clip", x, min=low, max=high)


@rule(4)
def transpose(g, x):
    return g.add("Transpose", x, perm=g.random.sample(range(x.rank), x.rank))


@rule(5)
def reshape(g, x):
    keep = g.between(0, x.rank)
    shape = [0] * keep + g.pick([-1], [-1], [-1, 1], [2, -1], [-1, 2], [-1, 3], [1, -1, 4])
    if g.chance(0.4) and x.rank > 1:
        sizes = [length(g, x, axis) for axis in range(x.rank)]
        g.random.shuffle(sizes)
        if g.chance(0.6):
            sizes[:2] = [g.pick([-1], g.add("Mul", *sizes[:2]))]
        zero = None if filled(x) else 1  # or else each empty size would call for another build
        only(filled(x) or all(isinstance(size, Value) for size in sizes))
        return g.add("Reshape", x, g.add("Concat", *sizes, axis=0), allowzero=zero)
    only(filled(x))
    return g.add("Reshape", x, shape)


@rule(2)
def squeeze(g, x):
    if g.chance(0.3):
        return g.add("Flatten", x, axis=g.between(0, x.rank))
    ones = [axis for axis, size in enumerate(x.sizes) if set(size) == {1}]
    if ones and g.chance(0.7):
        return g.add("Squeeze", x, axes=[g.pick(*ones)])
    return g.add("Unsqueeze", x, axes=[g.axis(x.rank + 1)])


@rule(5)
def slice_(g, x):
    axes = g.axes(x.rank)[:2]
    steps = [g.pick(1, 1, 1, 2, 3, -1, -2) for _ in axes]
    starts = [g.pick(0, 1, 2, -3, -50) if step > 0 else g.pick(-1, -2, 4, 50) for step in steps]
    ends = [g.pick(_FAR, _FAR, -1, 5, 20) if step > 0 else g.pick(-_FAR, 0, -5) for step in steps]
    steps = None if set(steps) == {1} else steps
    limits = {"starts": integers(g, x, starts), "ends": integers(g, x, ends)}
    return g.add("Slice", x, axes=axes, steps=steps, **limits)


@rule(5)
def concat(g, x):
    axis, parts = g.axis(x.rank), [x]
    for _ in range(g.between(1, 2)):
        sizes = x.sizes
        sizes[axis] = g.size()
        other = g.input(sizes, x.dtype) if g.chance(0.4) else g.pick(x, *g.pool)
        others = [size for a, size in enumerate(other.sizes) if a != axis % x.rank]
        only(others == [size for a, size in enumerate(sizes) if a != axis % x.rank])
        parts.append(g.add("Neg", other) if g.chance(0.3) else other)
    g.random.shuffle(parts)
    return g.add("Concat", *parts, axis=axis)


@rule(3)
def join_twins(g, x):
    """Inputs with free sizes of their own take one path each, and meet in any order.

    Each meeting equates formulas of two inputs' sizes, and a later one may equate the sizes.
    """
    only(x.rank > 1 and filled(x) and x.dtype != bool)
    axis, across = g.random.sample(range(x.rank), 2)
    twins = [x, *(g.input(x.sizes, x.dtype) for _ in range(g.between(1, 2)))]
    results = []
    for _ in range(g.between(1, 2)):
        start, step = g.between(0, 1), g.pick(None, 2)
        limits = {"starts": [start], "ends": [_FAR], "axes": [axis], "steps": step and [step]}
        paths = [
            lambda twin: twin,
            lambda twin: g.add("Concat", twin, x, axis=axis),
            lambda twin: g.add("Concat", twin, twin, axis=axis),
            lambda twin, limits=limits: g.add("Slice", twin, **limits),
        ]
        parts = list(map(g.pick(*paths), twins))
        g.random.shuffle(parts)
        results.append(g.add("Concat", *parts, axis=across))
    return results


@rule(2)
def split(g, x):
    axis = g.axis(x.rank)
    if g.chance(0.5):
        return g.add("Split", x, axis=axis, num_outputs=2 if g.opset >= 18 else None, outputs=2)
    sizes = g.add("Concat", [1], g.add("Sub", length(g, x, axis), [1]), axis=0)
    return g.add("Split", x, axis=axis, split=sizes, outputs=2)


@rule(3)
def pad(g, x):
    mode = g.pick("constant", "constant", "edge", "reflect", *["wrap"] * (g.opset >= 19))
    pads = [g.pick(0, 0, 0, 1, 2, -(mode != "wrap")) for _ in range(2 * x.rank)]
    only(
        filled(x)
        and all(min(size) > 1 or min(pads[a :: x.rank]) >= 0 for a, size in enumerate(x.sizes))
    )
    if mode != "constant":
        return g.add("Pad", x, pads=pads, mode=mode)
    filler = g.pick(None, scalar(x, 1))
    return g.add("Pad", x, pads=integers(g, x, pads), constant_value=filler)


@rule(2)
def repeat(g, x):
    if g.chance(0.5):
        only(x.rank)
        return g.add("Tile", x, integers(g, x, [g.pick(1, 1, 2, 3) for _ in range(x.rank)]))
    if g.chance(0.5):
        return g.add("Expand", x, g.add("Shape", g.partner(x)))
    return g.add("Expand", x, integers(g, x, [g.between(1, 3)] + [1] * x.rank))


def indices(g, limits, sizes, dtype=np.int64):
    """Positions on an axis of the sizes `limits`, as an input of the given sizes."""
    only(min(limits) > 0)
    shapes = [[size[run] for size in sizes] for run in range(RUNS)]
    lows = [-limit * (g.opset >= 11) for limit in limits]
    return g.given([g.data(s, dtype, low, n - 1) for s, low, n in zip(shapes, lows, limits)])


@rule(4)
def gather(g, x):
    axis = g.axis(x.rank)
    limits, rank = x.sizes[axis], g.between(0, 2)
    if g.chance(0.3):
        sizes = x.sizes
        sizes[axis] = g.size()
        return g.add("GatherElements", x, indices(g, limits, sizes), axis=axis)
    if g.chance(0.2):
        return g.add("GatherND", x, indices(g, x.sizes[0], [g.size(), (1,) * RUNS]))
    if g.chance(0.4):
        only(min(limits))
        places = g.weights(g.several(rank, 1, 3), np.int64, low=-1, high=min(limits) - 1)
    else:
        places = indices(g, limits, [g.size() for _ in range(rank)], g.pick(np.int32, np.int64))
    return g.add("Gather", x, places, axis=axis)


@rule(2)
def scatter(g, x):
    axis, reduction = g.axis(x.rank), g.pick(None, "add", "mul", "max", "min")
    sizes = x.sizes
    count = g.size() if reduction in ("add", "max", "min") else (1,) * RUNS
    if g.chance(0.5):
        places = indices(g, sizes[0], [count, (1,) * RUNS])
        updates = g.input([count, *sizes[1:]], x.dtype)
        return g.add("ScatterND", x, places, updates, reduction=reduction)
    sizes[axis] = count
    places, updates = indices(g, x.sizes[axis], sizes), g.input(sizes, x.dtype)
    return g.add("ScatterElements", x, places, updates, axis=axis, reduction=reduction)
