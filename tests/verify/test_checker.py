"""A near tie passes and a fault fails, for each kind of selection and rounding."""

import numpy as np
import onnx
import pytest
from text_models import floats, parse, session

import onnxcc
from onnxcc.base.sources import resolve
from onnxcc.custom import Operators, standard
from onnxcc.tools.verify.checker import Checker
from onnxcc.tools.verify.peers import load_reference
from onnxcc.tools.verify.probe import Probe

COUNT = 64
# All of s = x * gain lies within rounding of 2.5, so that every decision below is a near tie.
FEED = {"x": np.full((1, 1, COUNT), 2.5, np.float32)}
CORNERS = np.arange(COUNT, dtype=np.float32)[None, :, None] / 4 + np.float32([0, 0, 1, 1])
CONSTANTS = {
    "gain": np.ones(COUNT, np.float32),
    "boxes": CORNERS,
    "table": floats(COUNT),
    "k": np.int64([5]),
    "half": np.float32(0.5),
    "edge": np.float32(2.5),
    "one": np.float32(1),
    "zero": np.uint8(0),
}
DECISIONS = {
    "TopK": "v, d = TopK(s, k) y = Gather(table, d)",
    "ArgMax": "d = ArgMax <axis = 2> (s) y = Gather(table, d)",
    "NonMaxSuppression": "d = NonMaxSuppression(boxes, s, k, half) y = Gather(table, d)",
    "Greater": "d = Greater(s, edge) i = NonZero(d) y = Gather(table, i)",
    "Round": "d = Round(s) y = Mul(d, table)",
    "Floor": "t = Add(s, half) u = Add(t, table) w = Sub(u, table) d = Floor(w) y = Mul(d, table)",
    "Cast": """t = Add(s, half) u = Concat <axis = 2> (t, s) d = Cast <to = 7> (u)
        y = Gather(table, d)""",
    "QuantizeLinear": "d = QuantizeLinear(s, one, zero) y = DequantizeLinear(d, one, zero)",
    "If": """c = Cast <to = 9> (one)
        d = If (c) <then_branch = a () => (p) { u = Mul(x, gain) p = ArgMax <axis = 2> (u) },
                    else_branch = b () => (q) { q = ArgMin <axis = 2> (s) }>
        y = Gather(table, d)""",
    "Scan": """d = Scan (s) <num_scan_inputs = 1,
            body = b (float[1, 64] row) => (int64[1, 1] best) { best = ArgMax <axis = 1> (row) }>
        y = Gather(table, d)""",
    "inside Scan": """last, d = Scan (gain, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[64] old, float[1, 64] row) => (float[64] new, int64[1, 1] best) {
                new = Mul(old, gain) u = Mul(row, new) best = ArgMax <axis = 1> (u) }>
        y = Gather(table, d)""",
    "inside Loop": """go = Cast <to = 9> (one) z = Mul(x, one)
        last, d = Loop ("", go, z) <body = b (int64 i, bool c, float[1, 1, 64] old)
                => (bool more, float[1, 1, 64] new, int64[1, 1, 1] best) {
            new = Mul(old, gain) best = ArgMax <axis = 2> (new)
            two = Constant <value_int = 2> () more = Less(i, two) }>
        y = Gather(table, d)""",
}
ROUNDING = 1 + np.float32(2e-6) * floats(COUNT)


def model_with(nodes):
    return parse(f"g (float[1, 1, {COUNT}] x) => (y) {{ s = Mul(x, gain) {nodes} }}", **CONSTANTS)


def verdict(model, folder, feed=FEED, gain=ROUNDING, change=None, only_when_fused=False, edit=None):
    """On an engine that is onnxruntime with another gain, and that may `change` a tensor."""

    def tested(copy):
        edited = onnx.load(copy.path)
        if edit:
            edit(edited.graph)
        names = [output.name for output in edited.graph.output]
        for tensor in (each for each in edited.graph.initializer if each.name == "gain"):
            used = ROUNDING if only_when_fused and len(names) > 1 else gain
            tensor.CopyFrom(onnx.numpy_helper.from_array(used, "gain"))

        def run(feed):
            results = dict(zip(names, session(edited).run(None, feed)))
            return {name: (change or {}).get(name, np.asarray)(x) for name, x in results.items()}

        return run

    probe = Probe(resolve(model), onnxcc.Options(), folder)
    checker = Checker(probe, tested, lambda copy: load_reference(copy.path), 1e-3)
    whole = probe.with_outputs(probe.outputs)
    return checker.verdict(feed, tested(whole)(feed), load_reference(whole.path)(feed))


@pytest.mark.parametrize("name", DECISIONS)
def test_a_near_tie_passes(name, tmp_path):
    found = verdict(model_with(DECISIONS[name]), tmp_path)
    assert found and found.outputs[0].tied


@pytest.mark.parametrize("name", DECISIONS)
def test_a_fault_before_a_decision_fails(name, tmp_path):
    found = verdict(model_with(DECISIONS[name]), tmp_path, gain=1 + floats(COUNT) / 5)
    assert not found and found.fault.name in ("s", "w", "u", "d", "new")


