"""Integer inputs and outputs, in the ONNX file, the C header and LiteRT."""

import re

import numpy as np
import onnx
import pytest
from converted import Lite
from PIL import Image
from quantized_models import batches, branches, chain, snr
from text_models import floats, parse, run

import onnxcc


def annotated(model):
    """Each port's scale and zero point, read as another tool would."""
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    return {
        note.tensor_name: [
            stored[{each.key: each.value for each in note.quant_parameter_tensor_names}[key]]
            for key in ("SCALE_TENSOR", "ZERO_POINT_TENSOR")
        ]
        for note in model.graph.quantization_annotation
    }


def integers(real, scale, zero):
    limits = np.iinfo(zero.dtype)
    return (np.rint(real / scale) + zero).clip(limits.min, limits.max).astype(zero.dtype)


@pytest.mark.parametrize("io_type", [None, "uint8"])
@pytest.mark.parametrize("all_integer", [False, True])
def test_ports_are_integers_that_stand_for_the_floats(tmp_path, io_type, all_integer):
    path, data = tmp_path / "q.onnx", batches()
    options = {"integer_io": True, "io_type": io_type, "all_integer": all_integer}
    result = onnxcc.quantize(chain(), path, *data, **options)
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    scales = annotated(model)
    assert {name: list(port[:2]) for name, port in result.scales.items()} == scales
    x = integers(data[0]["x"], *scales["x"])
    (y,) = run(model, x=x)
    assert x.dtype == y.dtype == (io_type or "int8")
    scale, zero = scales["y"]
    assert snr(scale * (y - zero.astype(float)), run(chain(), **data[0])[0]) > 30

    lite = Lite(model, {"x": x})
    assert np.abs(lite.run(x=x)[0] - y.astype(int)).max() <= 2
    ports = lite.interpreter.get_input_details() + lite.interpreter.get_output_details()
    assert {port["name"]: list(port["quantization"]) for port in ports} == scales
    if all_integer:
        assert all(each["dtype"] != np.float32 for each in lite.interpreter.get_tensor_details())


def test_the_header_has_the_scales(tmp_path):
    result = onnxcc.quantize(branches(), tmp_path / "q.onnx", *batches(), integer_io=True)
    onnxcc.export(result.path, tmp_path / "c", name="net", check=False)
    macros = dict(re.findall(r"#define (\w+) \(?([-+.\de]+)", (tmp_path / "c/net.h").read_text()))
    for stem, name in (("NET_INPUT_X", "x"), ("NET_OUTPUT_Y", "y")):
        assert np.float32(macros[f"{stem}_SCALE"]) == result.scales[name].scale
        assert int(macros[f"{stem}_ZERO_POINT"]) == result.scales[name].zero_point


def test_a_type_alone_is_refused(tmp_path):
    with pytest.raises(onnxcc.Error, match="--integer-io"):
        onnxcc.quantize(chain(), tmp_path / "q.onnx", *batches(), io_type="uint8")


def test_the_commands_quantize_floats_and_images_for_an_integer_input(tmp_path):
    text = "g (float[1, 3, 8, 8] x) => (float[1, 4, 8, 8] y) { y = Conv(x, w) }"
    model, path = parse(text, w=floats(4, 3, 1, 1)), tmp_path / "q.onnx"
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "photo.png")
    x = pixels.transpose(2, 0, 1)[None] / np.float32(255)
    result = onnxcc.quantize(model, path, {"x": 4 * x - 1}, integer_io=True, all_integer=True)
    (expected,) = run(onnx.load(path), x=integers(x, *annotated(onnx.load(path))["x"]))
    for data in (tmp_path / "photo.png", {"x": x}):
        assert np.abs(onnxcc.run(result.path, data)[0]["y"] - expected.astype(int)).max() <= 1


def test_the_annotations_survive_simplifying(tmp_path):
    path, simpler = tmp_path / "q.onnx", tmp_path / "simpler.onnx"
    onnxcc.quantize(branches(), path, *batches(), integer_io=True, all_integer=True)
    onnxcc.simplify(path, simpler)
    assert annotated(onnx.load(simpler)) == annotated(onnx.load(path))
