"""A cached build serves only the bytes, the processor and the onnxcc that it was made for."""

import os
import platform
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from text_models import parse

import onnxcc
from onnxcc.base import sources
from onnxcc.custom import Operators, Result, call_c
from onnxcc.runtime import cache, file_hashes

TEXT = "g (int64 k) => (y) { y = Gather(w, k) }"


def table(value):
    return parse(TEXT, w=np.full(300_000, value, np.float32))


def first(path, **options):
    return onnxcc.compile(path, **options).run({"k": 0})["y"]


def test_a_large_file_is_hashed_once_and_again_when_it_changes(tmp_path, monkeypatch):
    hashed, digest = [], sources.Source.digest
    monkeypatch.setattr(sources.Source, "digest", lambda self: hashed.append(1) or digest(self))
    monkeypatch.setattr(file_hashes, "_SETTLED", 0)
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


@pytest.mark.parametrize("external", [True, False])
@pytest.mark.parametrize("in_memory", [True, False])
def test_writes_through_one_memory_map_are_noticed(tmp_path, monkeypatch, external, in_memory):
    monkeypatch.setattr(file_hashes, "_SETTLED", 0)
    with tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else tmp_path) as folder:
        path = Path(folder, "m.onnx")
        onnx.save(table(1), path, save_as_external_data=external, location="w.bin")
        file = path.with_name("w.bin") if external else path
        start = file.read_bytes().index(np.float32([1, 1]).tobytes())
        weights = np.memmap(file, np.float32, "r+", start, 1)
        for value in (2, 3):
            weights[0] = value
            assert first(path) == value


def test_a_change_to_a_plugins_header_is_noticed(compiles, tmp_path):
    header, operators = tmp_path / "a:value.h", Operators()
    source = f'#include "{header}"\nstatic int value(float *y) {{ *y = VALUE; return 0; }}'
    operators.op("Gather")(lambda w, k: call_c(source, "value", [], Result((), np.float32)))
    for value in (2, 3, 3):
        header.write_text(f"#define VALUE {value}\n")
        assert first(table(0), plugin=operators) == value
    assert len(compiles) == 2
