"""QDQ models as LiteRT's integer operators."""

import mobile_models
import numpy as np
import onnx
import pytest
from converted import Lite, checked, quantized, random_feed
from onnx import numpy_helper
from onnxruntime.quantization import QuantType
from text_models import floats, parse, run

import onnxcc


def steps_off(model, feed):
    """The model in LiteRT, and by how many of its output's steps it misses onnxruntime's."""
    lite = Lite(model, feed)
    last = next(node for node in model.graph.node if node.output[0] == model.graph.output[0].name)
    scale = next(each for each in model.graph.initializer if each.name == last.input[1])
    distance = np.abs(lite.run(**feed)[0] - run(model, **feed)[0]).max()
    return lite, round(float(distance / numpy_helper.to_array(scale)))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("body", "shape", "op"),
    [
        ("y = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w, b)", (4, 4, 3, 3), "CONV_2D"),
        ("y = Conv <group = 4> (x, w, b)", (4, 1, 3, 3), "DEPTHWISE_CONV_2D"),
        ("y = ConvTranspose <strides = [2, 2]> (x, w, b)", (4, 4, 2, 2), "TRANSPOSE_CONV"),
        ("f = Flatten(x)  y = Gemm <transB = 1> (f, w, b)", (4, 192), "FULLY_CONNECTED"),
        ("y = MatMul(x, w)", (8, 5), "FULLY_CONNECTED"),
        ("y = Add(x, w)", (4, 1, 1), "ADD"),
        ("y = Mul(x, x)", (1,), "MUL"),
        ("y = Sigmoid(x)", (1,), "LOGISTIC"),
        ("y = GlobalAveragePool(x)", (1,), "MEAN"),
        ("y = Concat <axis = 1> (x, w)", (1, 2, 6, 8), "CONCATENATION"),
    ],
)
def test_a_layer_is_in_int8_and_within_a_step(body, shape, op, per_channel):
    text = f"g (float[1, 4, 6, 8] x) => (float[] y) {{ {body} }}"
    net, feed = (
        parse(text, w=floats(*shape, seed=1), b=floats(4)),
        {"x": 3 * floats(1, 4, 6, 8) + 1},
    )
    lite, distance = steps_off(quantized(net, feed, per_channel=per_channel), feed)
    assert lite.types_of("CONV_2D" if per_channel and "FULLY" in op else op) == [np.int8]
    assert distance <= 1


@pytest.mark.parametrize("activations", [QuantType.QInt8, QuantType.QUInt8])
def test_a_network_is_in_int8_from_end_to_end(activations):
    feed = random_feed(net := mobile_models.mobilenet())
    lite, distance = steps_off(
        quantized(net, feed, per_channel=True, activation_type=activations), feed
    )
    assert (lite.operators["QUANTIZE"], lite.operators["DEQUANTIZE"]) == (1, 1)
    assert lite.plan() == ["DELEGATE"]
    assert distance <= 2


def test_weights_with_a_zero_point_are_stored_as_int8_and_used_as_floats(caplog):
    net = parse("g (float[2, 256] x) => (float[] y) { y = MatMul(x, w) }", w=floats(256, 2048) + 1)
    feed, unsigned = random_feed(net), QuantType.QUInt8
    lite, distance = steps_off(
        quantized(net, feed, activation_type=unsigned, weight_type=unsigned), feed
    )
    assert lite.types_of("FULLY_CONNECTED") == [np.float32]
    assert "1 of 1 quantized layers run in float" in caplog.text
    assert len(lite.data) < 1.1 * 256 * 2048
    assert distance <= 1


def test_dynamic_quantization_keeps_its_weights_small():
    text = """g (int64[3] ids) => (float[] y) {
        rows = Gather(table, ids)
        real = DequantizeLinear(rows, scale)
        x, _, zero = DynamicQuantizeLinear(real)
        sums = MatMulInteger(x, w, zero)
        y = Cast <to = 1> (sums)
    }"""
    table, w = np.random.default_rng(0).integers(-127, 128, (2, 640, 640), np.int8)
    net = parse(text, table=table, w=w, scale=np.float32(0.5))
    assert len(checked(net, {"ids": np.int64([5, -1, 0])}).data) < 2.1 * 640 * 640


def test_a_whole_image_is_averaged_onto_other_steps():
    text = """g (float[1, 4, 6, 8] x) => (float[] y) {
        coarse = QuantizeLinear(x, wide, zero)
        real = DequantizeLinear(coarse, wide, zero)
        mean = AveragePool <kernel_shape = [6, 8]> (real)
        fine = QuantizeLinear(mean, narrow, zero)
        y = DequantizeLinear(fine, narrow, zero)
    }"""
    net = parse(text, wide=np.float32(0.03), narrow=np.float32(0.004), zero=np.int8(3))
    lite, distance = steps_off(net, random_feed(net))
    assert lite.types_of("MEAN") == [np.int8]
    assert distance <= 1


