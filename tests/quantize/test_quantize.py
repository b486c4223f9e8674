"""Quantizing small models. onnxruntime judges the files, apart from our own report of them."""

import numpy as np
import onnx
import pytest
from quantized_models import SHAPE, batches, branches, chain, kinds, measured, snr
from text_models import floats, parse, run

import onnxcc
from onnxcc.tools.quantize.sensitivity import worth_keeping


@pytest.fixture
def out(tmp_path):
    return tmp_path / "int8.onnx"


def test_the_file_is_standard_and_as_accurate_as_reported(out):
    model, data = chain(), batches(10)
    result = onnxcc.quantize(model, out, *data)
    assert (result.calibrated_on, result.judged_on) == (8, 2)
    inner_ranges = {"x": np.concatenate([data[4]["x"], data[9]["x"]])}
    assert result.snr == pytest.approx(measured(model, out, inner_ranges), abs=0.1)
    assert result.snr > 32
    graph = onnx.load(out).graph
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    producers = {node.output[0]: node for node in graph.node}
    for layer in (node for node in graph.node if node.op_type == "Conv"):
        (_, scale, zero), (weights, scales, zeros), (bias, bias_scales, _) = (
            [stored.get(name) for name in producers[each].input] for each in layer.input
        )
        assert (zero.dtype, weights.dtype, bias.dtype) == (np.uint8, np.int8, np.int32)
        assert scales.shape == weights.shape[:1] and not zeros.any() and weights.min() >= -127
        np.testing.assert_array_equal(bias_scales, scale * scales)
    assert [node.name for node in graph.node if node.op_type == "Conv"] == ["first", "second"]


def test_sizes_stay_dynamic_and_an_old_opset_is_raised(out):
    model = chain(opset=9)
    onnxcc.quantize(model, out, *batches())
    assert measured(model, out, {"x": floats(3, 4, 7, 19)}) > 30


def test_a_conversion_that_changes_the_results_is_refused(out, monkeypatch):
    wrong = chain("r = Abs(a)")
    monkeypatch.setattr(onnx.version_converter, "convert_version", lambda *_: wrong)
    with pytest.raises(onnxcc.UnsupportedError, match="its results change"):
        onnxcc.quantize(chain(opset=9), out, *batches())


@pytest.mark.parametrize(("activation", "extra"), [("r = Relu(a)", 0), ("r = Abs(a)", 1)])
def test_equalization_rescues_uneven_channels(out, activation, extra):
    model = chain(activation, spread=100)
    onnxcc.quantize(model, out, *batches(), min_snr=-10, no_equalization=True)
    plain = measured(model, out)
    onnxcc.quantize(model, out, *batches(), min_snr=-10)
    assert measured(model, out) > max(plain + 10, 26)
    assert kinds(out).count("Mul") == extra  # Through Relu it goes into the weights.


def test_correction_makes_up_for_rounded_weights(out):
    weights = floats(64, 16)
    weights[0] = 40  # coarse steps, for an input that is always nearly zero
    text = "g (float[n, 9, 64] x) => (float[n, 9, 16] y) { p = MatMul(x, w) y = Add(b, p) }"
    model = parse(text, w=weights, b=floats(16))
    mixing = floats(4, 64, seed=3) * (np.arange(64) > 0)
    data = [{"x": (floats(8, 9, 4, seed=number) + 2) @ mixing} for number in range(7)]
    found = []
    for off in (True, False):
        onnxcc.quantize(model, out, *data[:6], min_snr=0, no_equalization=True, no_correction=off)
        found.append(measured(model, out, data[6]))
    assert found[1] > found[0] + 8


def test_moved_tensors_share_a_scale(out):
    model = branches()
    result = onnxcc.quantize(model, out, *batches(10), min_snr=0)
    assert [layer.op_type for layer in result.layers if layer.kept] == ["ConvTranspose"]
    assert measured(model, out) > 30
    graph = onnx.load(out).graph
    producers = {node.output[0]: node for node in graph.node}
    moves = [
        node for node in graph.node if node.op_type in ("Split", "MaxPool", "Resize", "Concat")
    ]
    assert len(moves) == 4
    assert {producers[node.input[0]].op_type for node in moves} == {"DequantizeLinear"}
    assert len({producers[node.input[0]].input[1] for node in moves}) == 1


def test_all_integer_leaves_no_operator_in_float(out):
    model = branches()
    result = onnxcc.quantize(model, out, *batches(10), all_integer=True, target="cortex-m4")
    assert min(result.snr, measured(model, out)) > 25
    graph = onnx.load(out).graph
    producers = {name: node.op_type for node in graph.node for name in node.output}
    for node in graph.node:
        if not node.op_type.endswith("Linear"):
            data = node.input[:1] if node.op_type == "Resize" else node.input
            expected = "Conv" if node.op_type == "Relu" else "DequantizeLinear"
            assert {producers.get(name) for name in data} == {expected}, node
    assert producers["y"] == "DequantizeLinear"


