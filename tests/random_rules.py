"""The rules by which a random graph grows. Each proposes nodes that read the value `x`.

Where a rule avoids valid nodes, it is because onnxruntime departs from ONNX there.
"""

import numpy as np
from onnx import TensorProto, helper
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
    """A vector of one small integer that hangs on sizes, in the ways that exporters write."""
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
    """A vector that is constant, given as an input, or has an entry that hangs on sizes."""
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


@rule(6)
def reduce(g, x):
    exact = ("Sum", "Sum", "Max", "Min", "L1", "SumSquare")
    name = g.pick(*exact, *("Mean", "Mean", "L2", "LogSumExp") * real(x))
    only(filled(x) and x.dtype.itemsize > 1)
    axes, keep = g.pick(None, *[g.axes(x.rank)] * 4), g.between(0, 1)
    y = g.add(f"Reduce{name}", x, axes=axes, keepdims=keep, rounds=name not in exact)
    return g.add(g.pick("Sub", "Mul"), x, y) if keep and g.chance(0.5) else y


@rule(2)
def order(g, x):
    only(x.exact)
    axis = g.axis(x.rank)
    if g.chance(0.5):
        only(filled(x))
        last, keep = g.pick(None, 1), g.between(0, 1)
        return g.add(
            g.pick("ArgMax", "ArgMin"), x, axis=axis, keepdims=keep, select_last_index=last
        )
    count = g.add("Min", length(g, x, axis), [3]) if g.chance(0.5) else [1]
    return g.add("TopK", x, count, axis=axis, largest=g.pick(None, 0), outputs=2)


@rule(2)
def count(g, x):
    only(x.exact and x.rank)
    if g.chance(0.2):
        only(filled(x))
        return g.add("Unique", x, axis=g.pick(None, 0), sorted=g.between(0, 1), outputs=4)
    if g.chance(0.4):
        axis = g.axis(x.rank)
        flags = g.add("Slice", g.input([x.sizes[axis]], bool), [0], length(g, x, axis))
        return g.add("Compress", x, flags, axis=axis)
    places = g.add("NonZero", x)
    return g.add("GatherND", x, g.add("Transpose", places)) if g.chance(0.6) else places


@rule(2)
def along(g, x):
    axis = g.axis(x.rank)
    if g.chance(0.4):
        return g.add("Trilu", x, np.array(g.between(-2, 2)), upper=g.between(0, 1))
    return g.add("CumSum", x, np.array(axis), exclusive=g.between(0, 1), reverse=g.between(0, 1))


@rule(4)
def normalize(g, x):
    only(real(x) and filled(x))
    axis = g.axis(x.rank)
    if g.chance(0.5):
        only(max(np.abs(array).max() for array in x.arrays) < 64 or x.exact)
        return g.add(g.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=axis, rounds=True)
    name = g.pick("Layer", "Instance", "Batch") + "Normalization"
    only(x.exact and max(np.abs(array).max() for array in x.arrays) < 16)
    if name.startswith("Layer"):
        scale, bias = (g.weights([x.fixed(-1)], x.dtype) for _ in range(2))
        return g.add(name, x, scale, bias, epsilon=0.1, rounds=True)
    count = 4 if name.startswith("Batch") else 2
    parameters = [g.weights([x.fixed(1)], x.dtype, low=1) for _ in range(count)]
    return g.add(name, x, *parameters, epsilon=0.1, rounds=True)


@rule(5)
def multiply(g, x):
    only(x.rank and filled(x))
    if g.chance(0.5):
        w = g.weights([x.fixed(-1), g.pick(1, 3, 8, 17, 40)], x.dtype)
    else:
        batch = [g.pick(size, (1,) * RUNS) for size in x.sizes[g.between(0, x.rank) : -2]]
        w = g.input([*batch, x.sizes[-1], g.size()], x.dtype)
    if g.chance(0.15):
        return g.add("Einsum", x, x, equation=g.pick("...ij,...kj->...ik", "...ij,...ij->...j"))
    if x.rank == w.rank == 2 and g.chance(0.5):
        return g.add("Gemm", g.add("Transpose", x), w, g.weights([1], x.dtype), transA=1, alpha=0.5)
    return g.add("MatMul", x, w)


