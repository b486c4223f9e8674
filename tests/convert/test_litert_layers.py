"""Which of LiteRT's operators a model becomes, and that they give onnxruntime's results."""

import mobile_models
import numpy as np
import pytest
from converted import Lite, assert_close, checked
from text_models import floats, parse, run

IMAGE = "float[1, 4, 9, 10] x"
TURNED = "t = Transpose <perm = [0, 1, 3, 2]> (x)"
DOUBLED = "y = ConvTranspose <strides = [2, 2], output_padding = [1, 1]"


def model(body, inputs=IMAGE, opset=20, **weights):
    return parse(f"g ({inputs}) => (float[] y) {{ {body} }}", opset, **weights)


@pytest.mark.parametrize("make", [mobile_models.mobilenet, mobile_models.detector])
def test_xnnpack_takes_a_network_whole_with_transposes_at_its_borders_only(make):
    lite = checked(make())
    assert lite.plan() == ["DELEGATE"]
    assert lite.operators["TRANSPOSE"] == (2 if make is mobile_models.detector else 1)
    assert max(len(each["shape"]) for each in lite.interpreter.get_tensor_details()) == 4


def test_biases_and_activations_are_fused():
    assert checked(mobile_models.mobilenet()).operators.keys() == {
        *("TRANSPOSE", "PAD", "CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "MEAN", "RESHAPE"),
        "FULLY_CONNECTED",
    }


def test_a_layer_that_is_also_an_output_keeps_its_activation_apart():
    text = f"g ({IMAGE}) => (float[] c, float[] y) {{ c = Conv(x, w)  y = Relu(c) }}"
    assert checked(parse(text, w=floats(3, 4, 1, 1))).operators["RELU"] == 1


def test_a_camera_frame_goes_in_without_a_transpose():
    net, frame = (
        mobile_models.mobilenet(),
        np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3)),
    )
    lite = Lite(net, {}, input="image{u8}", layout="image(nchw->nhwc)", scale=255)
    (expected,) = run(net, image=np.float32(frame / 255).transpose(0, 3, 1, 2))
    assert_close(lite.run(image=frame.astype(np.uint8))[0], expected, 1e-5)
    assert "TRANSPOSE" not in lite.operators


@pytest.mark.parametrize(
    ("attributes", "shape", "op"),
    [
        ("pads = [1, 1, 1, 1]", (5, 4, 3, 3), "CONV_2D"),
        ("pads = [0, 2, 1, 0], strides = [2, 3]", (5, 4, 3, 2), "CONV_2D"),
        ('auto_pad = "SAME_LOWER", strides = [2, 2]', (5, 4, 3, 3), "CONV_2D"),
        ("pads = [2, 2, 2, 2], dilations = [2, 3]", (5, 4, 3, 3), "CONV_2D"),
        ("group = 2", (6, 2, 3, 3), "CONV_2D"),
        ("group = 4, dilations = [2, 2]", (8, 1, 3, 3), "DEPTHWISE_CONV_2D"),
    ],
)
def test_convolutions(attributes, shape, op):
    net = model(f"y = Conv <{attributes}> (x, w, b)", w=floats(*shape), b=floats(shape[0]))
    assert checked(net).operators[op] == 1


@pytest.mark.parametrize(
    ("body", "inputs", "shape", "op"),
    [
        ("y = Conv <pads = [2, 0], strides = [2]> (x, w)", "2, 4, 11", (3, 4, 3), "CONV_2D"),
        ("y = Conv <strides = [1, 2, 1]> (x, w)", "1, 2, 4, 5, 6", (3, 2, 3, 2, 3), "CONV_3D"),
        (f"{TURNED}  y = Conv <strides = [1, 2]> (t, w)", "1, 2, 6, 7", (3, 2, 2, 3), "CONV_2D"),
        (f"{DOUBLED}, pads = [1, 1, 0, 1]> (x, w)", "1, 2, 4, 5", (2, 3, 3, 3), "TRANSPOSE_CONV"),
        (f"{DOUBLED}, group = 2> (x, w)", "1, 4, 4, 5", (4, 3, 2, 2), "CONV_2D"),
        ("y = ConvTranspose <strides = [3]> (x, w)", "1, 2, 5", (2, 3, 2), "TRANSPOSE_CONV"),
        ("y = MatMul(x, w)", "2, 3, 5", (5, 4), "FULLY_CONNECTED"),
        ("y = MatMul(w, x)", "2, 3, 5", (4, 3), "FULLY_CONNECTED"),
        ('y = Einsum <equation = "bhqd,bhkd->bhqk"> (x, x)', "2, 3, 4, 5", (1,), "BATCH_MATMUL"),
    ],
)
def test_other_products(body, inputs, shape, op):
    assert checked(model(body, f"float[{inputs}] x", w=floats(*shape))).operators[op] == 1


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "AveragePool:count_include_pad = 1,"])
@pytest.mark.parametrize(
    "window",
    [
        "kernel_shape = [3, 3], pads = [1, 1, 1, 1]",
        "kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]",
        "kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1",
        "kernel_shape = [2, 2], strides = [3, 4]",
    ],
)
def test_pools(op, window):
    name, _, more = op.partition(":")
    operators = checked(model(f"y = {name} <{more} {window}> (x)")).operators
    assert operators["MAX_POOL_2D"] + operators["AVERAGE_POOL_2D"] == 1


