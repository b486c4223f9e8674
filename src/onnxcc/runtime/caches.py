"""Key-value caches that one stream owns, and that a run updates in place."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from onnxcc.base.dtypes import Array
from onnxcc.runtime.executable import Executable, Stream

_LEAST_ROOM = 64  # rows


class _Room(NamedTuple):
    buffer: Array
    rows: Array  # the view of those in use, which is the state


def _first_rows(array: Array, axis: int, count: int) -> Array:
    return array[(*[slice(None)] * axis, slice(count))]


class Caches:
    """A cache that grows lies in a buffer with room to spare, which is doubled when it is full."""

    def __init__(self, links: Mapping[str, str]) -> None:
        self._links, self._rooms = links, dict[str, _Room]()

    def release(self) -> None:
        """Leave the present buffers as they are from now on, since a caller has seen them."""
        self._rooms = {}

    def owned(self, feed: Mapping[str, object]) -> Collection[str]:
        """The inputs whose values are views of these buffers."""
        return {name for name, room in self._rooms.items() if feed.get(name) is room.rows}

    def run(self, build: Executable, arrays: list[Array], stream: Stream | None) -> list[Array]:
        manifest, shapes = build.manifest, build.plan(arrays).shapes
        given, rooms, shared = list(arrays), dict[str, _Room](), dict[int, Array]()
        for source, target, axis, spare in manifest.caches:
            name, past, shape = manifest.inputs[source].name, arrays[source], shapes[target]
            if shape is None or self._links.get(name) != manifest.outputs[target].name:
                continue
            # Many new rows pay for a copy, and then the run checks that they leave no gap.
            if shape[axis] - past.shape[axis] > spare:
                continue
            room = self._rooms.get(name)
            if room and room.rows is past and room.buffer.shape[axis] >= shape[axis]:
                buffer = room.buffer
            else:
                grows = shape[axis] > past.shape[axis]
                count = max(2 * shape[axis], _LEAST_ROOM) if grows else shape[axis]
                buffer = np.zeros((*shape[:axis], count, *shape[axis + 1 :]), past.dtype)
                _first_rows(buffer, axis, past.shape[axis])[...] = past
            given[source] = shared[target] = buffer
            rooms[name] = _Room(buffer, _first_rows(buffer, axis, shape[axis]))
        results = build.run_tensors(dense(given), None, stream, shared)
        for source, target, _, _ in manifest.caches:
            if room := rooms.get(manifest.inputs[source].name):
                results[target] = room.rows
        self._rooms = rooms
        return results


def dense(arrays: list[Array]) -> list[Array]:
    """With copies in place of views that have gaps."""
    return [
        x.copy() if isinstance(x, np.ndarray) and not x.flags.c_contiguous else x for x in arrays
    ]
