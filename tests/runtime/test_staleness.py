"""A cached build serves only the bytes, the processor and the onnxcc that it was made for."""

import os
import platform

import numpy as np
import onnx
import pytest
from text_models import parse

import onnxcc
from onnxcc import sources
from onnxcc.runtime import cache, pinning

TEXT = "g (int64 k) => (y) { y = Gather(w, k) }"


def table(value):
    return parse(TEXT, w=np.full(300_000, value, np.float32))


def first(path, **options):
    return onnxcc.compile(path, **options).run({"k": 0})["y"]


def test_a_large_file_is_hashed_once_and_again_when_it_changes(tmp_path, monkeypatch):
    hashed, digest = [], sources.Source.digest
    monkeypatch.setattr(sources.Source, "digest", lambda self: hashed.append(1) or digest(self))
    monkeypatch.setattr(pinning, "_SETTLED", 0)
    path = tmp_path / "m.onnx"
    onnx.save(table(1), path)
    assert (first(path), first(path), len(hashed)) == (1, 1, 1)
    before = path.stat()
    onnx.save(table(2), path)  # in place, of the same size, and then given its old times
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first(path) == 2


def test_new_external_weights_are_noticed(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(table(1), path, save_as_external_data=True, location="w.bin")
    assert first(path) == 1
    np.full(300_000, 2, np.float32).tofile(tmp_path / "w.bin")
    assert first(path) == 2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs two targets that both run")
def test_another_processor_or_version_has_its_own_build(compiles, monkeypatch):
    model = table(3)
    assert [first(model, target=name) for name in ("x86-64", "scalar", "x86-64")] == [3, 3, 3]
    assert len(compiles) == 2
    monkeypatch.setattr(cache, "toolchain_fingerprint", lambda: "another version")
    assert (first(model, target="x86-64"), len(compiles)) == (3, 3)