def test_our_all_integer_detector_has_no_float_layer(tmp_path):
    feed = random_feed(net := mobile_models.detector())
    onnxcc.quantize(net, tmp_path / "int8.onnx", feed, all_integer=True, output="head")
    lite, distance = steps_off(onnx.load(tmp_path / "int8.onnx"), feed)
    assert lite.types_of("CONV_2D") == [np.int8] * 3
    assert lite.operators["DEQUANTIZE"] == 1
    assert distance <= 3


def trained(body, zero, between="{out} = Identity({given})", opset=21, domain="", **weights):
    """`body` makes c from d, between quantizers as a training library writes them."""
    pair = f"""{{0}}_q = {domain}QuantizeLinear({{0}}, {{0}}_step, zero)
        {between.format(given="{0}_q", out="{0}_r")}
        {{1}} = {domain}DequantizeLinear({{0}}_r, {{0}}_step, zero)"""
    text = f"""g (float[1, 4, 6, 8] x) => (float[] y) {{
        w = DequantizeLinear(codes, small)
        {pair.format("x", "d")}
        {body}
        {pair.format("c", "y")}
    }}"""
    steps = 2 ** (8 * zero.itemsize) if "Clip" not in between else 16
    model = parse(
        text,
        opset,
        zero=zero,
        x_step=np.float32(6.1 / steps),
        c_step=np.float32(9.3 / steps),
        small=np.float32(0.047),
        codes=np.random.default_rng(0).integers(-7, 8, (4, 4, 3, 3), np.int8),
        **weights,
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    model.ir_version = 10
    return model


@pytest.mark.parametrize(
    ("zero", "between", "options"),
    [
        (np.int8(0), "{out} = Clip({given}, low, high)", {"low": np.int8(-8), "high": np.int8(7)}),
        (np.uint8(3), "{out} = Clip({given}, , high)", {"high": np.uint8(15)}),
        (np.int8(5), "{out} = Transpose <perm = [0, 1, 3, 2]> ({given})", {}),
        (np.int16(0), "{out} = Identity({given})", {}),
        (np.uint16(2**15), "{out} = Identity({given})", {"domain": "com.microsoft.", "opset": 17}),
        (np.uint16(9000), "{out} = Identity({given})", {}),
    ],
)
def test_quantizers_from_training_keep_the_layer_in_integers(zero, between, options):
    model = trained("c = Conv(d, w)", zero, between, **options)
    lite, distance = steps_off(model, random_feed(model))
    assert lite.types_of("CONV_2D") == [np.int8 if zero.itemsize == 1 else np.int16]
    assert (lite.operators["QUANTIZE"], lite.operators["DEQUANTIZE"]) == (1, 1)
    assert distance <= (3 if zero == 9000 else 1)  # Without a zero point, steps are coarser.


@pytest.mark.parametrize("zero", [np.int8(0), np.int16(0)])
@pytest.mark.parametrize(
    "body",
    [
        "p = Conv(d, w)  n = BatchNormalization(p, k, k, k, positive)  c = Relu(n)",
        "p = Conv(d, w)  c = Clip(p, low, high)",
        "c = Conv <group = 4> (d, w1)",
        "f = Flatten <axis = 3> (d)  c = MatMul(f, w2)",
        "c = Add(d, d)",
        "c = Sub(d, w3)",
        "c = Mul(d, d)",
        "c = Where(mask, d, low)",
        "c = ReduceMax(d, one)",
        "c = GlobalAveragePool(d)",
        "c = Tanh(d)",
        "c = Softmax(d)",
        "c = LeakyRelu(d)",
    ],
)
def test_operators_stay_in_integers_of_either_width(body, zero):
    codes = np.random.default_rng(1).integers(-9, 9, 36, np.int8)
    stored = {"w1": codes.reshape(4, 1, 3, 3), "w2": codes[:32].reshape(8, 4), "w3": codes[:8]}
    model = trained(
        " ".join(f"{name} = DequantizeLinear({name}_codes, small)" for name in stored) + body,
        zero,
        **{f"{name}_codes": array for name, array in stored.items()},
        k=floats(4),
        positive=abs(floats(4)) + 1,
        mask=floats(8) > 0,
        one=[1],
        low=np.float32(-1),
        high=np.float32(2),
    )
    lite, distance = steps_off(model, random_feed(model))
    computing = lite.operators.keys() - {"DEQUANTIZE", "TRANSPOSE", "RESHAPE"}
    assert {dtype for op in computing for dtype in lite.types_of(op)} == {type(zero)}
    assert distance <= 2
