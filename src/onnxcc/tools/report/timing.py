"""Times one engine. As a program, it serves `benchmark` from a process of its own."""

from __future__ import annotations

import os
import pickle
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

from onnxcc.base.errors import Error
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.tools.data.files import Feed
from onnxcc.tools.report import peers


def repeated(call: Callable[[], object], seconds: float) -> list[float]:
    """The times of calls that take about `seconds` in all, after one that warms the caches."""
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return times


def _load(engine: str, source: Source, options: Options, feed: Feed) -> peers.Run:
    if engine == "onnxruntime":
        return peers.load_onnxruntime(source.path, options.threads or 0)
    if engine == "openvino":
        return peers.load_openvino(source.path, options.threads or 0, feed, options.precision)
    if engine == "litert":
        return peers.load_litert(source.path, options.threads or 1)
    from onnxcc.runtime.model import Model

    return Model(source, options).run


def _peak_bytes() -> int:
    # getrusage would count the parent's memory from before the exec as well.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def _serve() -> None:
    """Answer a job with its outputs, then each duration with the median time and peak memory."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an engine or a plug-in prints must not get among the replies.

    def reply(value: object) -> None:
        pickle.dump(value, replies)
        replies.flush()

    try:
        engine, source, options, feed = pickle.load(sys.stdin.buffer)
        run = _load(engine, source, options, feed)
        reply(run(feed))
        while True:
            times = repeated(lambda: run(feed), pickle.load(sys.stdin.buffer))
            reply((statistics.median(times), _peak_bytes()))
    except Error as error:
        reply(error)
    except (EOFError, KeyboardInterrupt):
        return


if __name__ == "__main__":
    _serve()
