"""The test vector: inputs, and what the model gives for them in this process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from onnxcc import symbolic
from onnxcc.codegen.tables import Tables
from onnxcc.data.arrays import Port
from onnxcc.data.random import random_feed
from onnxcc.dtypes import Array
from onnxcc.errors import InputError
from onnxcc.infer import Facts
from onnxcc.loops.evaluate import evaluate
from onnxcc.loops.rewrite import Rewriter
from onnxcc.loops.scalar import Scalar, const
from onnxcc.loops.scope import Define
from onnxcc.memory.ceilings import most_arena_bytes
from onnxcc.options import Options
from onnxcc.runtime.executable import Executable
from onnxcc.runtime.model import Model
from onnxcc.runtime.native import Fault
from onnxcc.sources import Source
from onnxcc.symbolic import Atom, Dim

TOLERANCE = 1e-3
ARENA_FOR_DATA = 256 << 20  # the most that the programs set aside for sizes that hang on data
_MODEST = 64  # a free size, so that the vector stays small and a slow device is soon done
_REACH = 1024  # how far from there to look for a size that the model takes


class Vector(NamedTuple):
    inputs: list[Array]
    outputs: list[Array]
    arena_bytes: int


def _made_up(ports: Sequence[Port], shapes: Sequence[Sequence[int]]) -> list[Array]:
    fixed = [port._replace(shape=tuple(shape)) for port, shape in zip(ports, shapes)]
    return list(random_feed(fixed, {}).values())


def _valid_shapes(build: Executable, declared: Sequence[Sequence[Dim]]) -> list[list[int]]:
    """From modest sizes, change one axis at a time so that planning gets past one more check."""
    ranges = [[symbolic.bounds(dim) for dim in shape] for shape in declared]
    shapes = [
        [int(max(min(symbolic.nominal(dim), _MODEST), symbolic.bounds(dim)[0])) for dim in shape]
        for shape in declared
    ]
    arrays = _made_up(build.manifest.inputs, shapes)

    def progress() -> float:
        outcome = build.library.plan(shapes, arrays, 1)
        return outcome.check if isinstance(outcome, Fault) else np.inf

    def advance(position: int, axis: int, failed: int) -> bool:
        start, (low, high) = shapes[position][axis], ranges[position][axis]
        for size in sorted(range(1, start + _REACH), key=lambda size: abs(size - start)):
            shapes[position][axis] = size
            if low <= size <= high and progress() > failed:
                return True
        shapes[position][axis] = start
        return False

    while 0 <= (failed := progress()) < np.inf:
        axes = build.manifest.requirements[int(failed)].axes
        if not any(advance(position, axis, int(failed)) for position, axis in reversed(axes)):
            break
    return shapes


def _arena_bytes(facts: Facts, tables: Tables, inputs: Sequence[Array]) -> int:
    """What the exported code, which this processor may not run, will plan for these inputs."""
    arrays = dict(zip(facts.inputs, inputs))
    sizes: dict[Atom, Dim] = {tables.program.threads: 1}
    sizes |= {size: arrays[name].shape[axis] for size, (name, axis) in facts.sizes.items()}

    def element(load: Scalar, index: Any) -> Scalar:
        return const(arrays[load.detail.name][index].item(), load.dtype)

    for item in facts.scope.early:
        if isinstance(item, Define):
            sizes[item.size] = int(evaluate(Rewriter(dict(sizes), element)(item.value), (), ()))
    planned, late = most_arena_bytes(tables.placement, tables.slack, sizes)
    return planned + min(late, ARENA_FOR_DATA)


def make_vector(
    source: Source, options: Options, facts: Facts, tables: Tables, feed: Mapping[str, Any] | None
) -> Vector:
    """Without a `feed`, the inputs are seeded random values of sizes that the model takes."""
    model = Model(source, replace(options, target="host", threads=1))
    build = model._first
    assert isinstance(build, Executable)
    try:
        if feed is None:
            inputs = _made_up(model.inputs, _valid_shapes(build, list(facts.declared.values())))
        else:
            inputs = model.arrays(feed)
        used, outputs = model.execute({port.name: x for port, x in zip(model.inputs, inputs)})
        if used is not build:
            raise InputError(
                "these inputs call for other code than the export holds. "
                "Fix their sizes with --input"
            )
    except InputError as error:
        if feed is not None:
            raise
        raise InputError(
            f"the test vector cannot be made from random inputs: {error}\n"
            "  Give DATA that the model takes, or leave the vector out with --no-check."
        ) from None
    return Vector(inputs, outputs, _arena_bytes(facts, tables, inputs))


def pack(vector: Vector, rank: int) -> bytes:
    """For each tensor, its shape as `rank` 64-bit sizes and then its data, padded to 8 bytes."""
    parts = []
    for array in (*vector.inputs, *vector.outputs):
        shape = np.array([*array.shape, *[0] * (rank - array.ndim)], "<i8")
        parts += [shape.tobytes(), array.tobytes(), bytes(-array.nbytes % 8)]
    return b"".join(parts)
