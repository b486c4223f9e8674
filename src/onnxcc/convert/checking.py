"""Runs a converted model in its own runtime, and compares the results with onnxcc's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from onnxcc.data.files import Feed
from onnxcc.errors import UnsupportedError, quote
from onnxcc.options import Options
from onnxcc.report.benchmark import Worker
from onnxcc.report.comparing import Comparison, compare
from onnxcc.report.samples import Data, samples
from onnxcc.runtime.model import Model
from onnxcc.sources import Source


def check(
    engine: str,
    path: Path,
    source: Source,
    options: Options,
    data: Sequence[Data],
    tolerance: float,
) -> float:
    """The largest error on the first sample. One above the tolerance is raised."""
    options = replace(options, target="host", precision="f32", threads=1)
    model = Model(source, options)
    feed = next(samples(source, options, data, model.inputs))
    expected = model.run(feed)
    with ExitStack() as stack:  # A runtime that crashes must not take this process with it.
        try:
            actual: Feed = Worker(engine, stack).ask(
                (engine, Source(source.label, path), options, feed)
            )
        except UnsupportedError as error:
            raise UnsupportedError(
                f"{error}\n  Nothing was written. --no-check writes the file without trying it."
            ) from None
    found = [
        compare(name, actual[name], array, tolerance)
        if name in actual
        else Comparison(name, math.inf, False, "is missing")
        for name, array in expected.items()
    ]
    if wrong := [each for each in found if not each.agrees]:
        lines = [f"{engine} gives other results than onnxcc, so nothing was written"]
        lines += [f"  Output {quote(each.name)} {each.detail}." for each in wrong]
        if math.isfinite(worst := max(each.error for each in wrong)):
            lines.append(
                f"  The error is {worst:.2g} of the scale, and --tolerance is {tolerance:g}."
            )
        lines.append(
            "  Rounding can move a result across a threshold. "
            f"Give {'other' if data else 'real'} DATA, or write the file unchecked with --no-check."
        )
        raise UnsupportedError("\n".join(lines))
    return max((each.error for each in found), default=0.0)
