"""Random graphs in which an error in the last bit changes a result by a whole step.

Their results must equal onnxruntime's exactly. Some do arithmetic that involves no rounding. In the
others a rounded tensor has several readers, which must all see the same value.
"""

import numpy as np
from onnx import TensorProto, helper
from random_graphs import RUNS, Graph, Rejected
from random_rules import only, scalar


def _cast(g, x, dtype):
    return g.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _image_sizes(g):
    """Enough channels and pixels for Winograd's kernel to be a candidate."""
    sides = [g.pick((g.between(20, 32),) * RUNS, g.several(RUNS, 20, 32)) for _ in range(2)]
    return [(1,) * RUNS, (g.pick(8, 16, 24),) * RUNS, *sides]


def _whole_numbers(g, sizes):
    """Floats that hold a mask or small integers."""
    match g.pick("mask", "bool", "integers", "floor", "input"):
        case "mask":
            x = g.add("Greater", g.input(sizes, np.float32), np.float32(0))
        case "bool":
            x = g.input(sizes, bool)
        case "integers":
            x = g.input(sizes, g.pick(np.int32, np.uint8, np.int64))
        case "floor":
            return g.add("Floor", g.input(sizes, np.float32))
        case _:
            return g.given([g.data(shape, int).astype(np.float32) for shape in zip(*sizes)])
    return _cast(g, x, np.float32)


def _product(g, x, weights):
    """A Conv or a MatMul, perhaps with a bias. `weights` makes a constant of a given shape."""
    width, channels = g.pick(8, 16, 24), x.fixed(1)
    if x.rank == 2:
        y = g.add("MatMul", x, weights([channels, width]))
        return g.add("Add", y, weights([width])) if g.chance(0.3) else y
    size, group = g.pick(1, 3, 3, 3, 5), g.pick(1, 1, 1, channels)
    width = width if group == 1 else channels
    bias = [weights([width])] if g.chance(0.3) else []
    w = weights([width, channels // group, size, size])
    return g.add("Conv", x, w, *bias, pads=[size // 2] * 4, group=group)


def _layer_sizes(g):
    return _image_sizes(g) if g.chance(0.6) else [g.size(), (g.pick(8, 17, 64),) * RUNS]


def exact_arithmetic(g):
    """Sums of integers, scaled so that many results fall right on the edge of a step."""
    low, high = g.pick((1, 1), (0, 1), (-1, 1), (-3, 3))
    x = _whole_numbers(g, _layer_sizes(g))
    y = _product(g, x, lambda shape: g.data(shape, int, low, high).astype(np.float32))
    if g.chance(0.7):
        y = g.add("Div", y, np.float32(g.pick(3, 5, 6, 7, 9, 10, 49)))
    if g.chance(0.4):
        # Powers of other numbers are rounded, and no two libraries need round them alike.
        whole = y if not (np.concatenate(y.arrays, None) % 1).any() else g.add("Floor", y)
        root = g.chance(0.4)
        y = g.add("Pow", g.add("Abs", whole), np.float32(0.5 if root else g.pick(2, 3)))
    edges = np.unique(np.round(np.concatenate(y.arrays, None)))
    only(edges.size)
    edge = np.float32(g.pick(*edges))
    match step := g.pick("Equal", "GreaterOrEqual", "Less", "Floor", "Ceil", "Sign", "Cast"):
        case "Floor" | "Ceil":
            return g.add(step, y)
        case "Sign":
            return g.add(step, g.add("Sub", y, edge))
        case "Cast":
            return g.add(step, y, to=g.pick(TensorProto.INT32, TensorProto.INT64))
    return g.add(step, y, edge)


def _rounded(g):
    """A tensor whose last bits depend on how it is computed."""
    dtype, sizes = g.pick(np.float32, np.float32, np.float16), _layer_sizes(g)

    def normal(shape):
        return g.numbers.standard_normal(shape).astype(dtype)

    only(all(map(min, sizes)))
    h = g.given([normal(shape) for shape in zip(*sizes)])
    for _ in range(g.pick(1, 1, 2)):
        shape = g.pick([], [h.fixed(1), *[1] * (h.rank - 2)])
        match g.pick("product", "scale", "scale", "affine", "activation", "activation"):
            case "product":
                h = _product(g, h, lambda shape: normal(shape) / dtype(8))
            case "scale":
                h = g.add("Mul", h, g.pick(h, normal(shape)))
            case "affine":
                scaled = g.add(g.pick("Mul", "Div"), h, normal(shape) + dtype(4))
                h = g.add("Add", scaled, normal(shape))
            case _:
                h = g.add(g.pick("LeakyRelu", "HardSwish", "Sigmoid", "Tanh", "Elu", "Sin"), h)
    return h


def one_value(g):
    """Two readers of a tensor are compared, so the result is the same however that was rounded."""
    h = _rounded(g)
    axis, extreme = g.axis(h.rank), g.pick("Max", "Min")
    best = g.add(f"Reduce{extreme}", h, axes=[axis])
    match g.pick("difference", "difference", "equal", "argument", "element", "pool"):
        case "difference":
            return g.add(f"Reduce{extreme}", g.add("Sub", h, best), axes=[axis])
        case "equal":
            matches = g.add("Equal", h, best)
        case "argument":
            place = g.add(f"Arg{extreme}", h, axis=axis)
            return g.add("Equal", g.add("GatherElements", h, place, axis=axis), best)
        case "element":
            matches = g.add("Equal", h, g.add("Gather", h, [-1], axis=axis))
        case _:
            axis, pooled = None, g.add("MaxPool", h, kernel_shape=[3, 3], pads=[1] * 4)
            matches = g.add("Equal", h, pooled)
    found = g.add("Where", matches, scalar(h, 1), scalar(h, 0))
    return g.add("ReduceMax", found, axes=[2, 3] if axis is None else [axis])


def graph_of(seed, opset):
    graph = Graph(seed, opset)
    while not graph.pool:
        try:
            graph.pool.append((exact_arithmetic, one_value)[seed % 2](graph))
        except Rejected:
            continue
    graph.pool[0].exact = True
    graph.finish()
    return graph
