"""The time that each layer of a model takes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxcc.runtime.model import Model
from onnxcc.tools.data.files import Feed
from onnxcc.tools.report.schedule import Layer
from onnxcc.tools.timer import repeated

_MOST_RUNS = 1000  # that are kept, however small the model


def timed(planned: Sequence[Layer], model: Model, feed: Feed, seconds: float) -> list[Layer]:
    """The layers of the build that runs `feed`, each with its median time and planned work."""
    executable, _ = model.execute(feed)
    arrays, steps = model.arrays(feed), executable.manifest.layers
    runs: list[np.ndarray] = []

    def run() -> None:
        runs.append(np.zeros(len(steps)))
        executable.run(arrays, runs[-1])
        del runs[:-_MOST_RUNS]

    repeated(run, seconds)
    # By name, since the data may have called for another build than the planned one.
    flops = {(layer.name, layer.kernel): layer.flops for layer in planned}
    return [
        Layer(s.name, s.op_type, s.kernel, s.summary, flops.get((s.name, s.kernel), 0), float(time))
        for s, time in zip(steps, np.median(runs[1:], axis=0))
    ]
