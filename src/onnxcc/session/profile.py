"""The file that `enable_profiling` asks for: when each run began and how long it took."""

import json
import os
import threading
import time
from pathlib import Path


class Profile:
    """Events in Chrome's trace format, under onnxruntime's names."""

    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start_ns % 10**9}.json"
        self._events: list[dict[str, object]] = []

    def add(self, name: str, begun_ns: int) -> None:
        """Record an event that ends now."""
        times = {
            "ts": (begun_ns - self.start_ns) // 1000,
            "dur": (time.time_ns() - begun_ns) // 1000,
        }
        place = {"pid": os.getpid(), "tid": threading.get_native_id()}
        self._events.append({"cat": "Session", "ph": "X", "name": name, **times, **place})

    def save(self) -> str:
        Path(self._path).write_text(json.dumps(self._events))
        return self._path
