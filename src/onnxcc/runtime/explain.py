"""Messages for inputs that a model cannot take."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dtypes import Array
from onnxcc.errors import InputError, quote
from onnxcc.runtime.manifest import Manifest
from onnxcc.runtime.native import Fault, Library

_SEARCH = 1024  # how far on either side to look for a size that works


def _written(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "a scalar"


def check_shapes(manifest: Manifest, arrays: Sequence[Array]) -> None:
    """Refuse a wrong rank, or a wrong size where the file fixes one."""
    for port, fixed, array in zip(manifest.inputs, manifest.fixed, arrays):
        if array.ndim != len(fixed) or any(n not in (None, m) for n, m in zip(fixed, array.shape)):
            raise InputError(
                f"input {quote(port.name)} is {_written(array.shape)}, "
                f"and the model takes {_written(port.shape or ())}"
            )


def _noun(rank: int, axis: int) -> str:
    return {2: "height", 3: "width"}.get(axis if rank == 4 else -1, "size")


def refusal(library: Library, fault: Fault, arrays: Sequence[Array], search: bool) -> InputError:
    manifest = library.manifest
    axes = manifest.requirements[fault.check].axes if fault.check >= 0 else []
    if not axes:
        return InputError(f"the model cannot take these inputs\n  {fault.text()}.")
    inputs = list(dict.fromkeys(position for position, _ in axes))
    given = " and ".join(
        f"input {quote(manifest.inputs[k].name)} is {_written(arrays[k].shape)}" for k in inputs
    )
    lines = [f"{given}, which this model cannot take", f"{fault.text()}."]
    for position, axis in axes[:3] if search else ():
        if sizes := _nearest(library, arrays, position, axis):
            noun = _noun(arrays[position].ndim, axis)
            where = f" on axis {axis}" * (
                noun == "size"
            ) + f" of {quote(manifest.inputs[position].name)}" * (len(inputs) > 1)
            wording = (
                f"{noun}s{where} that work are"
                if len(sizes) > 1
                else f"{noun}{where} that works is"
            )
            lines.append(f"The nearest {wording} {' and '.join(map(str, sizes))}.")
    return InputError("\n  ".join(lines))


def _nearest(library: Library, arrays: Sequence[Array], position: int, axis: int) -> list[int]:
    """The closest size below and above at which no requirement on this axis is known to fail."""
    shapes = [list(array.shape) for array in arrays]

    def works(size: int) -> bool:
        shapes[position][axis] = size
        outcome = library.plan(shapes, arrays, 1)
        if not isinstance(outcome, Fault):
            return True
        if outcome.check < 0:
            return False
        other = library.manifest.requirements[outcome.check].axes
        return [position, axis] not in map(list, other)

    given = arrays[position].shape[axis]
    sides = (range(given - 1, max(given - _SEARCH, 0), -1), range(given + 1, given + _SEARCH))
    return [size for side in sides if (size := next(filter(works, side), None))]
