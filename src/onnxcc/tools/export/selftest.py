"""The self-test's test vector: inputs, and the model's outputs for them in this process."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnxcc.base.arrays import kind_of
from onnxcc.base.containers import Absent, flatten
from onnxcc.base.dtypes import INT8, UINT8, Array
from onnxcc.base.errors import InputError
from onnxcc.base.labels import Others
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.compiler import pipeline
from onnxcc.compiler.codegen.tables import Tables
from onnxcc.compiler.memory.bounds import most_arena_bytes
from onnxcc.frontend.infer import Facts, solving
from onnxcc.loops import Tensor
from onnxcc.loops.control import items_of
from onnxcc.loops.structures import AllowsByteRows, Quantized
from onnxcc.runtime.executable import Executable, Stream, WrongAssumption
from onnxcc.runtime.model import Model
from onnxcc.targets import find_target
from onnxcc.tools.data.random import random_feed
from onnxcc.tools.data.shapes import sized_inputs

_TOLERANCE = 1e-3
# For int8 and bfloat16, where a last bit can flip a rounding and the error then spreads.
_NARROW_TOLERANCE = 5e-2
ARENA_FOR_DATA = 256 << 20  # the most that the programs reserve for data-dependent sizes
_TRIALS = 3  # runs on perturbed inputs, which reveal near ties
_MOST_SETTINGS = 8  # an input this small may hold sizes or thresholds
_MODEST = 64  # the value of a dynamic size, which keeps the self-test small and quick


class SelfTestVector(NamedTuple):
    inputs: list[Array]
    outputs: list[Array]
    flipped: frozenset[str]  # the assumptions that these inputs need inverted
    narrow: bool
    tied: frozenset[int] = frozenset()  # the outputs that a near tie can change

    @property
    def absent(self) -> list[int]:
        """The positions of the optional inputs that are left out."""
        return [k for k, array in enumerate(self.inputs) if isinstance(array, Absent)]

    @property
    def tolerance(self) -> float:
        return _NARROW_TOLERANCE if self.narrow else _TOLERANCE


def random_inputs(facts: Facts) -> dict[str, Array]:
    """Seeded values, at small sizes that the model accepts. Call this before lowering."""
    wanted = {at: int(max(min(s.nominal, _MODEST), s.low)) for s, at in facts.sizes.items()}
    sizes = solving.choose(facts, wanted)
    return random_feed(list(map(facts.labels.in_python, sized_inputs(facts, sizes))))


def make_vector(
    source: Source, options: Options, facts: Facts, feed: Mapping[str, Any]
) -> SelfTestVector:
    """Run the model on `feed`, and find which outputs are near ties. Call this before lowering."""
    # Fixed point rounds a few values the other way than floats do, and alike on all its targets.
    # The host may round a product's rows to bytes where the target does not.
    isa = find_target(options.target).isa
    keeps_floats = _allows_byte_rows(facts) and "4-bit codes" not in isa.multiplies
    twin = "scalar" if isa.integer_unit or keeps_floats else "host"
    native = replace(options, target=twin, precision="f32", threads=1, seed=0)
    model = Model(source, native)
    build, _ = model.execute(feed)
    assert isinstance(build, Executable)
    unseen: Others = {}
    pairs = zip(model.inputs, model.arrays(feed))
    values = [facts.labels.encode(port.name, value, unseen) for port, value in pairs]
    given = flatten(build.manifest.inputs, facts.containers.inputs, values)
    run = partial(build.run_tensors, stream=Stream(seed=0, runs=0))
    flipped, outputs = frozenset(build.manifest.flipped), run(given)
    vector = SelfTestVector(given, outputs, flipped, _rounds_narrowly(facts, options))
    tied, generator = set[int](), np.random.default_rng(0)
    for _ in range(_TRIALS):
        with suppress(InputError, WrongAssumption):
            others = run([_perturbed(x, vector.tolerance / 10, generator) for x in given])
            tied |= {k for k, x in enumerate(others) if _differs(x, outputs[k], vector.tolerance)}
    return vector._replace(tied=frozenset(tied))


def _perturbed(array: Array, share: float, generator: np.random.Generator) -> Array:
    """Add noise that simulates another processor's rounding. Small inputs are left alone."""
    if array.size <= _MOST_SETTINGS or isinstance(array, Absent):
        return array
    noise = generator.uniform(-1, 1, array.shape)
    if kind_of(array.dtype) == "float":
        return (array * (1 + share * noise)).astype(array.dtype)
    is_image = array.dtype in (INT8, UINT8) and array.ndim > 2
    return array ^ (np.abs(noise) < 10 * share) if is_image else array


def _differs(actual: Array, expected: Array, tolerance: float) -> bool:
    steps = expected.dtype in (INT8, UINT8) and tolerance == _NARROW_TOLERANCE
    if actual.shape != expected.shape or not (steps or kind_of(expected.dtype) == "float"):
        return not np.array_equal(actual, expected)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    allowed = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return not np.allclose(actual, expected, 0, allowed, equal_nan=True)


def _rounds_narrowly(facts: Facts, options: Options) -> bool:
    """Whether the model rounds to int8 or to 16 bits on the way."""
    tensors = (item for item in items_of(facts.scope.root) if isinstance(item, Tensor))
    computed = (tensor for tensor in tensors if not tensor.is_constant)
    halves = pipeline.precision_of(facts, options) != "f32"
    quantizes = any(isinstance(t.structure, Quantized) for t in computed)
    return halves or quantizes or _allows_byte_rows(facts)


def _allows_byte_rows(facts: Facts) -> bool:
    tensors = (item for item in items_of(facts.scope.root) if isinstance(item, Tensor))
    return any(isinstance(tensor.structure, AllowsByteRows) for tensor in tensors)


def arena_bytes(vector: SelfTestVector, facts: Facts, tables: Tables) -> int:
    """The arena that the exported code will need for these inputs, computed without running it."""
    feed = dict(zip(facts.inputs, vector.inputs))
    sizes = solving.Sizes({s: feed[name].shape[at] for s, (name, at) in facts.sizes.items()}, feed)
    sizes.follow(facts.scope.plan)
    fixed = sizes.values | {tables.schedule.threads: 1}
    planned, data_dependent = most_arena_bytes(tables.placement, tables.slack, fixed)
    return planned + min(data_dependent, ARENA_FOR_DATA)


def pack(vector: SelfTestVector, rank: int) -> bytes:
    """For each tensor, its shape as `rank` 64-bit sizes and then its data, padded to 8 bytes."""
    parts = []
    for array in (*vector.inputs, *vector.outputs):
        shape = np.array([*array.shape, *[0] * (rank - array.ndim)], "<i8")
        parts += [shape.tobytes(), array.tobytes(), bytes(-array.nbytes % 8)]
    return b"".join(parts)
