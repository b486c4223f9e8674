import itertools
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from text_models import floats, run

import onnxcc
from onnxcc.backends import Backend, OnnxRuntime
from onnxcc.backends.partitioning import fewest_groups
from onnxcc.custom import Operators

BOTH = "native,onnxruntime"


def parse(text):
    domains = '"": 20, "ai.onnx.ml": 3, "com.microsoft": 1, "acme": 1'
    return onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{domains}]>\n{text}")


STRINGS = parse("""g (float[n, 3] x) => (float[n, 3] y, int64[n] best) <string zero = {"0"}> {
    a = Abs(x)  whole = Cast<to=7>(a)
    text = Cast<to=8>(whole)  longer = StringConcat(text, zero)  number = Cast<to=1>(longer)
    side = Tanh(x)  y = Add(number, side)  best = ArgMax<axis=1, keepdims=0>(y) }""")
VENDOR = parse("""g (float[n, 2, 2] x) => (float[n, 2, 2] y) {
    a = Exp(x)  b = com.microsoft.Inverse(a)  y = MatMul(b, x) }""")
ACME = parse("g (float[n] x) => (float[n] y) { a = Abs(x)  b = acme.Twice(a)  y = Neg(b) }")


class Acme(Backend):
    def __init__(self, function=lambda x: 2 * x):
        self.function = function

    def refusal(self, node):
        return None if node.op_type == "Twice" else "it only doubles"

    def compile(self, model, threads):
        (node,) = model.graph.node
        return lambda feed: {node.output[0]: self.function(feed[node.input[0]])}


def agree(model, backends, *feeds):
    compiled = onnxcc.compile(model, backends=backends, threads=1)
    for feed in feeds:
        for actual, expected in zip(compiled.run(feed).values(), run(model, **feed), strict=True):
            if expected.dtype == object:
                np.testing.assert_array_equal(actual, expected, strict=True)
            else:
                np.testing.assert_allclose(actual, expected, 1e-3, 1e-4, strict=True)
    return [layer.kernel for layer in compiled.manifest.layers]


@pytest.mark.parametrize("model", [STRINGS, VENDOR], ids=["strings", "vendor"])
def test_by_default_it_is_refused_with_the_remedy(model):
    with pytest.raises(onnxcc.UnsupportedError, match="--backends native,onnxruntime"):
        onnxcc.compile(model)
    assert "--backends native,onnxruntime" in onnxcc.inspect(model).problem


def test_strings_in_the_middle_go_to_onnxruntime_in_one_piece():
    feeds = [{"x": 9 * floats(n, 3)} for n in (1, 4, 0)]
    assert agree(STRINGS, BOTH, *feeds) == ["native", "onnxruntime", "native"]


def test_a_vendor_operator_in_the_middle():
    feeds = [{"x": floats(n, 2, 2)} for n in (1, 3)]
    assert agree(VENDOR, ["native", OnnxRuntime("cpu")], *feeds)[1:] == ["onnxruntime", "native"]


def test_the_order_is_a_preference():
    feed = {"x": 9 * floats(2, 3)}
    assert agree(STRINGS, "onnxruntime,native", feed) == ["onnxruntime"]
    model = parse("g (float[n, 3] x) => (float[n, 3] y) { y = Relu(x) }")
    assert "onnxruntime" not in agree(model, BOTH, feed)
    assert agree(model, "openvino,native", feed) == ["openvino"]


def test_three_backends():
    model = parse("""g (float[n, 2, 2] x) => (float[n, 2, 2] y) {
        a = Exp(x)  b = com.microsoft.Inverse(a)  c = ai.onnx.ml.Binarizer(b)  y = Add(c, x) }""")
    pieces = agree(model, "openvino,native,onnxruntime", {"x": floats(3, 2, 2)})
    assert (pieces[0], pieces[-1], "onnxruntime" in pieces) == ("openvino", "openvino", True)


