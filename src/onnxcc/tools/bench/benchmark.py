"""Times a model and other engines. Each runs in its own process, in interleaved rounds."""

import dataclasses
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from onnxcc.base.containers import shape_of
from onnxcc.base.errors import UnsupportedError, UsageError, quote
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.runtime.manifest import Layer
from onnxcc.runtime.model import Model
from onnxcc.tools.bench.worker import Worker
from onnxcc.tools.data.files import Feed
from onnxcc.tools.data.samples import Data, samples
from onnxcc.tools.verify.compare import compare_values

_PEERS = ("onnxruntime", "openvino", "litert", "mnn", "ncnn")
_ROUNDS = 5
_SETTLE = 0.15  # seconds to wait for the previous engine's threads to stop spinning


@dataclass(frozen=True)
class Timing:
    """The median time of a run, the peak memory, and the outputs' error against onnxcc's."""

    seconds: float
    peak_bytes: int
    difference: float


@dataclass
class Benchmark:
    """`engines` starts with onnxcc. `refusals` has the error of each engine that cannot run it."""

    model: str
    threads: int
    shapes: dict[str, list[int]]
    engines: dict[str, Timing] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    core_peak_flops: float | None = None

    @property
    def speedup(self) -> float | None:
        """How many times as fast onnxcc is as the fastest other engine."""
        ours, *peers = (each.seconds for each in self.engines.values())
        return min(peers) / ours if peers else None


def bench(
    source: Source,
    options: Options,
    data: Sequence[Data],
    layers: bool,
    against: Sequence[str],
    seconds: float,
    to_litert: Callable[[Source, Feed, Path], Source],
) -> Benchmark:
    """`to_litert` converts the model to a .tflite file in a folder, at the feed's shapes."""
    for engine in set(against) - set(_PEERS):
        raise UsageError(
            f"--against: there is no engine {quote(engine)}. Give {', '.join(_PEERS)}."
        )
    if not 0 < seconds < math.inf:
        raise UsageError(f"--seconds is {seconds}. Give a time above 0.")
    model = Model(source, options)
    feed = next(samples(source, options, data, model.inputs))
    # This fills the cache, so that the worker's peak memory excludes compiling.
    names = list(model.run(feed))
    options = dataclasses.replace(options, threads=model.threads)
    shapes = {name: shape_of(value) for name, value in feed.items() if value is not None}
    result = Benchmark(source.label, model.threads, shapes)
    with ExitStack() as stack:
        files = {"onnxcc": (source, options)}
        if against:
            from onnxcc.tools.verify.probe import Probe

            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            probe = Probe(source, options, folder)
            plain = (
                probe.with_outputs(probe.outputs),
                Options(threads=model.threads, precision=options.precision),
            )
            files |= dict.fromkeys(against, plain)
        workers, outputs = {engine: Worker(engine, stack) for engine in files}, {}
        for engine, worker in workers.items():
            try:
                file, settings = files[engine]
                file = to_litert(file, feed, folder) if engine == "litert" else file
                outputs[engine] = worker.ask((engine, file, settings, feed, names))
            except UnsupportedError as error:
                if engine not in _PEERS:
                    raise
                result.refusals[engine] = str(error)
        rounds: dict[str, list[tuple[float, int]]] = {engine: [] for engine in outputs}
        for engine in [*outputs] * _ROUNDS:
            time.sleep(_SETTLE * (len(outputs) > 1 and model.threads > 1))
            rounds[engine].append(workers[engine].ask(seconds / _ROUNDS))
    for engine, measured in rounds.items():
        times, peaks = zip(*measured)
        difference = _difference(outputs["onnxcc"], outputs[engine])
        result.engines[engine] = Timing(statistics.median(times), max(peaks), difference)
    if layers:
        from onnxcc.tools.bench.peak import peak_flops
        from onnxcc.tools.inspect.inspection import planned_layers
        from onnxcc.tools.inspect.profiler import timed

        result.layers = timed(planned_layers(source, options, feed), model, feed, seconds)
        result.core_peak_flops = peak_flops()
    return result


def _difference(ours: Feed, theirs: Feed) -> float:
    errors = (
        compare_values(n, x, theirs[n], 0).error if n in theirs else math.inf
        for n, x in ours.items()
    )
    return max(errors, default=0.0)
