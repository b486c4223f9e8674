"""Runs a converted model in its own runtime, and compares the results with onnxcc's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxcc.data.files import Feed
from onnxcc.dtypes import FLOAT64, Array
from onnxcc.errors import UnsupportedError, quote
from onnxcc.options import Options
from onnxcc.report.benchmark import Worker
from onnxcc.report.comparing import Comparison, compare
from onnxcc.report.samples import Data, samples
from onnxcc.runtime.model import Model
from onnxcc.sources import Source

_TOLERANCE = 1e-3
_QUANTIZED_TOLERANCE = 0.25


@dataclass(frozen=True)
class Standard:
    """How near the results must be.

    Runtimes round int8 sums differently. A step here and there grows from layer to layer until it
    is as large as the noise of quantization itself, so such a model is judged by the error's norm.
    """

    quantized: bool
    given: float | None

    @property
    def tolerance(self) -> float:
        default = _QUANTIZED_TOLERANCE if self.quantized else _TOLERANCE
        return default if self.given is None else self.given

    def compare(self, name: str, actual: Array | None, expected: Array) -> Comparison:
        if actual is None:
            return Comparison(name, math.inf, False, "is missing")
        alike = (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if not (self.quantized and alike and np.isfinite(expected).all()):
            return compare(name, actual, expected, self.tolerance)
        exact = expected.astype(FLOAT64)
        error = float(np.linalg.norm(actual - exact) / (np.linalg.norm(exact) or 1))
        return Comparison(
            name, error, error <= self.tolerance, f"is off by {error:.2g} of its norm"
        )


def check_results(
    engine: str,
    path: Path,
    source: Source,
    options: Options,
    data: Sequence[Data],
    standard: Standard,
) -> float:
    """The largest error on the first sample. One above the tolerance is raised."""
    options = replace(options, target="host", precision="f32", capacity=None, threads=1)
    model = Model(source, options)
    feed = next(samples(source, options, data, model.inputs))
    expected = model.run(feed)
    actual = _run(engine, Source(source.label, path), feed)
    found = [standard.compare(name, actual.get(name), array) for name, array in expected.items()]
    if wrong := [each for each in found if not each.agrees]:
        lines = [
            f"{engine} gives other results than onnxcc, so nothing was written",
            *(f"  Output {quote(each.name)} {each.detail}." for each in wrong),
            f"  If that is only rounding, give {'other' if data else 'real'} DATA, "
            f"a --tolerance above {standard.tolerance:g}, or --no-check.",
        ]
        raise UnsupportedError("\n".join(lines))
    return max((each.error for each in found), default=0.0)


def _run(engine: str, file: Source, feed: Feed) -> Feed:
    """In a process of its own, because a runtime may crash."""
    # LiteRT refuses NumPy's other name for int64, which arrays from onnxruntime have.
    feed = {name: array.view(array.dtype.name) for name, array in feed.items()}
    with ExitStack() as stack:
        try:
            return dict(Worker(engine, stack).ask((engine, file, Options(threads=1), feed)))
        except UnsupportedError as error:
            remedy = "Nothing was written. --no-check writes the file without trying it."
            raise UnsupportedError(f"{error}\n  {remedy}") from None
