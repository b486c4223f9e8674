"""Runs a converted model in its own runtime, and compares the results with onnxcc's."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxcc.base.errors import InputError, UnsupportedError, quote
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.runtime.model import Model
from onnxcc.tools.bench.worker import Worker
from onnxcc.tools.data.files import Feed
from onnxcc.tools.data.samples import Data, samples
from onnxcc.tools.verify.checker import Checker
from onnxcc.tools.verify.peers import Run
from onnxcc.tools.verify.probe import Probe

_TOLERANCE = 1e-3
# Runtimes round int8 sums differently. Those differences grow from layer to layer until they are as
# large as the quantization noise itself, so a quantized model is checked by the error's norm.
_QUANTIZED_TOLERANCE = 0.25


def check_results(
    engine: str,
    path: Path,
    source: Source,
    options: Options,
    data: Sequence[Data],
    quantized: bool,
    tolerance: float | None,
    write: Callable[[Source, Options, Path], object],
) -> float:
    """Return the largest error on the first sample, or raise if it is above the tolerance.

    `write` converts a model in the way that `path` was converted. It is used for copies with more
    outputs, when inner tensors have to be compared.
    """
    if tolerance is None:
        tolerance = _QUANTIZED_TOLERANCE if quantized else _TOLERANCE
    native = replace(options, target="host", precision="f32", capacity=None, threads=1)
    model = Model(source, native)
    feed = next(samples(source, native, data, model.inputs))
    numbers = itertools.count()
    with tempfile.TemporaryDirectory() as folder:

        def converted(copy: Source) -> Run:
            file = Path(folder, f"{next(numbers)}{path.suffix}")
            write(copy, options.for_prepared(), file)
            return lambda given: _run(engine, Source(source.label, file), given)

        checker = Checker(
            Probe(source, native, Path(folder)),
            converted,
            lambda copy: Model(copy, native.for_prepared()).run,
            tolerance,
            by_norm=quantized,
        )
        errors = []
        for given in (feed, *(_other_batch(model, feed) if engine == "litert" else ())):
            actual = _run(engine, Source(source.label, path), given)
            if not (verdict := checker.verdict(given, actual, model.run(given))):
                break
            errors += [each.error for each in verdict.outputs]
    if not verdict:
        wrong = [each for each in verdict.outputs if not each.agrees]
        lines = [
            f"{engine} gives other results than onnxcc, so nothing was written",
            *(f"  Output {quote(each.name)} {each.detail}." for each in wrong),
        ]
        if fault := verdict.fault:
            lines.append(f"  On equal inputs, tensor {quote(fault.name)} {fault.detail}.")
        lines.append(
            f"  If that is only rounding, give {'other' if data else 'real'} DATA, "
            f"a --tolerance above {tolerance:g}, or --no-check."
        )
        raise UnsupportedError("\n".join(lines))
    return max(errors, default=0.0)


def _other_batch(model: Model, feed: Feed) -> Iterator[Feed]:
    """The sample with its free axes twice as long, if it has any and the model takes that."""
    doubled = dict(feed)
    for port in model.inputs:
        for axis in (a for a, size in enumerate(port.shape or ()) if isinstance(size, str)):
            doubled[port.name] = np.concatenate([doubled[port.name]] * 2, axis)
    if any(doubled[name] is not array for name, array in feed.items()):
        try:
            model.run(doubled)
        except InputError:  # It is past a bound that the user gave.
            return
        yield doubled


def _run(engine: str, file: Source, feed: Feed) -> Feed:
    """Run a converted file in a child process, because a runtime may crash."""
    # LiteRT refuses NumPy's `longlong` alias of int64, which onnxruntime's arrays have.
    feed = {name: array.view(array.dtype.name) for name, array in feed.items()}
    with ExitStack() as stack:
        try:
            return dict(Worker(engine, stack).ask((engine, file, Options(threads=1), feed, [])))
        except UnsupportedError as error:
            remedy = "Nothing was written. --no-check writes the file without trying it."
            raise UnsupportedError(f"{error}\n  {remedy}") from None
