"""The export command for LiteRT and OpenVINO: its files, its check and its refusals."""

import sys
from pathlib import Path

import mobile_models
import numpy as np
import onnx
import pytest
import small_models
from converted import assert_close, quantized, random_feed
from text_models import floats, parse, run

import onnxcc
from onnxcc.extras import import_openvino
from onnxcc.tools.convert import driver
from onnxcc.tools.verify import peers

FILES = pytest.mark.parametrize("file", ["m.tflite", "m.xml"])


@pytest.fixture
def spotter(command):
    onnx.save(mobile_models.keyword_spotter(), "kws.onnx")
    return "kws.onnx"


def names():
    return sorted(path.name for path in Path().iterdir())


def test_litert_is_checked_and_reported(command, spotter):
    out = command("export", spotter, "-o", "m.tflite", "--format", "litert").out
    assert "In litert its results are within" in out
    assert all(name in out for name in ("GPU delegate", "NNAPI delegate", "Arm NN parser"))
    assert names() == ["kws.onnx", "m.tflite"]


def test_an_old_mo_command_line(command):
    onnx.save(net := small_models.classifier(), "net.onnx")
    flags = ["--input_shape", "[1,3,24,32]", "--reverse_input_channels", "--scale", "2"]
    command("export", "net.onnx", "-o", "m.xml", *flags, "--mean_values", "[1,2,3]")
    assert names() == ["m.bin", "m.xml", "net.onnx"]
    feed = {"images": floats(1, 3, 24, 32)}
    (expected,) = run(net, images=(feed["images"][:, ::-1] - np.float32([[[1]], [[2]], [[3]]])) / 2)
    assert_close(peers.load_openvino(Path("m.xml"), 1, feed)(feed)["scores"], expected, 1e-5)
    assert sys.modules["openvino_telemetry"] is None


def test_ir_keeps_free_sizes_and_bounds(tmp_path):
    path = tmp_path / "m.xml"
    onnxcc.export(small_models.classifier(), path, input="images[?,3,16..64,32]", check=False)
    shape = import_openvino().Core().read_model(path).input("images").get_partial_shape()
    assert str(shape) == "[?,3,16..64,32]"


@FILES
def test_float16_weights_pass_the_check_and_halve_the_files(file, tmp_path):
    net = parse("g (float[1, 128] x) => (float[] y) { y = MatMul(x, w) }", w=floats(128, 128))
    written = onnxcc.export(net, tmp_path / file, compress_to_fp16=True)
    assert written.error < 1e-5
    assert written.files[-1].stat().st_size < 2.1 * 128 * 128


@FILES
@pytest.mark.parametrize("check", [False, True])
def test_only_the_check_compiles_and_only_once(file, check, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    net = parse("g (float[2, 8] x) => (float[] y) { a = Relu(x)  y = Floor(a) }")
    onnxcc.export(net, tmp_path / file, {"x": floats(2, 8) * 9}, check=check)
    assert len(list(tmp_path.rglob("*.so"))) == check


@FILES
def test_a_quantized_model_passes_the_check(file, tmp_path):
    feed = random_feed(net := mobile_models.keyword_spotter())
    assert onnxcc.export(quantized(net, feed), tmp_path / file, feed).error < 0.05


@FILES
def test_wrong_results_leave_the_old_file(file, command, spotter, monkeypatch):
    def spoilt(source, options):
        prepared = simplified(source, options)
        prepared.model.graph[-1].op_type = "Sigmoid"
        return prepared

    simplified = driver._simplified
    monkeypatch.setattr(driver, "_simplified", spoilt)
    Path(file).write_text("old")
    assert 'Output "probabilities" differs' in command("export", spotter, "-o", file, status=1).err
    assert (names(), Path(file).read_text()) == (["kws.onnx", file], "old")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "m.bin", "--format", "litert"], "Give -o NAME.tflite"),
        (["-o", "other.xml"], "belongs to no IR"),
        (["-o", "absent/m.tflite"], "cannot write"),
        (["-o", "m.tflite", "--library"], "are for a C project"),
        (["-o", "m.tflite", "--tolerance", "nan"], "Give 0 or more"),
    ],
)
def test_mistakes(arguments, message, command, spotter):
    Path("other.bin").write_text("mine")
    assert message in command("export", spotter, *arguments, status=1).err
    assert names() == ["kws.onnx", "other.bin"]


def test_free_sizes_are_named(tmp_path):
    with pytest.raises(onnxcc.Error, match=r'axis 2 of "images".*\n.*"images\[SIZE,3,SIZE,SIZE\]"'):
        onnxcc.export(small_models.classifier(), tmp_path / "m.tflite")


def test_an_operator_that_litert_lacks_is_named_unless_it_is_cut_off(tmp_path):
    net = parse("g (float[3, 3] x) => (float[] y) { r = Relu(x)  [volume] d = Det(r)  y = Neg(d) }")
    with pytest.raises(onnxcc.UnsupportedError, match=r'^[^\n]*: Det "volume" cannot be written'):
        onnxcc.export(net, tmp_path / "m.tflite")
    assert onnxcc.export(net, tmp_path / "m.tflite", output="r", check=False).operators == {
        "RELU": 1
    }


def test_a_plugins_operator_over_tensors_is_exported(tmp_path):
    examples = small_models.ROOT / "examples/reorg"
    plugin, path = examples / "with_tensors.py", tmp_path / "m.tflite"
    written = onnxcc.export(small_models.reorg(), path, plugin=plugin, input_shape="[1,3,32,32]")
    assert written.error < 1e-5


def test_litert_is_a_peer_in_bench():
    result = onnxcc.bench(small_models.classifier(), against="litert", seconds=0.01, threads=1)
    assert result.engines["litert"].difference < 1e-5
