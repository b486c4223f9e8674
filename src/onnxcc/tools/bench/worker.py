"""Runs and times an engine in a subprocess, which isolates its memory and its crashes."""

import os
import pickle
import re
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from onnxcc.base.errors import Error, UnsupportedError
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.tools.data.files import Feed
from onnxcc.tools.timer import repeated
from onnxcc.tools.verify import edge_peers, peers


class Worker:
    """Starts this module as a subprocess, and exchanges pickled requests and replies with it."""

    def __init__(self, engine: str, stack: ExitStack) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        self._engine = engine
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(self._process)
        stack.callback(self._process.kill)

    def ask(self, request: object) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        try:
            pickle.dump(request, requests)
            requests.flush()
            reply = pickle.load(replies)
        except EOFError, BrokenPipeError:
            status = self._process.wait()
            raise UnsupportedError(f"{self._engine} crashed with status {status}") from None
        if isinstance(reply, Error):
            raise reply
        return reply


def _load(
    engine: str, source: Source, options: Options, feed: Feed, outputs: list[str]
) -> peers.Run:
    half = options.precision not in (None, "f32")
    if load := {"mnn": edge_peers.load_mnn, "ncnn": edge_peers.load_ncnn}.get(engine):
        assert source.path is not None
        return load(source.path, options.threads or 1, feed, outputs, half)
    if engine == "onnxruntime":
        return peers.load_onnxruntime(source.path, options.threads or 0)
    if engine == "openvino":
        precision = "bf16" if half else "f32"
        return peers.load_openvino(source.path, options.threads or 0, feed, precision)
    if engine == "litert":
        return peers.load_litert(source.path, options.threads or 1)
    from onnxcc.runtime.model import Model

    return Model(source, options).run


def _peak_bytes() -> int:
    # getrusage would count the parent's memory from before the exec as well.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def _serve() -> None:
    """Reply to a model with its outputs, then to each duration with (median time, peak bytes)."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Keep what an engine or a plug-in prints out of the replies.

    def reply(value: object) -> None:
        pickle.dump(value, replies)
        replies.flush()

    try:
        engine, source, options, feed, outputs = pickle.load(sys.stdin.buffer)
        run = _load(engine, source, options, feed, outputs)
        reply(run(feed))
        while True:
            times = repeated(lambda: run(feed), pickle.load(sys.stdin.buffer))
            reply((statistics.median(times), _peak_bytes()))
    except Error as error:
        reply(error)
    except EOFError, KeyboardInterrupt:
        return


if __name__ == "__main__":
    _serve()
