"""The armnn format in the real Arm NN: Debian's python3-pyarmnn, on its reference backend."""

import subprocess
from pathlib import Path

import mobile_models
import numpy as np
import pytest
import small_models
from converted import Lite, assert_close, quantized, random_feed
from text_models import floats, parse, prepare, run

import onnxcc
from onnxcc.tools.convert.litert.constant_gather import taken
from onnxcc.tools.convert.litert.network import Node, topological

PYTHON = "/usr/bin/python3"


def assert_right_in_armnn(model, folder, tolerance, feed=None, **options):
    """The file must be right in LiteRT too, which is where the export checks it."""
    feed = feed or random_feed(model)
    lite = Lite(model, feed, format="armnn", **options)
    reference = prepare(model, **options)
    expected = dict(zip((x.name for x in reference.model.graph.outputs), run(reference, **feed)))
    for name, actual in lite.interpreter.get_signature_runner()(**feed).items():
        assert_close(actual, expected[name], tolerance)
    if not Path("/usr/lib/python3/dist-packages/pyarmnn").exists():
        pytest.skip("needs python3-pyarmnn")
    (folder / "model.tflite").write_bytes(lite.data)
    np.savez(folder / "inputs.npz", **feed)
    script = Path(__file__).with_name("run_armnn.py")
    command = [PYTHON, "-I", script, "model.tflite", "inputs.npz", "outputs.npz"]
    subprocess.run(command, cwd=folder, check=True)
    with np.load(folder / "outputs.npz") as results:
        for name, array in expected.items():
            assert_close(results[name], array, tolerance)


def layer(body, **weights):
    return parse(f"g (float[2, 4, 10, 12] x) => (float[] y) {{ {body} }}", 20, **weights)


@pytest.mark.parametrize("make", [mobile_models.keyword_spotter, mobile_models.mobilenet])
def test_float_classifiers(make, tmp_path):
    assert_right_in_armnn(make(), tmp_path, 1e-5)


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_keyword_spotter_in_int8(per_channel, tmp_path):
    net = mobile_models.keyword_spotter()
    int8 = quantized(net, random_feed(net), per_channel=per_channel)
    assert_right_in_armnn(int8, tmp_path, 2.5 / 255)  # two steps


def test_int8_padding_holds_the_zero_point(tmp_path):
    body = "y = Conv <group = 4, pads = [1, 1, 1, 1], strides = [2, 2]> (x, w)"
    net, feed = layer(body, w=floats(4, 1, 3, 3)), {"x": abs(floats(2, 4, 10, 12))}
    assert_right_in_armnn(quantized(net, feed, per_channel=True), tmp_path, 2.5 / 255, feed)


@pytest.mark.parametrize("output", ["head", "output0"])
def test_a_detector_before_and_after_its_decode(output, tmp_path):
    assert_right_in_armnn(mobile_models.detector(), tmp_path, 1e-5, output=output)


@pytest.mark.parametrize("ratio", [0.25, 0.375])
def test_matting(ratio, tmp_path):
    states = {f"r{k}i": floats(1, 4, int(32 * ratio), int(48 * ratio), seed=k) for k in range(1, 5)}
    feed, frozen = {"src": floats(1, 3, 32, 48), **states}, f"downsample_ratio->[{ratio}]"
    net = small_models.matting()
    assert_right_in_armnn(net, tmp_path, 1e-5, feed, freeze_placeholder_with_value=frozen)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("transform", ["half_pixel", "align_corners", "asymmetric"])
def test_resizes(mode, transform, tmp_path):
    body = f'y = Resize <mode = "{mode}", coordinate_transformation_mode = "{transform}"> (x,,, s)'
    assert_right_in_armnn(layer(body, s=[2, 4, 23, 8]), tmp_path, 1e-5)


@pytest.mark.parametrize(
    "body",
    [
        "a = Abs(x)  b = Sub(x, a)  c = Elu(b)  d = PRelu(c, slope)  y = Gelu(d)",
        "a = Conv <group = 2> (x, w)  y = ConvTranspose <strides = [2, 2]> (a, w, bias)",
        'a = Pad <mode = "reflect"> (x, pads)  '
        "y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (a)",
        "a = ReduceMax(x, axes)  b = ReduceMin(x, axes)  c = ReduceSum(x, axes)  y = Sum(a, b, c)",
        "a = Transpose <perm = [0, 1, 3, 2]> (x)  y = MatMul(x, a)",
        "y = Gather <axis = 3> (x, pads)",
    ],
)
def test_operators_that_the_parser_lacks_are_rewritten(body, tmp_path):
    weights = {"w": floats(4, 2, 3, 3), "bias": floats(2), "slope": floats(4, 1, 1)}
    net = layer(body, **weights, pads=[0, 0, 2, 2, 0, 0, 2, 4], axes=[1, 3])
    assert_right_in_armnn(net, tmp_path, 1e-5)


def test_an_input_of_bytes(tmp_path):
    feed = {"x": np.arange(960).astype(np.uint8).reshape(2, 4, 10, 12)}
    assert_right_in_armnn(layer("y = Relu(x)"), tmp_path, 0, feed, input="x{u8}")


def test_the_slices_of_a_resize_do_not_grow_with_the_image():
    def operators(width):
        x = Node("INPUT", (), (1, 2, width, 3), np.dtype(np.float32))
        return len(topological([taken(x, 2, np.arange(width * 8 // 3) * 3 // 8)]))

    assert operators(96) == operators(1920)


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("root = Sqrt(x)  y = Neg(root)", {}, '"root" needs SQRT, which Arm NN'),
        ("y = Conv(x, x)", {}, "weights that are no constants"),
        ("y = ReduceMean <keepdims = 0> (x)", {}, "on 0 axes"),
        ("y = Relu(x)", {"compress_to_fp16": True}, "Leave out --compress_to_fp16"),
    ],
)
def test_what_it_cannot_compute_is_refused(body, options, message, tmp_path):
    with pytest.raises(onnxcc.Error, match=message):
        onnxcc.export(layer(body), tmp_path / "m.tflite", format="armnn", **options)
    assert not list(tmp_path.iterdir())
