import errno
import os
import signal
import subprocess
import sys

import pytest

from onnxcc.base.errors import ModelError
from onnxcc.runtime import cache

BLOB = bytes(range(256)) * 8192
PROCESS = """
import os, signal, sys, time
from onnxcc.runtime import cache
def build(folder):
    print("built", flush=True)
    (folder / "blob").write_bytes(b"whole")
    if sys.argv[1] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.3)
with cache.entry("key", build) as folder:
    assert (folder / "blob").read_bytes() == b"whole"
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write(folder):
    (folder / "blob").write_bytes(BLOB)


def use(key="key", build=write, **keywords):
    with cache.entry(key, build, **keywords) as folder:
        assert (folder / "blob").read_bytes() == BLOB
    return folder


def test_builds_once_in_a_private_folder(tmp_path, monkeypatch):
    folder = use()
    assert folder.is_relative_to(tmp_path) and folder.parent.stat().st_mode & 0o077 == 0
    os.utime(folder / "blob")
    assert use() == folder
    monkeypatch.setattr(cache, "_checksum", None)
    assert use() == folder


def flip(path):
    with path.open("r+b") as file:
        file.write(b"\xff")


@pytest.mark.parametrize("name", ["blob", ".record"])
@pytest.mark.parametrize("damage", [flip, os.unlink, lambda path: os.truncate(path, 5)])
def test_damage_is_rebuilt(name, damage):
    folder = use()
    damage(folder / name)
    assert [use()] == list(cache.cache_folder().iterdir()) != [folder]


def test_a_stale_entry_stays_valid_while_in_use():
    with cache.entry("key", write) as old:
        assert use(fresh=lambda folder: False) != old
        assert (old / "blob").read_bytes() == BLOB


def test_entries_that_others_could_write_are_not_trusted():
    folder = use()
    folder.parent.chmod(0o777)
    assert use() != folder


def test_least_recently_used_goes_first(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3.5 * len(BLOB))
    with cache.entry("held", write) as held:
        first, second = use("first"), use("second")
        for age, folder in enumerate((held, first, second)):
            os.utime(folder / ".lock", (age, age))
        use("first")
        third = use("third")
        assert set(cache.cache_folder().iterdir()) == {held, first, third}


def test_processes_share_one_build():
    command = [sys.executable, "-c", PROCESS, "wait"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert b"".join(process.communicate()[0] for process in processes) == b"built\n"
    assert [process.returncode for process in processes] == [0, 0, 0]


def test_a_killed_build_is_replaced():
    assert subprocess.run([sys.executable, "-c", PROCESS, "kill"]).returncode == -signal.SIGKILL
    assert [use()] == list(cache.cache_folder().iterdir())


def test_a_failed_build_is_raised_and_leaves_nothing():
    def build(folder):
        raise ModelError("wrong")

    with pytest.raises(ModelError):
        use(build=build)
    assert not list(cache.cache_folder().iterdir())


@pytest.mark.parametrize(
    "error", [OSError(errno.EROFS, "read-only"), RuntimeError(os.strerror(errno.ENOSPC))]
)
def test_a_full_or_read_only_cache_builds_elsewhere(error):
    def build(folder):
        if folder.parent == cache.cache_folder():
            raise error
        write(folder)

    assert not use(build=build).exists()
    assert not list(cache.cache_folder().iterdir())


def test_an_unusable_cache_folder_builds_elsewhere(tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert not use().exists()


def test_fingerprint_follows_the_sources(tmp_path, monkeypatch):
    source = tmp_path / "onnxcc" / "runtime" / "cache.py"
    source.parent.mkdir(parents=True)
    source.write_text("one")
    monkeypatch.setattr(cache, "__file__", str(source))
    before = cache.toolchain_fingerprint.__wrapped__()
    assert cache.toolchain_fingerprint.__wrapped__() == before
    source.write_text("edited")
    assert cache.toolchain_fingerprint.__wrapped__() != before