@pytest.mark.parametrize(
    ("mode", "transform", "scale", "op"),
    [
        ("nearest", "half_pixel", 3, "CONCATENATION"),
        ("nearest", "asymmetric", 10, "RESIZE_NEAREST_NEIGHBOR"),
        ("nearest", "align_corners", 1.5, "GATHER"),
        ("linear", "half_pixel", 2, "RESIZE_BILINEAR"),
        ("linear", "align_corners", 1.5, "RESIZE_BILINEAR"),
        (
            "linear",
            "half_pixel",
            1.5,
            "GATHER",
        ),  # 9 * 1.5 is rounded down, which LiteRT is not told
        ("cubic", "half_pixel", 2, "GATHER"),
    ],
)
def test_resizes(mode, transform, scale, op):
    rounding = "floor" if transform == "asymmetric" else "round_prefer_floor"
    body = f"""y = Resize <mode = "{mode}", coordinate_transformation_mode = "{transform}",
        nearest_mode = "{rounding}"> (x, , scales)"""
    assert op in checked(model(body, scales=np.float32([1, 1, scale, scale]))).operators


@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("y = Gelu(x)", "GELU"),
        ("a = Div(x, root)  b = Erf(a)  c = Add(b, one)  d = Mul(x, c)  y = Mul(d, half)", "GELU"),
        ("a = Div(x, root)  b = Erf(a)  c = Add(b, one)  d = Mul(x, half)  y = Mul(c, d)", "GELU"),
        ("y = HardSwish(x)", "HARD_SWISH"),
        ("a = Add(x, three)  b = Clip(a, zero, six)  c = Mul(x, b)  y = Div(c, six)", "HARD_SWISH"),
        ("y = LeakyRelu <alpha = 0.1> (x)", "LEAKY_RELU"),
        ("y = PRelu(x, slopes)", "PRELU"),
        ("y = Elu(x)", "ELU"),
        ("y = Clip(x, zero, six)", "RELU6"),
        ("y = GlobalAveragePool(x)", "MEAN"),
        ("y = Softmax(x)", "SOFTMAX"),
    ],
)
def test_spelt_out_activations_become_one_operator(body, op):
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5, "three": 3, "zero": 0, "six": 6}
    weights = {name: np.float32(number) for name, number in numbers.items()}
    assert checked(model(body, **weights, slopes=floats(4, 1, 1))).operators == {op: 1}


@pytest.mark.parametrize(
    "body",
    [
        "a = HardSigmoid <alpha = 0.2> (x)  y = Mul(x, a)",
        "a = Erf(x)  b = Add(a, one)  y = Mul(x, b)",
        "y = Elu <alpha = 2.0> (x)",
    ],
)
def test_near_misses_are_not_taken_for_activations(body):
    operators = checked(model(body, one=np.float32(1)), tolerance=1e-6).operators
    assert not operators.keys() & {"HARD_SWISH", "GELU", "ELU"}


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_a_pixel_shuffle_needs_no_table(mode):
    body = f'c = Conv(x, w)  y = DepthToSpace <blocksize = 2, mode = "{mode}"> (c)'
    assert "GATHER" not in checked(model(body, w=floats(12, 4, 1, 1))).operators


def test_five_axes_are_merged_to_four():
    body = "a = Transpose <perm = [0, 1, 3, 4, 2]> (x)  b = Add(a, w)  y = Sigmoid(b)"
    lite = checked(model(body, "float[2, 3, 4, 5, 6] x", w=floats(4)))
    assert all(
        "axes" not in op for op in lite.report.on_cpu["NNAPI delegate"] if "RESHAPE" not in op
    )


def test_outputs_may_be_inputs_constants_and_each_other():
    text = """g (float[2] x, float[3] idle) => (float[2] a, float[2] b, float[2] c, float[2] w) {
        a = Relu(x)  b = Identity(a)  c = Identity(x)
    }"""
    checked(parse(text, w=floats(2)))


def test_integers_are_exact():
    text = """g (int64[4] a, int64[4] b, uint8[2] c) => (int64[] part, int64[] rest, uint8[] sum) {
        part = Div(a, b)  rest = Mod(a, b)  sum = Add(c, c)
    }"""
    a, b = np.int64([2**62 + 1, -7, 2**40 - 1, 5]), np.int64([3, 2, 2**20, -9])
    checked(parse(text, 14), {"a": a, "b": b, "c": np.uint8([200, 3])})


def test_float16_weights_halve_the_file():
    net = model(
        "c = Conv(x, w)  y = BatchNormalization(c, s, s, s, s)",
        w=floats(256, 4, 3, 3),
        s=abs(floats(256)) + 1,
    )
    half, whole = checked(net, tolerance=1e-3, compress_to_fp16=True), checked(net)
    assert len(half.data) < 0.55 * len(whole.data)
    assert half.operators == whole.operators


def test_the_report_names_what_each_delegate_lacks():
    text = """g (float[1, 4, 5, 5] x) => (float[] y) {
        grouped = Conv <group = 2> (x, w)
        a = LeakyRelu(grouped)  b = Gelu(a)  c = Cos(b)  d = Round(c)
        smaller = Less(a, d)
        y = Where(smaller, b, c)
    }"""
    on_cpu = checked(parse(text, 20, w=floats(4, 2, 1, 1))).report.on_cpu
    nowhere_else = {"ROUND": 1, "SELECT_V2": 1, "CONV_2D in groups": 1}
    assert on_cpu["GPU delegate"] == {"ROUND": 1}
    assert on_cpu["NNAPI delegate"] == nowhere_else | {"GELU": 1}
    assert on_cpu["Arm NN delegate"] == on_cpu["Arm NN parser"] == nowhere_else | {"COS": 1}