def with_a_frail_layer():
    """The second layer needs the small difference of two large channels."""
    first = floats(4, 4, 1, 1) / 50 + np.float32([3, 0, 0, 0])[:, None, None]
    second = floats(4, 4, 1, 1, seed=1)
    return parse(
        """g (float[1, 4, 12, 12] x) => (float[1, 64, 10, 10] y) {
            [sturdy] a = Conv(x, w1)
            [frail] b = Conv(a, w2)
            r = Abs(b)
            [large] y = Conv(r, w3)
        }""",
        w1=first,
        w2=second - second.mean(1, keepdims=True),
        w3=floats(64, 4, 3, 3, seed=2),
    )


def test_a_layer_that_int8_would_ruin_stays_in_float(out):
    model = with_a_frail_layer()
    layers = {layer.name: layer for layer in onnxcc.quantize(model, out, *batches()).layers}
    assert layers["frail"].kept == "sensitive" and layers["frail"].snr < 15
    assert layers["large"].kept is None and layers["large"].snr > 30
    assert measured(model, out) > 28


def test_only_noise_that_stands_out_is_worth_float():
    costs = dict.fromkeys(map(str, range(40)), 1.0)
    even = {name: np.array([10**-3.5]) for name in costs}  # 19 dB in all, and no one to blame
    assert worth_keeping(even, costs) == set()
    assert worth_keeping(even | {"7": np.array([0.009])}, costs) == {"7"}


def test_a_floor_is_met_or_nothing_is_written(out):
    model = with_a_frail_layer()
    for options in ({"min_snr": 90}, {"min_snr": 25, "all_integer": True}):
        with pytest.raises(onnxcc.Error, match="--min-snr"):
            onnxcc.quantize(model, out, *batches(), **options)
        assert not out.exists()
    assert onnxcc.quantize(model, out, *batches(), min_snr=-5).integer_work == pytest.approx(1)
    result = onnxcc.quantize(model, out, *batches(), min_snr=25)
    assert result.snr >= 25 and 0.9 < result.integer_work < 1


def test_boxes_do_not_drown_scores(out):
    model = parse(
        """g (float[1, 4, 12, 12] x) => (float[1, 10, 12, 12] y) {
            boxes = Conv(x, w1)
            logits = Conv(x, w2)
            scores = Sigmoid(logits)
            y = Concat<axis = 1>(boxes, scores)
        }""",
        w1=floats(4, 4, 1, 1) * 300,
        w2=floats(6, 4, 1, 1, seed=1),
    )
    assert list(onnxcc.quantize(model, out, *batches()).accuracy) == ["y[:,0:4]", "y[:,4:10]"]
    feed = batches(1, seed=7)[0]
    assert snr(*(run(each, **feed)[0][:, 4:] for each in (onnx.load(out), model))) > 35
    assert onnxcc.quantize(model, out, *batches(), all_integer=True).snr > 30
    assert snr(*(run(each, **feed)[0][:, 4:] for each in (onnx.load(out), model))) > 30


def test_a_selection_is_judged_by_what_it_selects_from(out):
    text = "g (float[n, 32] x) => (int64[n, 1] y) { s = MatMul(x, w) y = ArgMax<axis = 1>(s) }"
    result = onnxcc.quantize(parse(text, w=floats(32, 8)), out, {"x": floats(40, 32)})
    assert list(result.accuracy) == ["s"] and result.snr > 25
    assert (result.calibrated_on, result.judged_on) == (32, 8)  # The lone batch was divided.


def test_a_tensor_that_is_only_moved_can_be_judged(out):
    model = parse(
        """g (float[1, 4, 12, 12] x) => (int64[1, 1] y) {
            maps = Conv(x, w)
            flat = Flatten(maps)
            y = ArgMax<axis = 1>(flat)
        }""",
        w=floats(8, 4, 3, 3),
    )
    assert 30 < onnxcc.quantize(model, out, *batches(), all_integer=True).accuracy["flat"] < 45