@pytest.mark.parametrize("name", DECISIONS)
def test_a_fault_in_a_decision_fails(name, tmp_path):
    change = {
        "p" if name == "If" else "d": lambda d: (
            ~d if d.dtype == bool else d + (d == d.max()).astype(d.dtype)
        )
    }
    found = verdict(model_with(DECISIONS[name]), tmp_path, change=change)
    assert not found


@pytest.mark.parametrize("name", DECISIONS)
def test_a_fault_after_a_tie_fails(name, tmp_path):
    found = verdict(model_with(DECISIONS[name]), tmp_path, change={"y": lambda y: y * 1.01})
    assert not found and found.fault.name == "y"


@pytest.mark.parametrize("name", DECISIONS)
def test_a_fault_that_more_outputs_hide_fails(name, tmp_path):
    gain = 1 + floats(COUNT, seed=1) / 2
    assert not verdict(model_with(DECISIONS[name]), tmp_path, gain=gain, only_when_fused=True)


@pytest.mark.parametrize("iterations", [2, 4])
def test_a_loop_that_stops_at_the_wrong_time_fails(iterations, tmp_path):
    def edit(graph):
        for node in (n for loop in graph.node for a in loop.attribute for n in a.g.node):
            if node.output == ["two"]:
                node.attribute[0].i = iterations - 1

    model = model_with(DECISIONS["inside Loop"].replace("y = Gather(table, d)", "y = ReduceMax(d)"))
    assert verdict(model, tmp_path)
    (tmp_path := tmp_path / "wrong").mkdir()
    assert verdict(model, tmp_path, edit=edit).fault.name == "d"


def test_an_if_that_takes_the_wrong_branch_fails(tmp_path):
    nodes = DECISIONS["If"].replace("c = Cast <to = 9> (one)", "m = ReduceMin(s) c = Less(m, one)")

    def edit(graph):
        next(node for node in graph.node if node.op_type == "Less").op_type = "Greater"

    assert verdict(model_with(nodes), tmp_path, edit=edit).fault.name == "c"


@pytest.mark.parametrize("opset", [12, 17])
def test_verify_looks_into_each_iteration(opset):
    text = f"""g (float[{COUNT}] x, int64 n) => (y) {{
        z = Loop (n, "") <body = b (int64 i, bool c) => (bool more, float[5] p) {{
            more = Identity(c) s = Sigmoid(x) v, j = TopK(s, k) p = Gather(table, j) }}>
        y = Loop (n, "", z) <body = same_names (int64 i, bool c, float[?, 5] old)
            => (bool more, float[?, 5] p) {{ more = Identity(c) p = Neg(old) }}>
    }}"""
    model, feed = parse(text, **CONSTANTS), CLOSE | {"n": np.array(3)}
    model.opset_import[0].version = opset
    assert onnxcc.verify(model, feed, plugin=sigmoid_off_by(1e-4)).ties == 1
    assert onnxcc.verify(model, feed, plugin=sigmoid_off_by(1e-2)).first.tensor.name == "s"


def test_a_fault_fails_though_the_detector_finds_nothing(tmp_path):
    model = model_with("y = NonMaxSuppression(boxes, s, k, half, edge)")
    feed = {"x": FEED["x"] / 2}
    assert verdict(model, tmp_path, feed)
    assert verdict(model, tmp_path, feed, gain=ROUNDING / 2).fault.name == "s"


def test_outputs_that_show_nothing_are_warned_of(tmp_path, caplog):
    assert verdict(model_with("n = Neg(s) y = Sqrt(n)"), tmp_path)
    assert "empty or NaN" in caplog.text


@pytest.mark.parametrize("go", [True, False])
def test_verify_looks_into_the_branch_that_is_taken(go):
    text = f"""g (float[{COUNT}] x, bool go) => (y) {{
        y = If (go) <
            then_branch = a () => (p) {{ s = Sigmoid(x) v, i = TopK(s, k) p = Gather(table, i) }},
            else_branch = b () => (q) {{ t = Sigmoid(x) u, j = TopK(t, k) q = Gather(table, j) }}>
    }}"""
    model, feed = parse(text, **CONSTANTS), CLOSE | {"go": np.array(go)}
    assert onnxcc.verify(model, feed, plugin=sigmoid_off_by(1e-4)).ties == 1
    fault = onnxcc.verify(model, feed, plugin=sigmoid_off_by(1e-2))
    assert not fault and fault.first.tensor.name == "ts"[go]


def test_exact_arithmetic_excuses_no_miss(tmp_path):
    feed = {"x": np.arange(COUNT, dtype=np.float32).reshape(1, 1, -1)}
    assert verdict(model_with("y = Floor(s)"), tmp_path, feed).fault.name == "y"