def test_strings_as_inputs_and_outputs_with_constants_and_captures():
    model = parse("""g (string[n] s, float[n] x, bool c) => (string[n] t, float[n] y, float[n] x,
            float[1] k) {
        k = Constant<value=float[1] {2}>()  t = StringConcat(s, s)  m = Mul(x, k)
        y = If(c) <then_branch = a () => (float[n] p) { f = Cast<to=1>(t)  p = Add(f, m) },
                   else_branch = b () => (float[n] q) { q = Mul(m, k) }> }""")
    feed = {"s": np.array(["1", "2"], object), "x": floats(2)}
    agree(model, BOTH, feed | {"c": np.array(True)}, feed | {"c": np.array(False)})
    outputs = onnxcc.compile(model, backends=BOTH).run(feed | {"c": True, "s": ["1", "2"]})
    assert outputs["t"].tolist() == ["11", "22"]
    assert not np.shares_memory(outputs["x"], feed["x"])


def test_a_sequence_stays_within_one_backend():
    model = parse("""g (float[2] x) => (float[4] y) {
        a = Abs(x)  s = SequenceConstruct(a)  t = Cast<to=8>(a)  b = Cast<to=1>(t)
        c = Neg(b)  u = SequenceInsert(s, c)  y = ConcatFromSequence<axis=0>(u) }""")
    agree(model, BOTH, {"x": floats(2)})
    ending = parse("g (float[2] x) => (seq(float[2]) s) { a = Abs(x)  s = SequenceConstruct(a) }")
    result = onnxcc.compile(ending, backends=BOTH).run({"x": [-1, 2]})["s"]
    assert [each.tolist() for each in result] == [[1, 2]]


def test_a_classifier_that_ends_in_a_map():
    model = parse("""g (float[n, 2] x) => (seq(map(int64, float)) y) {
        p = Softmax(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 7]>(p) }""")
    assert onnxcc.compile(model, backends=BOTH).run({"x": [[0, 0]]}) == {"y": [{4: 0.5, 7: 0.5}]}


def test_an_input_without_a_rank():
    model = parse("g (float[] x) => (float[] y) { t = Cast<to=8>(x) f = Cast<to=1>(t) y = Abs(f) }")
    agree(model, BOTH, {"x": floats(2)}, {"x": floats(2, 3)})


def test_options_plugins_and_checks_hold_across_pieces():
    operators = Operators()
    operators.op("Neg", node="y")(lambda x: x.map(lambda value: value + 1))
    model = onnxcc.compile(
        ACME, backends=["native", Acme()], plugin=operators, input="x[1..3]", scale=2
    )
    assert model.run({"x": [-4, 2]})["y"].tolist() == [5, 3]
    with pytest.raises(onnxcc.InputError, match="sizes from 1 to 3"):
        model.run({"x": floats(4)})
    with pytest.raises(onnxcc.InputError, match="rank 1"):
        model.run({"x": floats(2, 2)})


def test_threads_pickles_and_sessions():
    model = pickle.loads(pickle.dumps(onnxcc.compile(VENDOR, backends=["native", OnnxRuntime()])))
    session = onnxcc.InferenceSession(VENDOR, backends=BOTH)
    feeds = [{"x": floats(n, 2, 2)} for n in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        for feed, outputs in zip(feeds, pool.map(model.run, feeds)):
            np.testing.assert_array_equal(outputs["y"], session.run(["y"], feed)[0])
    assert session.get_outputs()[0].type == "tensor(float)"


def test_a_backend_of_ones_own():
    model = onnxcc.compile(ACME, backends=[Acme(), "native"])
    assert model.run({"x": [-1, 2]})["y"].tolist() == [-2, -4]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[5] if x.size > 1 else x, r'piece 2 \(Acme, Twice "b"\), Acme failed: index 5'),
        (lambda x: x.astype(int) if x.size > 1 else x, 'gave "b" as int64. Return float32'),
    ],
)
def test_a_fault_in_a_backend_names_its_piece(function, message):
    with pytest.raises(onnxcc.Error, match=message):
        onnxcc.compile(ACME, backends=["native", Acme(function)]).run({"x": [1, 2]})


def test_a_node_that_nobody_takes_has_every_reason():
    with pytest.raises(onnxcc.UnsupportedError) as caught:
        onnxcc.compile(ACME, backends="native,onnxruntime,openvino")
    lines = [line.strip() for line in str(caught.value).splitlines()]
    assert lines[0].endswith("no backend takes 1 node")
    assert [line.partition(":")[0] for line in lines[2:5]] == ["native", "onnxruntime", "openvino"]