def window(g, x):
    only(3 <= x.rank <= 5 and real(x) and all(min(size) for size in x.sizes[1:]))
    rank = x.rank - 2
    kernel = g.pick([1] * rank, [3] * rank, [3] * rank, g.several(rank, 1, 4))
    pads = [g.pick(size // 2, g.between(0, size - 1)) for size in kernel * 2]
    strides = g.pick([1] * rank, [1] * rank, [2] * rank, g.several(rank, 1, 3))
    if g.chance(0.15) and all(np.greater_equal(kernel, strides)):
        same = g.pick("SAME_UPPER", "SAME_LOWER")
        return {"kernel_shape": kernel, "strides": strides, "auto_pad": same}
    dilations = g.several(rank, 1, 2) if g.chance(0.2) else None
    for a, size in enumerate(x.sizes[2:]):
        span = (kernel[a] - 1) * (dilations[a] if dilations else 1) + 1
        only(min(size) + pads[a] + pads[rank + a] >= span and (not dilations or min(size) > 1))
    return {"kernel_shape": kernel, "strides": strides, "pads": pads, "dilations": dilations}


@rule(10)
def convolve(g, x):
    geometry, channels = window(g, x), x.fixed(1)
    group = g.pick(1, g.pick(*[n for n in range(1, channels + 1) if channels % n == 0]), channels)
    width = g.pick(1, 1, 2) if group > 2 else g.pick(1, 3, 8, 16, 20)
    bias = [g.weights([group * width], x.dtype)] * g.between(0, 1)
    if g.chance(0.25):
        w = g.weights([channels, width, *geometry["kernel_shape"]], x.dtype)
        return g.add("ConvTranspose", x, w, *bias, group=group, rounds=True, **geometry)
    w = g.weights([group * width, channels // group, *geometry["kernel_shape"]], x.dtype)
    return g.add("Conv", x, w, *bias, group=group, rounds=True, **geometry)


@rule(5)
def pool(g, x):
    geometry = window(g, x)
    if g.chance(0.2):
        return g.add(g.pick("GlobalAveragePool", "GlobalMaxPool"), x, rounds=True)
    ceil = g.pick(None, None, 1) if "pads" in geometry else None
    if g.chance(0.5):
        outputs = 1 + (x.exact and g.chance(0.2))
        return g.add("MaxPool", x, ceil_mode=ceil, outputs=outputs, **geometry)
    padding = int(g.chance(0.5) and not ceil)
    return g.add(
        "AveragePool", x, ceil_mode=ceil, count_include_pad=padding, rounds=True, **geometry
    )


@rule(4)
def resize(g, x):
    only(x.rank == 4 and x.dtype == np.float32 and filled(x))
    mode = g.pick("nearest", "nearest", "linear", "linear", "cubic")
    scales = np.float32([1, 1, *(g.pick(0.5, 0.6, 1, 1.5, 2, 2, 3) for _ in range(2))])
    if g.opset < 11:
        only(mode != "cubic")
        name = "Upsample" if g.opset < 10 else "Resize"
        return g.add(name, x, scales=scales, mode=mode, rounds=True)
    target = {"scales": scales}
    if g.chance(0.4):
        sizes = [length(g, x, 0), length(g, x, 1), g.pick([5], formula(g, x)), [g.between(1, 9)]]
        target = {"scales": scales[:0] if g.opset < 13 else None}
        target["sizes"] = g.add("Concat", *sizes, axis=0)
    transform = g.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    y = g.add(
        "Resize",
        x,
        roi=scales[:0] if g.opset < 13 else None,
        mode=mode,
        coordinate_transformation_mode=transform,
        nearest_mode=g.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        rounds=mode != "nearest",
        **target,
    )
    # onnxruntime copies a tensor whose sizes stay the same, whatever the scales.
    only(filled(y) and all(a.shape != b.shape for a, b in zip(x.arrays, y.arrays)))
    return y


@rule()
def blocks(g, x):
    if g.chance(0.5):
        return g.add("SpaceToDepth", x, blocksize=2)
    return g.add("DepthToSpace", x, blocksize=2, mode=g.pick(None, "CRD"))


@rule(2)
def create(g, x):
    if g.chance(0.4):
        ones = helper.make_tensor("", helper.np_dtype_to_tensor_dtype(x.dtype), [1], [1])
        return g.add("Add", x, g.add("ConstantOfShape", g.add("Shape", x), value=ones))
    end = g.add("Squeeze", formula(g, x), axes=[0])
    steps = g.add("Range", np.array(g.between(-1, 2)), end, np.array(g.pick(1, 1, 2, -1)))
    return g.add("Gather", x, steps, axis=g.axis(x.rank)) if filled(x) and g.chance(0.5) else steps


@rule(2)
def quantize(g, x):
    only(x.exact and x.dtype == np.float32)
    kind = g.pick(np.int8, np.uint8)
    scale, zero = np.float32(g.pick(0.5, 1 / 64)), np.array(g.between(0, 9), kind)
    steps = g.add("QuantizeLinear", x, scale, zero)
    if g.chance(0.4) and filled(x):
        w = g.weights([x.fixed(-1), g.between(1, 20)], np.int8)
        return g.add("MatMulInteger", steps, w, zero)
    return g.add("DequantizeLinear", steps, scale, zero)


@rule()
def recur(g, x):
    only(x.rank == 3 and x.dtype == np.float32 and filled(x) and x.exact)
    name, gates = g.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, width = g.pick("forward", "reverse", "bidirectional"), g.between(1, 5)
    ways = 1 + (direction == "bidirectional")
    w, r = (
        g.constant(g.data([ways, gates * width, depth], x.dtype) / 8)
        for depth in (x.fixed(2), width)
    )
    lengths = [g.data([b], np.int32, 1, t) for t, b in zip(*x.sizes[:2])]
    return g.add(
        name,
        *(x, w, r, g.weights([ways, 2 * gates * width], x.dtype)),
        sequence_lens=g.given(lengths) if g.chance(0.5) else None,
        linear_before_reset=g.between(0, 1) if name == "GRU" else None,
        direction=direction,
        hidden_size=width,
        outputs=2,
        rounds=True,
    )


def inner(g, x, inputs=(), before=(), copies=1):
    """A subgraph grown from `x`, and its result, which follows the outputs `before`."""
    outer, g.nodes, pool = g.nodes, [], list(g.pool)
    try:
        y = g.grow(_PLAIN, x, g.between(1, 2))
        outputs = [g.add("Identity", value) for value in (*before, *[y] * copies)]
        declared = ([value.declared() for value in group] for group in (inputs, outputs))
        return helper.make_graph(g.nodes, "inner", *declared), y
    finally:
        g.nodes, g.pool = outer, pool


@rule(3)
def branch(g, x):
    if g.chance(0.5):
        condition = g.given([np.array(run % 2 == 0) for run in range(RUNS)])
    else:
        condition = g.add("Less", formula(g, x), [g.between(1, 8)])
    (first, one), (second, other) = inner(g, x), inner(g, x)
    only((one.rank, one.dtype) == (other.rank, other.dtype))
    rounds = not (one.exact and other.exact)
    return g.add("If", condition, then_branch=first, else_branch=second, rounds=rounds)


@rule(3)
def loop(g, x):
    only(x.exact and filled(x))
    trip, going = (g.value([np.array(start)] * RUNS) for start in (0, True))
    state, stacks = g.value(x.arrays), g.between(0, 1)
    body, y = inner(g, state, [trip, going, state], [going], 1 + stacks)
    only(y.exact and (y.rank, y.dtype) == (x.rank, x.dtype) and filled(y))
    only(not stacks or y.sizes == x.sizes)  # onnxruntime stacks any rows of equal bytes
    for value in body.input[:2]:
        value.type.tensor_type.shape.SetInParent()
    trips = g.given([np.array(g.between(stacks, 3)) for _ in range(RUNS)])
    trips = g.pick(trips, np.array(2))
    results = g.add("Loop", trips, np.array(True), x, body=body, outputs=1 + stacks)
    only(all(result.exact and filled(result) for result in (results if stacks else [results])))
    return results


_PLAIN = [each for each in RULES if each not in (branch, loop, recur)]
