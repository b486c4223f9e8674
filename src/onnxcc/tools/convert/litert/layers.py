"""Rules for operators that LiteRT has built in. Where one returns None, the definition is used."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from onnxcc.base.dtypes import FLOAT32, FLOATS, INT32, Array
from onnxcc.frontend.ops.windows import windows
from onnxcc.loops import Tensor, Window, normalize_axis
from onnxcc.loops.evaluate import evaluate
from onnxcc.loops.scalar import from_dim
from onnxcc.loops.scope import Scope
from onnxcc.tools.convert.litert import arrays, peephole, products
from onnxcc.tools.convert.litert.arithmetic import apply
from onnxcc.tools.convert.litert.calls import Call
from onnxcc.tools.convert.litert.labeled import Label, Labeled, common_axes, in_rows
from onnxcc.tools.convert.litert.network import Node, constant
from onnxcc.tools.convert.litert.values import Results, Rule, Values

_MAX_COPIES = 8  # of an image in one concatenation
_DRIFT = 5e-5  # in pixels: how far LiteRT's rounding may move a sampling point

# alignCorners and halfPixelCenters, by ONNX's coordinate transformation
_BILINEAR = {
    "asymmetric": (False, False),
    "align_corners": (True, False),
    "half_pixel": (False, True),
    "half_pixel_symmetric": (False, True),
    "pytorch_half_pixel": (False, True),
}


def _image_shape(values: Values, x: Tensor) -> tuple[int, ...] | None:
    """The spatial sizes, if `x` is a 1-D or 2-D float image of fixed size."""
    sizes = tuple(
        size for size in map(values.sizes.simplified, x.shape[2:]) if isinstance(size, int)
    )
    return sizes if x.dtype in FLOATS and x.rank - 2 == len(sizes) and x.rank in (3, 4) else None


def _softmax(values: Values, call: Call) -> Results:
    x, extents = call.input, values.extents(call.input)
    axis = normalize_axis(call.attributes["axis"], x.rank)
    along = [axis] if call.since >= 13 else list(range(axis, x.rank))
    if any(values.sizes.simplified(x.shape[a]) != extents[a] for a in along):
        return None
    rows, others = in_rows(values[x], extents, along)
    result = arrays.rowwise("SOFTMAX", rows, beta=1.0)
    shape = (*rows.shape[:-1], *(extents[a] for a in along))
    return [Labeled(arrays.reshape(result, shape), [*others, *along])]


def _pool_windows(values: Values, call: Call) -> list[Window] | None:
    sizes, given = _image_shape(values, call.input), call.attributes
    if sizes is None or len(call.results) > 1 or max(given["dilations"] or [1]) > 1:
        return None
    names = ("strides", "dilations", "pads", "auto_pad", "ceil_mode")
    attributes = {name: given[name] for name in names}
    with Scope().active():
        geometry = windows(sizes, given["kernel_shape"], **attributes, overhang=True)
    short = any(products.number(w.before + w.size + w.after) < w.kernel for w in geometry)
    if short and not given["ceil_mode"]:
        return None  # a window that overhangs the padded map
    return products.in_two_axes(geometry)


def _pooled(op: str, x: Node, geometry: Sequence[Window], filler: float) -> tuple[Node, bool]:
    """A pooling node, and whether it has SAME padding, which its average leaves out."""
    same = products.is_same(geometry)
    options = {
        "padding": "SAME" if same else "VALID",
        "filterHeight": geometry[0].kernel,
        "filterWidth": geometry[1].kernel,
        **products.per_axis_options("stride{}", [window.stride for window in geometry]),
    }
    shape = products.output_shape(x, geometry, x.shape[-1])
    x = x if same else products.valid_part(x, geometry, filler)
    return Node(op, (x,), shape, x.dtype, options), same


def _max_pool(values: Values, call: Call) -> Results:
    if (geometry := _pool_windows(values, call)) is None:
        return None
    x = values.in_layout(call.input, axes := products.channels_last(call.input.rank))
    # More delegates pad with zeros than with other values.
    rectified = any(form.low >= 0 for form in peephole.affine_forms(x))
    filler = 0 if rectified else float(np.finfo(FLOAT32).min)
    return [Labeled(_pooled("MAX_POOL_2D", x, geometry, filler)[0], axes)]


def _average_pool(values: Values, call: Call) -> Results:
    if (geometry := _pool_windows(values, call)) is None:
        return None
    x = values.in_layout(call.input, axes := products.channels_last(call.input.rank))
    result, same = _pooled("AVERAGE_POOL_2D", x, geometry, 0)

    def correction(window: Window) -> Array:
        def counts(padding: bool) -> Array:
            outputs = range(products.number(window.count))
            return np.array([window.taps(i, padding)[1] for i in outputs])

        used = counts(False) if same else window.kernel
        return np.asarray(used / counts(bool(call.attributes["count_include_pad"])))

    factors = reduce(np.multiply.outer, map(correction, geometry))[None, :, :, None]
    if (factors != 1).any():
        result = apply("mul", result, constant(factors, FLOAT32))
    return [Labeled(result, axes)]


def _conv_transpose(values: Values, call: Call) -> Results:
    x, weights, bias = call.inputs
    given, sizes = call.attributes, _image_shape(values, call.result)
    plain = given["auto_pad"] in ("", "NOTSET") and not given["output_shape"]
    if sizes is None or not plain or given["group"] > 1 or max(given["dilations"] or [1]) > 1:
        return None
    axes, spare = products.channels_last(x.rank), 4 - x.rank
    starts = [0] * spare + list(given["pads"] or [0, 0])[: x.rank - 2]
    strides = [1] * spare + list(given["strides"] or [1] * (x.rank - 2))
    filters = values.in_layout(weights, products.channels_last(x.rank, 1, 0))
    whole = products.conv_transpose(values.in_layout(x, axes), filters, strides)
    taken = {a: range(s, s + n) for a, s, n in zip((1, 2), starts, (*[1] * spare, *sizes))}
    beyond = {a: (0, max(run.stop - whole.shape[a], 0)) for a, run in taken.items()}
    whole = arrays.pad(whole, beyond)
    whole = whole if bias is None else apply("add", whole, values.in_layout(bias))
    return [Labeled(arrays.sliced(whole, taken), axes)]


def _resized(op: str, image: Node, sizes: Sequence[int], corners: bool, centres: bool) -> Node:
    sizes = (*[1] * (2 - len(sizes)), *sizes)
    shape = (image.shape[0], *sizes, image.shape[3])
    options = {"alignCorners": corners, "halfPixelCenters": centres}
    return Node(op, (image, constant(sizes)), shape, image.dtype, options)


def _coordinates(new: int, centres: bool) -> Array:
    return np.asarray(np.arange(new) + centres / 2, FLOAT32)


def _nearest_picks(old: int, new: int, centres: bool) -> Array:
    """The positions that LiteRT's nearest-neighbour resize reads along one axis."""
    places = np.floor(_coordinates(new, centres) * np.float32(old / new))
    return np.asarray(places.clip(0, old - 1), INT32)


