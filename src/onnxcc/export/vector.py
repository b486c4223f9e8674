"""The test vector: inputs, and what the model gives for them in this process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from onnxcc.codegen.tables import Tables
from onnxcc.data.arrays import Port
from onnxcc.data.random import random_feed
from onnxcc.dtypes import Array
from onnxcc.infer import Facts, solving
from onnxcc.loops import Tensor
from onnxcc.loops.structures import Quantized
from onnxcc.lower.blocks import items_of
from onnxcc.memory.ceilings import most_arena_bytes
from onnxcc.options import Options
from onnxcc.runtime.model import Model
from onnxcc.sources import Source

_TOLERANCE = 1e-3
# A last bit of difference can make a narrow value round the other way, and the step then spreads.
_NARROW_TOLERANCE = 5e-2
ARENA_FOR_DATA = 256 << 20  # the most that the programs set aside for sizes that hang on data
_MODEST = 64  # a free size, so that the vector stays small and a slow device is soon done


class Vector(NamedTuple):
    inputs: list[Array]
    outputs: list[Array]
    flipped: frozenset[str]  # the assumptions that these inputs need to be made the other way
    narrow: bool

    @property
    def tolerance(self) -> float:
        return _NARROW_TOLERANCE if self.narrow else _TOLERANCE


def random_inputs(facts: Facts) -> dict[str, Array]:
    """Seeded values, of modest sizes that the model takes. Call this before lowering."""
    wanted = {at: int(max(min(s.nominal, _MODEST), s.low)) for s, at in facts.sizes.items()}
    sizes = solving.choose(facts, wanted)
    ports = [
        Port(name, tensor.dtype, tuple(map(sizes.typical, facts.declared[name])))
        for name, tensor in facts.inputs.items()
    ]
    return random_feed(ports, {})


def make_vector(source: Source, options: Options, facts: Facts, feed: Mapping[str, Any]) -> Vector:
    """Call this before lowering."""
    model = Model(source, replace(options, target="host", precision="f32", threads=1, seed=0))
    build, outputs = model.execute(feed)
    flipped = frozenset(build.manifest.flipped)
    return Vector(model.arrays(feed), outputs, flipped, _rounds_narrowly(facts, options))


def _rounds_narrowly(facts: Facts, options: Options) -> bool:
    """Whether the model rounds to int8 or bfloat16 on the way."""
    tensors = (item for item in items_of(facts.scope.root) if isinstance(item, Tensor))
    computed = (tensor for tensor in tensors if not tensor.is_constant)
    return options.precision != "f32" or any(isinstance(t.structure, Quantized) for t in computed)


def arena_bytes(vector: Vector, facts: Facts, tables: Tables) -> int:
    """What the exported code, which this processor may not run, will plan for the inputs."""
    feed = dict(zip(facts.inputs, vector.inputs))
    sizes = solving.Sizes({s: feed[name].shape[at] for s, (name, at) in facts.sizes.items()}, feed)
    sizes.follow(facts.scope.early)
    fixed = sizes.values | {tables.program.threads: 1}
    planned, late = most_arena_bytes(tables.placement, tables.slack, fixed)
    return planned + min(late, ARENA_FOR_DATA)


def pack(vector: Vector, rank: int) -> bytes:
    """For each tensor, its shape as `rank` 64-bit sizes and then its data, padded to 8 bytes."""
    parts = []
    for array in (*vector.inputs, *vector.outputs):
        shape = np.array([*array.shape, *[0] * (rank - array.ndim)], "<i8")
        parts += [shape.tobytes(), array.tobytes(), bytes(-array.nbytes % 8)]
    return b"".join(parts)
