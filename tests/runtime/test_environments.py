"""Compiling works under odd paths and signal settings, and within a container's limits."""

import errno
import mmap
import os
import signal

import numpy as np
import pytest
from text_models import parse

import onnxcc
from onnxcc.compiler.codegen.tables import Tables
from onnxcc.runtime import cpus, native, toolchain

MODEL = parse("g (float[4] x) => (y) { y = Add(x, w) }", w=np.arange(4, dtype=np.float32))


def assert_compiles():
    y = onnxcc.compile(MODEL).run({"x": np.ones(4, np.float32)})["y"]
    np.testing.assert_array_equal(y, [1, 2, 3, 4])


def test_any_path_will_do(tmp_path, monkeypatch):
    folder = tmp_path / "16:00 CORP\\me #$x"
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    native.glue.__wrapped__()
    assert_compiles()
    onnxcc.export(MODEL, folder / "c", name="net", library=True)
    assert (folder / "c" / "libnet.a").stat().st_size


def test_with_sigchld_ignored_success_and_failure_are_both_seen(compiles, tmp_path):
    (tmp_path / "bad.c").write_text("not C")
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert_compiles()
        with pytest.raises(onnxcc.UsageError, match="unknown type name"):
            toolchain.build_library([tmp_path / "bad.c"], tmp_path / "bad.so")
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert_compiles()
    assert len(compiles) == 1


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (Tables, "write_weights", MemoryError()),
        (mmap, "mmap", OSError(errno.ENOMEM, "Cannot allocate memory")),
        (toolchain, "run_program", OSError(errno.ENOMEM, "Cannot allocate memory")),
    ],
)
def test_a_lack_of_memory_is_named_and_does_no_harm(compiles, monkeypatch, owner, name, error):
    def fail(*arguments, **keywords):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, fail)
        with pytest.raises(onnxcc.UsageError, match="ran out of memory"):
            onnxcc.compile(MODEL)
    assert_compiles()


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {}, 5),
        ("0::/", {"cpu.max": "max 100000"}, 5),
        ("0::/", {"cpu.max": "900000 100000"}, 5),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "30000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 5),
    ],
)
def test_default_threads_follow_affinity_and_quota(
    tmp_path, monkeypatch, membership, files, threads
):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cpus, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cpus, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 5, 6, 7})
    assert onnxcc.compile(MODEL).threads == threads
