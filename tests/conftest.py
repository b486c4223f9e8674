"""Keeps the tests out of the user's cache, and the peers from reporting home."""

import os
import sys
import tempfile
from typing import NamedTuple

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules.setdefault("openvino_telemetry", None)


def pytest_configure(config):
    # Workers inherit the folder, so that what one has compiled serves the others.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="onnxcc-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["XDG_CACHE_HOME"] = folder.name


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capfd, monkeypatch, tmp_path):
    """Runs the command line in this process, from a temporary folder."""
    from onnxcc.cli import main

    def run(*arguments, status=0):
        capfd.readouterr()
        done = Finished(main([str(each) for each in arguments]), *capfd.readouterr())
        assert done.status == status, done
        return done

    monkeypatch.chdir(tmp_path)
    return run
