"""No command or call writes over a file that it reads."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from text_models import floats, parse

import onnxcc
from onnxcc.base import files
from onnxcc.frontend import graph


def save_model(location):
    model = parse("g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }", w=floats(32, 32))
    onnx.save(model, "m.onnx", save_as_external_data=True, location=location)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("w.bin")
    Path("data/inner").mkdir(parents=True)
    for name in ("in.npz", "a=b.npz", "data/inner/s.npz"):
        np.savez(name, x=floats(1, 32))
    for name in ("plugin.py", "w.xml"):
        Path(name).write_text("# kept")
    os.symlink("in.npz", "soft.npz")
    os.link("in.npz", "hard.npz")
    os.symlink("m.onnx", "m.tflite")


@pytest.mark.parametrize(
    "line",
    [
        "run m.onnx x=in.npz -o in.npz",
        "run m.onnx x=a=b.npz -o a=b.npz",
        "run m.onnx in.npz -o soft.npz",
        "run m.onnx soft.npz -o hard.npz",
        "run m.onnx in.npz -o absent/../in.npz",
        "run m.onnx data -o data/inner/s.npz",
        "run m.onnx x=data/inner -o data/inner/s.npz",
        "simplify m.onnx -o w.bin",
        "simplify m.onnx --plugin plugin.py -o plugin.py",
        "inspect m.onnx --backends native,plugin.py --mermaid plugin.py",
        "inspect m.onnx --html w.bin",
        "quantize m.onnx in.npz -o w.bin",
        "quantize m.onnx in.npz --validation data -o data/inner/s.npz",
        "export m.onnx -o w.xml",
        "export m.onnx -o m.tflite",
    ],
)
def test_a_command_refuses(command, line):
    before = contents()
    assert "is an input of this command" in command(*line.split(), status=1).err
    assert contents() == before


def test_an_earlier_result_is_replaced_even_in_the_data_folder(command):
    for _ in range(2):
        command("simplify", "m.onnx", "-o", "simple.onnx")
        command("inspect", "m.onnx", "data", "--shapes-only", "--mermaid", "data/inner/chart.txt")
    assert "MatMul" in Path("data/inner/chart.txt").read_text()


def test_a_graph_replaces_its_model_but_not_the_weights_alone():
    loaded = onnxcc.load("m.onnx")
    for each in (loaded, loaded.cut(outputs=["y"])):
        with pytest.raises(onnxcc.UsageError, match="is an input"):
            each.save("w.bin")
    loaded.save("m.onnx")
    assert not onnx.load("m.onnx", load_external_data=False).graph.initializer[0].external_data


def test_the_weights_file_of_a_saved_model_is_checked_too():
    save_model("old.onnx.data")
    Path("old.onnx").touch()
    before, model = contents(), onnxcc.load("m.onnx").model
    with files.protecting(onnxcc.base.sources.resolve("m.onnx").files):
        with pytest.raises(onnxcc.UsageError, match="is an input"):
            graph.save(model, "old.onnx", inline_bytes=0)
        assert contents() == before
