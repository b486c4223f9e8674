"""Chooses the tensors at which accuracy is evaluated, and measures their signal-to-noise ratio."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxcc.base.arrays import kind_of
from onnxcc.base.dtypes import Array
from onnxcc.frontend.graph.editor import fixed_sizes, tensors_by_name
from onnxcc.tools.quantize.dataflow import downstream, reads
from onnxcc.tools.quantize.layers import LinearLayer, kind

# Any noise may make these select other elements, after which tensors are not comparable.
_SELECTIONS = {"NonMaxSuppression", "TopK", "NonZero", "ArgMax", "ArgMin", "Unique", "Compress"}
_MIN_NOISE = 1e-15  # float32 itself does no better


@dataclass(frozen=True, eq=False)
class OutputPart:
    """A tensor at which accuracy is evaluated, or a slice of one."""

    tensor: str
    index: tuple[slice, ...] = ()

    def __str__(self) -> str:
        spans = (":" if each.stop is None else f"{each.start}:{each.stop}" for each in self.index)
        return f"{self.tensor}[{','.join(spans)}]" if self.index else self.tensor


def after_selections(graph: ir.Graph, layers: Sequence[LinearLayer]) -> set[str]:
    """The tensors that depend on a selection, such as TopK, of some layer's results."""
    noisy = downstream(graph, (layer.product for layer in layers))
    picked = (
        x.name for node in graph.all_nodes() if kind(node) in _SELECTIONS for x in node.outputs
    )
    return downstream(graph, noisy.intersection(picked))


def evaluated_parts(graph: ir.Graph, layers: Sequence[LinearLayer]) -> list[OutputPart]:
    """Each float output. For any other, the last comparable float tensors before it."""
    noisy = downstream(graph, (layer.product for layer in layers))
    unfit = after_selections(graph, layers)
    wanted, judged = set(graph.outputs), []
    for node in reversed(graph):
        for value in (v for v in reversed(node.outputs) if v in wanted and v.name in noisy):
            is_float = value.dtype is None or kind_of(value.dtype.numpy()) == "float"
            is_float &= node.op_type != "ZipMap"
            if is_float and value.name not in unfit:
                judged.append(value)
            else:
                wanted.update(reads(node))
    return [part for value in reversed(judged) for part in _parts(value)]


def _parts(value: ir.Value) -> Iterator[OutputPart]:
    """Split a Concat into its inputs, or a detector's boxes would outweigh its scores."""
    name, node = str(value.name), value.producer()
    order = list(range(len(value.shape or ())))
    if node is not None and kind(node) == "Transpose" and node.inputs[0]:
        order = list(node.attributes.get_ints("perm") or order[::-1])
        node = node.inputs[0].producer()
    if node is None or kind(node) != "Concat" or not order:
        yield OutputPart(name)
        return
    axis, start = node.attributes.get_int("axis", 0) % len(order), 0
    sizes = [each.shape[axis] if each and each.shape else None for each in node.inputs]
    if len(fixed := [size for size in sizes if isinstance(size, int)]) < len(sizes):
        yield OutputPart(name)
        return
    for size in filter(None, fixed):
        yield OutputPart(name, (*[slice(None)] * order.index(axis), slice(start, start + size)))
        start += size


def before_softmax(graph: ir.Graph, parts: Sequence[OutputPart]) -> list[OutputPart]:
    """Replace each Softmax output by its logits, to compare layers on few samples.

    A Softmax hides all noise while one class leads, and then magnifies it at a near tie.
    """
    logits = {
        node.outputs[0].name: str(value.name)
        for node in graph
        if kind(node) == "Softmax" and (value := node.inputs[0])
    }
    return [OutputPart(logits.get(part.tensor, part.tensor), part.index) for part in parts]


def class_axes(graph: ir.Graph, parts: Sequence[OutputPart]) -> dict[str, int]:
    """The judged tensors that look like a classifier's scores, each with its axis of classes.

    Those come from a Softmax, or are one vector for each sample. A vector as long as an input is
    taken for a reconstruction or a state.
    """
    values, found = tensors_by_name(graph), {}
    inputs = {tuple(fixed_sizes(value)) for value in graph.inputs}
    for name in (part.tensor for part in parts if not part.index):
        sizes, node = fixed_sizes(values[name]), values[name].producer()
        long = [axis for axis, size in enumerate(sizes) if size != 1 and (axis or len(sizes) == 1)]
        if node and kind(node) in ("Softmax", "LogSoftmax"):
            found[name] = node.attributes.get_int("axis", -1)
        elif len(long) == 1 and sizes[long[0]] and tuple(sizes) not in inputs:
            found[name] = long[0]
    return found


def same_top_class(noisy: Array, exact: Array, axis: int) -> Array:
    """For each vector of scores, whether both pick the same class."""
    if noisy.shape != exact.shape or not exact.size:
        return np.zeros(0, bool)
    return np.ravel(noisy.argmax(axis) == exact.argmax(axis))


def noise_ratios(
    parts: Sequence[OutputPart], pairs: Iterable[tuple[Mapping[str, Array], Mapping[str, Array]]]
) -> Array:
    """For each part, noise power over signal power. Each pair is (quantized, float)."""
    noise, signal = np.zeros(len(parts)), np.zeros(len(parts))
    for noisy, exact in pairs:
        for number, part in enumerate(parts):
            got, want = (np.asarray(each[part.tensor][part.index]) for each in (noisy, exact))
            if got.shape != want.shape:
                got = np.zeros_like(want)
            if not (finite := np.isfinite(want)).all():
                got, want = got[finite], want[finite]
            error = np.square(got - want, dtype=np.float64).sum()
            noise[number] += error if np.isfinite(error) else np.inf
            signal[number] += np.square(want, dtype=np.float64).sum()
    return np.clip(noise / np.maximum(signal, 1e-60), _MIN_NOISE, 1 / _MIN_NOISE)


def decibels(ratio: float) -> float:
    """The signal-to-noise ratio in dB, for one of the `noise_ratios`."""
    return float(-10 * np.log10(max(ratio, _MIN_NOISE)))
