"""What the sequences and optional values among a model's inputs and outputs are to its code.

The generated code takes and gives only tensors. A sequence is one tensor under its own name, in
which its tensors lie one after another. If they may differ in shape, a second tensor lists their
shapes. Such extra tensors come after all the model's own inputs or outputs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from onnxcc.base.arrays import Port, container_port
from onnxcc.base.dtypes import INT64, Array
from onnxcc.base.errors import InputError, quote

NO_AXIS = -1
"""In a list of shapes, the size of an axis that a tensor of lower rank lacks."""


class Container(NamedTuple):
    """An input or output that is a sequence, or optional, or both.

    `shape` is that of each of its tensors, with a str for a size that is not fixed, and `ranks` are
    those that they may have. `shapes` and `present` name its extra tensors, if it has any.
    """

    sequence: bool
    optional: bool
    shape: Sequence[int | str] | None = None
    ranks: Sequence[int] = ()
    shapes: str | None = None
    present: str | None = None
    least: Sequence[int] = ()  # a shape that the plan accepts for an input that is left out


class Absent(np.ndarray):
    """An optional input that is left out. The plan gets this shape, and the run a null pointer."""


class OtherShapes(InputError):
    """A sequence holds a tensor that the build does not take. One for these `ranks` would."""

    def __init__(self, name: str, tensors: Sequence[Array], misfit: Array) -> None:
        super().__init__(
            f"input {quote(name)} holds a tensor of shape {list(misfit.shape)}, which is not as "
            "the model declares it. Give the tensors' shape with --input."
        )
        self.name, self.tensors = name, tensors


@dataclass
class Containers:
    inputs: dict[str, Container] = field(default_factory=dict)
    outputs: dict[str, Container] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Containers:
        return Containers(
            **{side: {k: Container(*v) for k, v in each.items()} for side, each in fields.items()}
        )


def shape_of(value: Array | list[Array]) -> list[int]:
    """For reports. A sequence gives its length, and then its first tensor's shape."""
    if isinstance(value, list):
        return [len(value), *(value[0].shape if value else ())]
    return list(value.shape)


def as_seen(ports: Sequence[Port], containers: dict[str, Container]) -> list[Port]:
    """The ports of the generated code, as callers in Python see them."""

    def seen(port: Port) -> Port:
        if (found := containers.get(port.name)) is None:
            return port
        shape = None if found.shape is None else tuple(found.shape)
        return container_port(port._replace(shape=shape), found.sequence, found.optional)

    extra = {name for each in containers.values() for name in (each.shapes, each.present)}
    return [seen(port) for port in ports if port.name not in extra]


def flatten(
    ports: Sequence[Port], containers: dict[str, Container], values: Sequence[Any]
) -> list[Array]:
    """The tensors for the generated code's inputs, from the arrays, lists and Nones of a caller."""
    arrays, tables = list(values), []
    for position, (port, value) in enumerate(zip(ports, values)):
        if (container := containers.get(port.name)) is None:
            continue
        if container.sequence:
            arrays[position], shapes = _joined(port, container, value or [])
            tables += [shapes] if container.shapes else []
        elif value is None:
            arrays[position] = np.zeros(container.least, port.dtype)
        if value is None:
            arrays[position] = arrays[position].view(Absent)
    return arrays + tables


def _joined(port: Port, container: Container, tensors: Sequence[Array]) -> tuple[Array, Array]:
    shape = container.shape or ()
    fixed = {axis: size for axis, size in enumerate(shape) if isinstance(size, int)}
    ragged = [axis for axis in range(len(shape)) if axis not in fixed]
    shapes, rows = np.full((len(tensors), len(shape)), NO_AXIS, INT64), 0
    for position, x in enumerate(tensors):
        if x.ndim not in container.ranks or any(x.shape[a] != n for a, n in fixed.items()):
            raise OtherShapes(port.name, tensors, x)
        shapes[position, : x.ndim] = x.shape
        rows += math.prod(x.shape[axis] for axis in ragged if axis < x.ndim)
    flat = np.concatenate([np.empty(0, port.dtype), *(x.ravel() for x in tensors)])
    return flat.reshape(rows, *fixed.values()), shapes


def assemble(
    ports: Sequence[Port], containers: dict[str, Container], arrays: Sequence[Array]
) -> list[Any]:
    """A caller's arrays, lists and Nones, from the generated code's outputs."""
    by_name = {port.name: array for port, array in zip(ports, arrays)}

    def value(name: str, array: Array) -> Any:
        if (container := containers.get(name)) is None:
            return array
        if container.present and not by_name[container.present]:
            return None
        if container.shapes:
            tensors = _parted(array.ravel(), by_name[container.shapes])
        else:
            tensors = [array[position, ...] for position in range(len(array))]
        return tensors if container.sequence else tensors[0]

    return [value(port.name, array) for port, array in zip(as_seen(ports, containers), arrays)]


def _parted(flat: Array, shapes: Array) -> list[Array]:
    tensors, start = [], 0
    for row in shapes.tolist():
        shape = [size for size in row if size != NO_AXIS]
        tensors.append(flat[start : (start := start + math.prod(shape))].reshape(shape))
    return tensors