def test_the_command_reports_and_obeys(command):
    onnx.save(chain(spread=100), "model.onnx")
    np.save("data.npy", floats(5, *SHAPE))
    np.save("other.npy", floats(*SHAPE, seed=1))
    flags = ["--validation", "other.npy", "--keep-float", "f*", "--ranges", "mse", "--layers"]
    done = command("quantize", "model.onnx", "data.npy", "-o", "int8.onnx", *flags)
    assert "1 of 2 layers in int8" in done.out and "asked for" in done.out
    assert "1 sample that calibration did not see" in done.out and "Calibrating" in done.err
    assert measured(chain(spread=100), "int8.onnx") > 26


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((0, 4, 12, 12), "f"), "is empty"),
        (floats(1, 3, 12, 12), "1x3x12x12"),
        (floats(4, 12), "4x12"),
        (np.full(SHAPE, np.nan, "f"), "holds nan"),
        (np.full(SHAPE, np.inf, "f"), "holds inf"),
        (np.zeros(SHAPE, np.int64), "is int64"),
    ],
)
def test_bad_data_is_refused_with_its_name(tmp_path, out, array, cause):
    np.save(tmp_path / "good.npy", floats(*SHAPE))
    np.save(tmp_path / "spoilt.npy", array)
    with pytest.raises(onnxcc.InputError, match=rf"spoilt\.npy.*{cause}"):
        onnxcc.quantize(chain(), out, tmp_path)
    assert not out.exists()


def test_sizes_that_only_a_run_refuses_are_named_too(tmp_path, out):
    np.save(tmp_path / "odd.npy", floats(1, 31))
    model = parse("g (float[1, k] x) => (float[1, 8] y) { y = MatMul(x, w) }", w=floats(32, 8))
    with pytest.raises(onnxcc.InputError, match=r"odd\.npy"):
        onnxcc.quantize(model, out, tmp_path / "odd.npy")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ranges": "entropy"}, "--ranges"),
        ({"percentile": 0.999}, "--percentile"),
        ({"min_snr": float("nan")}, "--min-snr"),
        ({"keep_float": "secnd"}, 'Did you mean "second"'),
        ({"keep_float": "*"}, "every layer"),
        ({"keep_float": "first", "all_integer": True}, "keeps nothing in float"),
    ],
)
def test_bad_options_are_refused(out, options, cause):
    with pytest.raises(onnxcc.Error, match=cause):
        onnxcc.quantize(chain(), out, *batches(), **options)


def test_what_cannot_be_quantized_is_said_to_be_so(tmp_path, out):
    with pytest.raises(onnxcc.UsageError, match="needs data"):
        onnxcc.quantize(chain(), out)
    with pytest.raises(onnxcc.UsageError, match="folder that exists"):
        onnxcc.quantize(chain(), tmp_path / "absent" / "int8.onnx", *batches())
    plain = parse("g (float[1, 4, 12, 12] x) => (float[1, 4, 12, 12] y) { y = Relu(x) }")
    with pytest.raises(onnxcc.UnsupportedError, match="nothing to quantize"):
        onnxcc.quantize(plain, out, *batches())
    onnxcc.quantize(chain(), out, *batches())
    with pytest.raises(onnxcc.UsageError, match=r"int8\.onnx.* is already quantized"):
        onnxcc.quantize(out, tmp_path / "again.onnx", *batches())


@pytest.mark.parametrize("value", [0, 1e-30, 1e15])
def test_one_constant_sample_still_gives_a_valid_file(out, value):
    model, feed = chain(), {"x": np.full(SHAPE, value, "f")}
    assert onnxcc.quantize(model, out, feed, min_snr=0).judged_on == 0
    assert measured(model, out, feed) > 30


def test_more_samples_than_are_remembered(out):
    text = "g (float[1, 4, 2] x) => (float[1, 3, 1] y) { y = Conv(x, w) }"
    model = parse(text, w=floats(3, 4, 2))
    result = onnxcc.quantize(model, out, {"x": floats(4500, 4, 2)})
    assert (result.calibrated_on, result.judged_on) == (4400, 100) and result.snr > 32


def test_weights_stored_as_float16_are_quantized(out):
    model = chain("r = LeakyRelu(a)", spread=10)
    result = onnxcc.quantize(model, out, *batches(), compress_to_fp16=True)
    assert result.integer_work == pytest.approx(1) and measured(model, out) > 30
    assert "Cast" not in kinds(out)


def test_a_layer_whose_input_is_not_finite_stays_in_float(out):
    model = parse(
        """g (float[n, 32] x) => (float[n, 32] y, float[n, 32] z) {
            [finite] y = MatMul(x, w)
            logs = Log(x)
            [other] z = MatMul(logs, w)
        }""",
        w=floats(32, 32),
    )
    data = batches(shape=(9, 32))
    layers = onnxcc.quantize(model, out, *data).layers
    assert [layer.kept for layer in layers] == [None, "its input was empty or not finite"]
    with pytest.raises(onnxcc.InputError, match='"logs" was empty or not finite'):
        onnxcc.quantize(model, out, *data, all_integer=True)