def _nearest(call: Call, image: Node, olds: Sequence[int], news: Sequence[int]) -> Node | None:
    """A nearest-neighbour resize, if LiteRT picks the same pixels as the definition."""
    result = call.result
    if result.body is None or result.body.op != "load" or result.body.detail is not call.input:
        return None
    tables = [
        evaluate(from_dim(result.body.dims[axis]), [result.index[axis]], [new])
        for axis, new in enumerate(news, 2)
    ]
    factors = [new // old for old, new in zip(olds, news)]
    repeats = (np.arange(old).repeat(factor) for old, factor in zip(olds, factors))
    if max(factors) <= _MAX_COPIES and all(map(np.array_equal, repeats, tables)):
        # XNNPACK and the GPU delegate's list lack this resize, and all delegates concatenate.
        (batch, height, width, channels), (down, across) = image.shape, [1, *factors][-2:]
        copies = arrays.concatenate([arrays.concatenate([image] * across, 3)] * down, 2)
        return arrays.reshape(copies, (batch, height * down, width * across, channels))
    for centres in (False, True):
        picks = (_nearest_picks(old, new, centres) for old, new in zip(olds, news))
        if all(map(np.array_equal, picks, tables)):
            return _resized("RESIZE_NEAREST_NEIGHBOR", image, news, False, centres)
    return None


def _bilinear(call: Call, image: Node, olds: Sequence[int], news: Sequence[int]) -> Node | None:
    given, scales = call.attributes, call.inputs[2 if call.since >= 11 else 1]
    transform = given.get("coordinate_transformation_mode", "asymmetric")
    stretched = given.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if transform not in _BILINEAR or given.get("antialias") or not stretched:
        return None
    if transform == "pytorch_half_pixel" and 1 in news:
        return None
    corners, centres = _BILINEAR[transform]
    along = (axis % call.input.rank for axis in given.get("axes") or range(call.input.rank))
    by_axis = dict(zip(along, () if scales is None else scales.numpy()))
    for axis, (old, new) in enumerate(zip(olds, news), 2):
        # ONNX divides by a scale, and LiteRT multiplies by the ratio of the sizes.
        places, scale = _coordinates(new, centres), np.float32(by_axis.get(axis, new / old))
        if not corners and np.abs(places / scale - places * np.float32(old / new)).max() > _DRIFT:
            return None
    return _resized("RESIZE_BILINEAR", image, news, corners, centres)


def _resize(values: Values, call: Call) -> Results:
    x, result = call.input, call.result
    method = {"nearest": _nearest, "cubic": None}.get(call.attributes["mode"], _bilinear)
    olds, news = _image_shape(values, x), _image_shape(values, result)
    fixed = all(each is None or each.foldable for each in call.inputs[1:3])
    if not (method and olds and news and fixed) or result.shape != (*x.shape[:2], *news):
        return None
    axes = products.channels_last(x.rank)
    resized = method(call, values.in_layout(x, axes), olds, news)
    return [Labeled(resized, axes)] if resized else None


def _pad(values: Values, call: Call) -> Results:
    x, pads, filler, listed = call.inputs
    mode, shape = call.attributes["mode"], values.shape(x)
    fixed = all(each is None or each.foldable for each in call.inputs[1:])
    if not (fixed and shape) or mode not in ("constant", "reflect"):
        return None
    along = [a % x.rank for a in listed.numpy().tolist()] if listed else range(x.rank)
    amounts: dict[Label, tuple[int, int]] = {
        axis: (before, after)
        for axis, before, after in zip(along, *pads.numpy().reshape(2, -1).tolist())
    }
    most = [np.inf if mode == "constant" else shape[axis] - 1 for axis in along]
    if not all(min(pair) >= 0 and max(pair) <= n for pair, n in zip(amounts.values(), most)):
        return None
    axes = common_axes([values[x]], range(x.rank))
    value = filler.numpy().item() if filler and filler.size != 0 else 0
    by_place = {axes.index(axis): pair for axis, pair in amounts.items()}
    padded = arrays.pad(values.in_layout(x, axes), by_place, value if mode == "constant" else None)
    return [Labeled(padded, axes)]


RULES: dict[str, Rule] = {
    "Softmax": _softmax,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "ConvTranspose": _conv_transpose,
    "Resize": _resize,
    "Upsample": _resize,
    "Pad": _pad,
}