def test_a_quantizer_that_truncates_fails(tmp_path):
    model, feed = (
        model_with("y = QuantizeLinear(s, one, zero)"),
        {"x": abs(floats(1, 1, COUNT)) * 9},
    )
    assert verdict(model, tmp_path, feed)
    assert not verdict(model, tmp_path, feed, change={"y": lambda _: feed["x"].astype(np.uint8)})


@pytest.mark.parametrize(("sum", "result", "right"), [(5, 3, True), (5, 4, False), (4, 3, False)])
def test_an_integer_product_may_round_only_a_half_either_way(sum, result, right, tmp_path):
    text = (
        """g (uint8[1, 1] x) => (y) { y = QLinearMatMul(x, one, zero, w, half, zero, one, zero) }"""
    )
    model, feed = parse(text, w=np.uint8([[1]]), **CONSTANTS), {"x": np.uint8([[sum]])}
    change = {"y": lambda y: np.full_like(y, result)}
    assert bool(verdict(model, tmp_path, feed, change=change)) == right


@pytest.mark.parametrize(
    ("picks", "right"),
    [
        ([0, 2, 4], True),
        ([2, 0, 4], True),  # equal scores in the other order
        ([1, 3, 5], True),
        ([0, 1, 4], False),  # two that overlap
        ([4, 0, 2], False),  # a lower score first
        ([0, 2], False),
        ([0, 2, 2], False),
        ([0, 2, 4, 6], False),  # one below the threshold
        ([0, 2, 9], False),
    ],
)
def test_equal_scores_may_be_suppressed_in_any_order(picks, right, tmp_path):
    boxes = np.float32([0, 0.1, 5, 5.1, 10, 10.1, 15])[None, :, None] + np.float32([0, 0, 1, 1])
    text = "g (float[1, 1, 7] x) => (y) { y = NonMaxSuppression(pairs, x, k, half, half) }"
    model = parse(text, pairs=boxes, **CONSTANTS)
    feed = {"x": np.float32([[[1, 1, 1, 1, 0.7, 0.7, 0.2]]])}
    change = {"y": lambda _: np.int64([[0, 0, pick] for pick in picks])}
    assert bool(verdict(model, tmp_path, feed, change=change)) == right


@pytest.mark.parametrize(
    ("picks", "right"),
    [
        ([3, 0, 1, 2, 5], True),
        ([3, 5, 2, 1, 0], True),
        ([3, 0, 0, 1, 2], False),
        ([3, 0, 1, 2, 4], False),
    ],
)
def test_top_k_may_take_equal_values_in_any_order(picks, right, tmp_path):
    model = parse("g (float[6] x) => (v, y) { v, y = TopK(x, k) }", **CONSTANTS)
    feed, change = {"x": np.float32([1, 1, 1, 2, 0, 1])}, {"y": lambda _: np.int64(picks)}
    assert bool(verdict(model, tmp_path, feed, change=change)) == right


def sigmoid_off_by(error):
    """A plug-in that moves each result by up to so much of itself."""
    operators = Operators()

    @operators.op("Sigmoid")
    def sigmoid(x):
        wobble = standard("Sin", standard("Log", x).map(lambda v: v * 1e7))
        return standard(
            "Mul", standard("Softsign", standard("Exp", x)), wobble.map(lambda v: 1 + v * error)
        )

    return operators


RANKING = parse(
    f"g (float[{COUNT}] x) => (y) {{ s = Sigmoid(x) v, i = TopK(s, k) y = Gather(table, i) }}",
    **CONSTANTS,
)
CLOSE = {"x": 1 + np.arange(COUNT, dtype=np.float32) * 1e-6}


@pytest.mark.parametrize("exported", [False, True])
def test_verify_passes_a_tie_and_names_a_fault(exported):
    tie = onnxcc.verify(RANKING, CLOSE, plugin=sigmoid_off_by(1e-4), exported=exported)
    assert tie and tie.ties == 1
    fault = onnxcc.verify(RANKING, CLOSE, plugin=sigmoid_off_by(1e-2), exported=exported)
    assert not fault and fault.first.tensor.name == "s"


@pytest.mark.parametrize("name", ["model.tflite", "model.xml"])
def test_an_export_passes_a_tie_and_is_refused_for_a_fault(name, tmp_path, monkeypatch):
    """The error is planted in onnxcc, which is the reference here."""

    def plant(error):
        plugin = sigmoid_off_by(error)
        monkeypatch.setattr(
            "onnxcc.tools.convert.check.Model",
            lambda source, _: onnxcc.compile(source, plugin=plugin),
        )

    plant(1e-2)
    with pytest.raises(onnxcc.UnsupportedError, match='On equal inputs, tensor "s" differs'):
        onnxcc.export(RANKING, tmp_path / name, CLOSE)
    assert not list(tmp_path.iterdir())
    plant(1e-4)
    ranked = (onnxcc.compile(RANKING, plugin=each) for each in (sigmoid_off_by(1e-4), ()))
    assert not np.array_equal(*(model.run(CLOSE)["y"] for model in ranked))
    assert onnxcc.export(RANKING, tmp_path / name, CLOSE).error < 1e-3
