"""Shape inference with a concrete value for each symbolic size."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxcc import symbolic
from onnxcc.base.arrays import Port
from onnxcc.base.containers import as_seen, flatten
from onnxcc.base.dtypes import Array
from onnxcc.base.errors import InputError, quote
from onnxcc.base.options import Options
from onnxcc.base.variant import Variant
from onnxcc.compiler import pipeline
from onnxcc.frontend.graph import Prepared
from onnxcc.frontend.infer import Facts, Specialize, solving
from onnxcc.loops.scope import Check
from onnxcc.runtime.manifest_builder import stated

_RAGGED = 2  # the size of a sequence's tensors on an axis that is free
_SEARCH = 1 << 14  # how far on either side to look for a valid size


class Traced(NamedTuple):
    facts: Facts
    sizes: solving.Sizes


def declared_inputs(prepared: Prepared) -> list[Port]:
    """The inputs' types and shapes as declared by the file and the options."""
    return [stated(value) for value in prepared.model.graph.inputs]


def sized_inputs(facts: Facts, sizes: solving.Sizes) -> list[Port]:
    """The inputs at some sizes. A sequence's shape starts with its length, as in `random_feed`."""
    shapes = {name: tuple(map(sizes.typical, dims)) for name, dims in facts.declared.items()}
    flat = [Port(name, tensor.dtype, shapes[name]) for name, tensor in facts.inputs.items()]

    def sized(port: Port) -> Port:
        if not port.sequence:
            return port._replace(shape=shapes[port.name])
        length = shapes[facts.containers.inputs[port.name].shapes or port.name][0]
        each = (size if isinstance(size, int) else _RAGGED for size in port.shape or ())
        return port._replace(shape=(length, *each))

    return list(map(sized, as_seen(flat, facts.containers.inputs)))


def trace_at_bounds(prepared: Prepared, options: Options) -> Traced:
    """Infer at the upper bounds of the sizes, and at typical values for unbounded ones."""
    facts = pipeline.trace(prepared, options, dead_too=True)
    highest = {axis: high for axis, (_, high) in prepared.bounds.items() if high is not None}
    return Traced(facts, solving.choose(facts, highest))


def trace_for(prepared: Prepared, options: Options, feed: Mapping[str, Array]) -> Traced:
    """Infer at the sizes of these inputs, for the build variant that would run them."""
    for port in declared_inputs(prepared):
        is_array = isinstance(feed[port.name], np.ndarray)
        if is_array and port.shape is not None and len(port.shape) != feed[port.name].ndim:
            raise InputError(
                f"input {quote(port.name)} has shape {list(feed[port.name].shape)}, "
                f"and the model takes {list(port.shape)}"
            )
    variant, tried = Variant(), set()
    while True:
        tried.add(variant)
        facts = pipeline.trace(prepared, options, variant, dead_too=True)
        traced = Traced(facts, solving.of_feed(facts, _as_tensors(facts, feed)))
        if isinstance(facts.error, Specialize):
            variant = variant.specialized(facts.error.needs, feed)
        elif traced.sizes.failed and (choice := traced.sizes.failed.choice):
            variant = replace(variant, flipped=facts.scope.flipped).flip(choice)
        if variant in tried:
            return traced


def _as_tensors(facts: Facts, feed: Mapping[str, Array]) -> dict[str, Array]:
    ports = [Port(name, tensor.dtype, None) for name, tensor in facts.inputs.items()]
    values = [feed[port.name] for port in as_seen(ports, facts.containers.inputs)]
    return dict(zip(facts.inputs, flatten(ports, facts.containers.inputs, values)))


def nearest_size(facts: Facts, name: str, axis: int, wanted: int) -> int:
    """The closest size for an input's axis that meets the requirements on that size alone."""
    size = next((each for each in facts.sizes if each.expr == facts.declared[name][axis]), None)
    if size is None:
        return wanted
    centre = int(min(max(wanted, size.low), size.high))
    sizes = np.arange(max(centre - _SEARCH, size.low, 1), min(centre + _SEARCH, size.high) + 1)
    valid = np.ones(len(sizes), bool)
    for check in (item for item in facts.scope.plan if isinstance(item, Check)):
        if not check.choice and symbolic.leaves(check.condition) == {size}:
            valid &= symbolic.evaluate(check.condition, lambda _: sizes) != 0
    return int(min(sizes[valid], key=lambda each: abs(each - wanted), default=wanted))
