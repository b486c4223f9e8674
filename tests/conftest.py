"""Keeps the tests out of the user's cache, and the peers from reporting home."""

import os
import sys
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules.setdefault("openvino_telemetry", None)


def pytest_configure(config):
    # Workers inherit the folder, so that what one has compiled serves the others.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="onnxcc-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["XDG_CACHE_HOME"] = folder.name