@pytest.mark.parametrize(
    ("backends", "message"),
    [
        ("native,onxruntime", 'Did you mean "onnxruntime"'),
        ("native,onnxruntime:Quantum", 'no provider "Quantum". It has .*CPUExecutionProvider'),
        ("openvino:Quantum", 'no device "QUANTUM"'),
        ("native,native", "twice"),
        ([], "empty"),
        ([3], "of type int"),
        ("absent.py", "not a file"),
    ],
)
def test_a_wrong_backend_is_refused_even_if_it_is_not_needed(backends, message):
    with pytest.raises(onnxcc.UsageError, match=message):
        onnxcc.compile(parse("g (float x) => (float y) { y = Abs(x) }"), backends=backends)


def test_a_provider_that_does_not_start_is_not_replaced_by_the_cpu(monkeypatch):
    import onnxruntime

    real, asked = onnxruntime.InferenceSession, []

    def on_the_cpu(model, settings, providers, **keywords):
        asked.extend(providers)
        return real(model, settings, providers=["CPUExecutionProvider"], **keywords)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", on_the_cpu)
    with pytest.raises(onnxcc.UsageError, match="could not start CUDAExecutionProvider"):
        onnxcc.compile(VENDOR, backends=[OnnxRuntime("cuda", {"device_id": 1})])
    assert asked[-1] == ("CUDAExecutionProvider", {"device_id": 1})


def test_the_pieces_are_as_few_as_any_order_gives():
    def count(order, colours):
        place = {node: k for k, node in enumerate(order)}
        if all(place[v.producer()] < place[n] for n in order for v in n.inputs):
            return len(list(itertools.groupby(order, colours.get)))
        return None

    rng = np.random.default_rng(0)
    for _ in range(40):
        nodes = []
        for _ in range(6):
            nodes.append(ir.node("Sum", [n.outputs[0] for n in nodes if rng.random() < 0.3]))
        colours = {node: int(rng.integers(3)) for node in nodes}
        groups = fewest_groups(colours)
        least = min(filter(None, (count(o, colours) for o in itertools.permutations(nodes))))
        assert count([node for group in groups for node in group], colours) == len(groups) == least


def test_the_commands(command):
    onnx.save(STRINGS, "model.onnx")
    assert "--backends native,onnxruntime" in command("run", "model.onnx", status=1).err
    assert "float32[1, 3]" in command("run", "model.onnx", "--backends", BOTH).out
    command("verify", "model.onnx", "--backends", BOTH)
    command("export", "model.onnx", "-o", "c", "--backends", BOTH, status=1)
    timed = command("bench", "model.onnx", "--backends", BOTH, "--layers", "--seconds", 0.01)
    assert "piece 2" in timed.out
    shown = command("inspect", "model.onnx", "--backends", BOTH, "--html", "page.html").out
    assert "2 onnxruntime" in shown
    assert 'StringConcat "longer", not native: it lacks the' in shown
    assert "2 onnxruntime" in Path("page.html").read_text()
    report = json.loads(command("inspect", "model.onnx", "--backends", BOTH, "--json").out)
    assert report["pieces"][1]["nodes"] == ["text", "longer", "number"]
    assert (report["problem"], report["coverage"]) == (None, 62)
    assert report["outputs"][0]["shape"] == ["n", 3]


def test_strings_on_the_command_line(command):
    onnx.save(parse("g (string[n] s) => (string[n] t) { t = StringConcat(s, s) }"), "model.onnx")
    np.savez("in.npz", s=np.array(["a", "b\n"]))
    command("run", "model.onnx", "in.npz", "--backends", BOTH, "-o", "out.npz")
    assert np.load("out.npz")["t"].tolist() == ["aa", "b\nb\n"]
    assert "1 onnxruntime" in command("inspect", "model.onnx", "--backends", BOTH).out


def test_the_native_path_imports_no_backend(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(parse("g (float x) => (float y) { y = Abs(x) }"), path)
    onnxcc.compile(path)
    code = "import sys, onnxcc; onnxcc.compile(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, path], text=True).split()
    assert not {"onnx", "onnxruntime", "openvino", "onnxcc.backends"} & set(loaded)
