"""More rules for random graphs: reductions, the layers of networks, and control flow."""

import numpy as np
from onnx import TensorProto, helper
from random_graphs import RUNS
from random_rules import RULES, filled, formula, length, only, real, rule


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


@rule(2)
def block(g, x):
    """Layers wide enough for the kernels, joined as networks join them."""
    only(x.rank == 4 and x.dtype == np.float32 and filled(x))

    def layer(x, width, size, group=1):
        w = g.constant(g.data([width, x.fixed(1) // group, size, size], x.dtype) / 8)
        y = g.add("Conv", x, w, pads=[size // 2] * 4, group=group, rounds=True)
        return g.add("Mul", y, g.add("Sigmoid", y)) if g.chance(0.5) else g.add("Relu", y)

    width = g.pick(12, 16, 24, 34)
    wide = layer(x, width, g.pick(1, 3))
    if g.chance(0.5):
        return g.add("Add", wide, layer(wide, width, g.pick(1, 3, 5), g.pick(1, 2, width)))
    left, right = g.add("Split", wide, axis=1, split=[width // 2] * 2, outputs=2)
    return g.add("Concat", left, right, layer(right, g.pick(8, 17), 3), axis=1)


@rule(2)
def sample(g, x):
    only(x.rank == 4 and x.dtype == np.float32 and filled(x))
    if g.chance(0.5):
        grid = g.input([x.sizes[0], g.size(), g.size(), (2,) * RUNS], x.dtype, low=-6, high=6)
        padding, corners = g.pick("zeros", "border", "reflection"), g.between(0, 1)
        only(filled(grid) and min(x.sizes[2] + x.sizes[3]) > 1)
        return g.add(
            "GridSample", x, grid, padding_mode=padding, align_corners=corners, rounds=True
        )
    count, sizes = g.size(), {"output_height": g.between(1, 3), "output_width": g.between(1, 3)}
    boxes = g.given([np.sort(g.data([n, 4], x.dtype, 0, 40)) for n in count])
    images = g.given([g.data([n], np.int64, 0, b - 1) for n, b in zip(count, x.sizes[0])])
    return g.add("RoiAlign", x, boxes, images, sampling_ratio=g.pick(0, 2), rounds=True, **sizes)


@rule()
def suppress(g, x):
    only(x.rank == 3 and x.exact and x.dtype == np.float32 and filled(x))
    corners = [g.data([b, n, 2, 2], x.dtype, 1, 9).cumsum(2) for b, _, n in zip(*x.sizes)]
    boxes = g.given([array.reshape(len(array), -1, 4) for array in corners])
    limits = [g.between(1, 6)], np.float32([0.3]), np.float32([g.pick(-9, 0, 1.8)])
    return g.add("NonMaxSuppression", boxes, x, *limits)


@rule(3)
def rare(g, x):
    only(x.exact and x.dtype == np.float32 and filled(x))
    axis = g.axis(x.rank)
    match g.between(0, 6):
        case 0:
            return g.add("Hardmax", x, axis=axis)
        case 1:
            return g.add("LRN", x, size=g.pick(1, 3, 5), rounds=True)
        case 2:
            return g.add("LpNormalization", x, axis=axis, p=g.between(1, 2), rounds=True)
        case 3:
            only(x.rank < 4)
            return g.add("DFT", g.add("Unsqueeze", x, axes=[0, -1]), axis=1, rounds=True)
        case 4:
            classes = g.add("Cast", g.add("Abs", x), to=TensorProto.INT64)
            return g.add("OneHot", classes, np.array(3), np.float32([0.5, 2]), axis=axis)
        case 5:
            half = g.add("Transpose", g.add("Cast", x, to=TensorProto.FLOAT16))
            only(all((a == b.T).all() for a, b in zip(x.arrays, half.arrays)))
            return g.add("Cast", half, to=TensorProto.FLOAT)
    only(x.rank > 1)
    lengths = [g.data([b], np.int64, 1, t) for t, b in zip(*x.sizes[:2])]
    return g.add("ReverseSequence", x, g.given(lengths))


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
