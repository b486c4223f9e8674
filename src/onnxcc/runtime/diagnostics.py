"""Error messages for inputs that a model refuses, with the nearest sizes that would work."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

from onnxcc.base.arrays import Port
from onnxcc.base.dtypes import Array
from onnxcc.base.errors import InputError, nearest, printable, quote
from onnxcc.runtime.native import Fault, Library

type Axis = tuple[int, int]  # an input's position, and one of its axes

_SEARCH = 1024  # how far on either side to look for a size that works
_AXES = 3  # how many axes of one requirement are tried
_REPAIRS = 24  # the most size changes that one search makes


def misnamed(names: Sequence[str], feed: object) -> InputError:
    """The error for a feed whose keys are not the model's input names."""
    listed = f"The inputs are {', '.join(map(quote, names))}." if names else "It has no inputs."
    if not isinstance(feed, Mapping):
        kind = type(feed).__name__
        return InputError(f"run takes a dict of arrays by name, not {kind}. {listed}")
    for name in feed:
        if name not in names:
            remedy = nearest(str(name), names) or f" {listed}"
            return InputError(f"the model has no input {quote(name)}.{remedy}")
    missing = [name for name in names if name not in feed]
    return InputError(f"no value is given for {', '.join(map(quote, missing))}. {listed}")


