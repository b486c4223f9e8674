"""Measures the time of each layer of a model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxcc.runtime.manifest import Layer
from onnxcc.runtime.model import Model
from onnxcc.tools.data.files import Feed
from onnxcc.tools.timer import repeated

_MOST_RUNS = 1000  # timings kept, which bounds the memory for a tiny model


def timed(planned: Sequence[Layer], model: Model, feed: Feed, seconds: float) -> list[Layer]:
    """The layers of the build that runs `feed`, each with its median time and its FLOPs."""
    executable, _ = model.execute(feed)
    arrays, steps = model.arrays(feed), executable.manifest.layers
    runs: list[np.ndarray] = []

    def run() -> None:
        runs.append(np.zeros(len(steps)))
        executable.run(arrays, runs[-1])
        del runs[:-_MOST_RUNS]

    repeated(run, seconds)
    # Match by name, since the data may have selected another build variant than the planned one.
    flops = {(layer.name, layer.kernel): layer.flops for layer in planned}
    return [
        replace(s, flops=flops.get((s.name, s.kernel), 0), seconds=float(time))
        for s, time in zip(steps, np.median(runs[1:], axis=0))
    ]
