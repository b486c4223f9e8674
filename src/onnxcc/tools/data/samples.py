"""The input samples of a command: the user's data, or else seeded random values."""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxcc.base import wire
from onnxcc.base.arrays import Port, coerce_value
from onnxcc.base.containers import shape_of
from onnxcc.base.errors import InputError, UsageError, quote
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.tools.data.files import Feed, inputs_named, read_feeds
from onnxcc.tools.data.quantized_inputs import input_scales, quantized
from onnxcc.tools.data.random import random_feed

if TYPE_CHECKING:
    from onnxcc.frontend.graph.port_scales import PortScale
    from onnxcc.frontend.infer import Facts

type Data = str | os.PathLike[str] | Mapping[str, Any]

_log = logging.getLogger(__name__)


def samples(
    source: Source,
    options: Options,
    data: Sequence[Data],
    ports: Sequence[Port],
    note: Callable[[str], None] = _log.info,
) -> Iterator[Feed]:
    """Lazily yield a feed for each sample in `data`, or one random feed if there is none."""
    if not data:
        yield _random(source, options, ports)
    for item in data:
        if not isinstance(item, str | os.PathLike | Mapping):
            raise UsageError(
                f"data is a path or a dict of arrays by input name, not {type(item).__name__}."
            )
    raw_pixels = bool(options.mean_values or options.scale_values or options.scale)
    fit, scales = (
        _size_fitter(source, options),
        input_scales(source, options, ports) if data else {},
    )
    defaults = {port.name: _left_out for port in ports if port.optional} | _defaults(
        source, options
    )
    for _, group in itertools.groupby(data, lambda item: isinstance(item, Mapping)):
        items = list(group)
        yield from (
            _coerced_feed(item, ports, defaults, scales)
            for item in items
            if isinstance(item, Mapping)
        )
        paths = [i for i in items if not isinstance(i, Mapping)]
        yield from read_feeds(paths, ports, note, raw_pixels, fit, defaults, scales)


def with_overrides(source: Source, options: Options, data: Sequence[Data]) -> Options:
    """The options, with `override` extended by each input with a default that `data` supplies."""
    optional = set(wire.inputs_with_defaults(source.encoded())) if data else set()
    given = set(options.override)
    for item in data if optional else ():
        if isinstance(item, Mapping):
            given |= optional.intersection(item)
        elif isinstance(item, str | os.PathLike):
            given.update(inputs_named(item, optional))
    return dataclasses.replace(options, override=tuple(given))


def _left_out() -> Any:
    return None


def _defaults(source: Source, options: Options) -> dict[str, Callable[[], np.ndarray]]:
    """A lazy reader of each overridden input's default, for samples that omit the input."""

    @functools.cache
    def default(name: str) -> np.ndarray:
        from onnxcc.compiler import pipeline

        values = pipeline.prepare(source, Options()).defaults
        return next(
            v.const_value.numpy() for v in values if v.name == name and v.const_value is not None
        )

    return {name: functools.partial(default, name) for name in options.override}


def first_sample(source: Source, options: Options, data: Sequence[Data]) -> Feed:
    """The first feed, read without compiling the model."""
    from onnxcc.compiler import pipeline
    from onnxcc.tools.data.shapes import declared_inputs

    with pipeline.compiling(source):
        ports = declared_inputs(pipeline.prepare(source, options))
    return next(samples(source, options, data, ports))


def _facts(source: Source, options: Options) -> Facts:
    """Run shape inference. Only dynamic sizes need it, so the compiler is imported late."""
    from onnxcc.compiler import pipeline

    with pipeline.compiling(source):
        return pipeline.trace(pipeline.prepare(source, options), options)


def _size_fitter(source: Source, options: Options) -> Callable[[str, int, int], int]:
    """A function that rounds an image's size to the nearest that an input's axis accepts."""
    traced = functools.cache(lambda: _facts(source, options))

    @functools.cache
    def fit(name: str, axis: int, size: int) -> int:
        from onnxcc.tools.data.shapes import nearest_size

        facts = traced()
        return nearest_size(facts, name, axis, size) if name in facts.declared else size

    return fit


def _coerced_feed(
    given: Mapping[str, Any],
    ports: Sequence[Port],
    defaults: Mapping[str, Callable[[], np.ndarray]],
    scales: Mapping[str, PortScale],
) -> Feed:
    names = [port.name for port in ports]
    given = {n: defaults[n]() for n in names if n in defaults and n not in given} | dict(given)
    if set(given) != set(names):
        raise InputError(
            f"the data has {', '.join(map(quote, given)) or 'no arrays'}, and the model takes "
            f"{', '.join(map(quote, names)) or 'none'}. Give one array for each input."
        )
    return {
        port.name: coerce_value(port, quantized(port, given[port.name], scales)) for port in ports
    }


def _random(source: Source, options: Options, ports: Sequence[Port]) -> Feed:
    free = (isinstance(size, str) for port in ports for size in port.shape or ())
    if any(free) or any(port.sequence for port in ports):
        ports = _with_valid_sizes(source, options, ports)
    feed = random_feed(ports)
    if feed:
        listed = ", ".join(f"{quote(name)} {shape_of(x)}" for name, x in feed.items())
        _log.info("No data was given, so the inputs are seeded random values: %s", listed)
    return feed


def _with_valid_sizes(source: Source, options: Options, ports: Sequence[Port]) -> list[Port]:
    """The ports, with each symbolic size replaced by a value that the model accepts."""
    from onnxcc.frontend.infer import solving
    from onnxcc.tools.data.shapes import sized_inputs

    facts = _facts(source, options)
    sizes = solving.choose(facts, {})
    if sizes.failed and not sizes.failed.choice:
        raise InputError(
            f"found no input sizes that suit {sizes.failed.origin}. "
            "Give data, or sizes with --input_shape."
        )
    shapes = {port.name: port.shape for port in sized_inputs(facts, sizes)}
    return [port._replace(shape=shapes.get(port.name, port.shape)) for port in ports]