def _written(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "a scalar"


def _fits(fixed: Sequence[int | None], shape: Sequence[int]) -> bool:
    return len(shape) == len(fixed) and all(n in (None, m) for n, m in zip(fixed, shape))


def check_shapes(
    ports: Sequence[Port], sizes: Sequence[Sequence[int | None]], arrays: Sequence[Array]
) -> None:
    """Refuse a wrong rank, or a wrong size where the file fixes one."""
    for port, fixed, array in zip(ports, sizes, arrays):
        if _fits(fixed, shape := array.shape):
            continue
        wanted = printable(f"[{', '.join(map(str, port.shape))}]") if port.shape else "a scalar"
        if _fits(fixed, (1, *shape)):
            remedy = "Add an axis of size 1 in front."
        elif len(shape) != len(fixed):
            remedy = f"Give an array of rank {len(fixed)}."
        elif len(shape) == 4 and _fits(fixed, (shape[0], shape[3], *shape[1:3])):
            remedy = (
                'If its channels come last, transpose it or compile with --layout "nchw->nhwc".'
            )
        else:
            axis = next(k for k, size in enumerate(fixed) if size not in (None, shape[k]))
            remedy = f"Axis {axis} must have size {fixed[axis]}."
        raise InputError(
            f"input {quote(port.name)} is {_written(shape)}, and the model takes {wanted}\n"
            f"  {remedy}"
        )


def check_declared(ports: Sequence[Port], arrays: Sequence[Array]) -> None:
    """Like `check_shapes`, with the fixed sizes taken from the ports."""
    tensors = [k for k, array in enumerate(arrays) if not isinstance(array, list | None)]
    ports, arrays = [ports[k] for k in tensors], [arrays[k] for k in tensors]
    shapes = (("?",) * x.ndim if p.shape is None else p.shape for p, x in zip(ports, arrays))
    check_shapes(ports, [[n if isinstance(n, int) else None for n in s] for s in shapes], arrays)


def refusal(library: Library, fault: Fault, arrays: Sequence[Array]) -> InputError:
    """The error for a failed check in the generated code."""
    search, ports = _Search(library, arrays), library.manifest.inputs
    inputs = list(dict.fromkeys(position for position, _ in search.axes(fault.check)))
    if not inputs:
        return InputError(f"the model cannot take these inputs\n  {fault.text()}.")
    given = " and ".join(
        f"input {quote(ports[k].name)} is {_written(arrays[k].shape)}" for k in inputs
    )
    lines = [f"{given}, which this model cannot take", f"{fault.text()}."]
    together, found = search.remedies(fault.check)
    for count, ((position, axis), sizes) in enumerate(found.items()):
        port, noun = ports[position], "size"
        if len(port.shape or ()) == 4 and isinstance((port.shape or ())[1], int):
            noun = {2: "height", 3: "width"}.get(axis, noun)
        where = f" on axis {axis}" if noun == "size" else ""
        where += f" of {quote(port.name)}" if inputs != [position] else ""
        rest = f"s{where} that work are" if len(sizes) > 1 else f"{where} that works is"
        start = "The" if not count else "With that, the" if together else "Otherwise, the"
        lines.append(f"{start} nearest {noun}{rest} {' and '.join(map(str, sizes))}.")
    return InputError("\n  ".join(lines))


class _Search:
    """Searches for valid sizes by calling the model's plan function, which runs no kernel."""

    def __init__(self, library: Library, arrays: Sequence[Array]) -> None:
        self._library, self._arrays = library, arrays

    def axes(self, check: float) -> list[Axis]:
        known = 0 <= check < math.inf
        pairs = self._library.manifest.requirements[int(check)].axes if known else []
        return [(position, axis) for position, axis in pairs]

    def remedies(self, check: int) -> tuple[bool, dict[Axis, list[int]]]:
        """Whether all the axes must change rather than any one, and valid sizes for each."""
        if self._failure({}) != check:  # it failed at run time, so it depends on the data
            return False, {}
        axes = self.axes(check)[:_AXES]
        alone = {axis: sizes for axis in axes if (sizes := self._nearest({}, axis, check))}
        if alone:
            return False, alone
        changes = self._repair()
        found = {axis: self._nearest(changes, axis, check) or [changes[axis]] for axis in changes}
        mixes = (dict(zip(found, sizes)) for sizes in itertools.product(*found.values()))
        if len(found) > _AXES or any(self._failure(mix) < math.inf for mix in mixes):
            found = {axis: [size] for axis, size in changes.items()}
        return True, found

    def _size(self, axis: Axis) -> int:
        return int(self._arrays[axis[0]].shape[axis[1]])

    def _failure(self, changes: Mapping[Axis, int]) -> float:
        """The number of the first requirement that fails; they are checked in order."""
        shapes = [list(array.shape) for array in self._arrays]
        for (position, axis), size in changes.items():
            shapes[position][axis] = size
        outcome = self._library.plan(shapes, self._arrays, 1)
        return outcome.check if isinstance(outcome, Fault) else math.inf

    def _nearest(
        self, changes: Mapping[Axis, int], axis: Axis, check: float, reach: float = math.inf
    ) -> list[int]:
        """The closest sizes below and above the given one that pass every check before `reach`."""
        given = self._size(axis)
        # Also try the check's other sizes, however distant, since it may require equality.
        others = sorted({1, *map(self._size, self.axes(check))} - {0})
        sides: list[Iterable[int]] = [
            [
                *range(given - 1, max(given - _SEARCH, 0), -1),
                *(n for n in others[::-1] if n < given),
            ],
            [*range(given + 1, given + _SEARCH), *(n for n in others if n > given)],
        ]
        found = (
            next((n for n in side if self._failure({**changes, axis: n}) >= reach), None)
            for side in sides
        )
        return [size for size in found if size is not None]

    def _repair(self) -> dict[Axis, int]:
        """Greedily change one size at a time until every check passes. Empty if that fails."""
        changes: dict[Axis, int] = {}
        for _ in range(_REPAIRS):
            if (check := self._failure(changes)) == math.inf:
                return {axis: size for axis, size in changes.items() if size != self._size(axis)}
            moves = [
                (abs(size - self._size(axis)), axis, size)
                for axis in self.axes(check)[:_AXES]
                for size in self._nearest(changes, axis, check, check + 1)
            ]
            if not moves:
                break
            _, axis, size = min(moves)
            changes[axis] = size
        return {}
