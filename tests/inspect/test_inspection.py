"""What inspect says of a model."""

import itertools

import pytest
from text_models import floats, parse

import onnxcc
from onnxcc.backends import Backend
from onnxcc.custom import Operators, Result, call_c

PYRAMID = parse(
    """g (float[1, 4, height, 8] x) => (float[] y) <float[4] twice = {1, 1, 2, 2}> {
        [down] small = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, w)
        [up] large = Resize(small, , twice)
        [join] both = Concat <axis = 1> (x, large)
        [head] y = Conv(both, v)
        [idle] unused = Neg(x)
    }""",
    w=floats(4, 4, 3, 3),
    v=floats(2, 8, 1, 1),
)
ODD = parse("g (float[n] x) => (float[] y) { a = Abs(x)  [mine] b = local.Odd(a)  y = Neg(b) }")


class OnlyDet(Backend):
    def refusal(self, node):
        return None if node.op_type == "Det" else "it has only Det"

    def compile(self, model, threads):
        return dict


def test_figures_are_for_the_upper_bounds():
    report = onnxcc.inspect(PYRAMID, input="x[1,4,2..20,8]")
    assert (report.coverage, report.parameters) == (100, 144 + 16 + 4)
    assert report.flops == 2 * (144 * 10 * 4 + 16 * 20 * 8)
    assert (report.memory.inputs, report.memory.outputs) == (4 * 4 * 20 * 8, 4 * 2 * 20 * 8)
    assert [node.status for node in report.nodes] == ["compiles"] * 4 + ["dead"]
    assert report.code_bytes > 0


def test_the_c_compiler_runs_only_for_the_code_size(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    report = onnxcc.inspect(PYRAMID, html=tmp_path / "page.html")
    mixed = parse("g (float[2, 2] x) => (y) { a = Abs(x)  y = Det(a) }")
    parts = onnxcc.inspect(mixed, backends=[OnlyDet(), "native"])
    assert [piece.backend for piece in parts.pieces] == ["native", "OnlyDet"] and not parts.problem
    assert report.as_json()["code_bytes"] is None and not (tmp_path / "onnxcc").exists()
    assert report.code_bytes == onnxcc.inspect(PYRAMID, code_size=True).as_json()["code_bytes"] > 0
    assert onnxcc.inspect(mixed, target="cortex-m7").as_json()["code_bytes"] > 0


def test_the_arena_picture_has_no_overlap_and_fits_the_schedule():
    report = onnxcc.inspect(PYRAMID, {"x": floats(1, 4, 6, 8)})
    regions = report.memory.regions
    assert regions and all(0 <= r.first <= r.last < len(report.schedule) for r in regions)
    for a, b in itertools.combinations(regions, 2):
        apart = a.offset + a.bytes <= b.offset or b.offset + b.bytes <= a.offset
        assert apart or a.last < b.first or b.last < a.first


def test_requirements_and_reasons_are_in_words():
    report = onnxcc.inspect(PYRAMID, shapes_only=True)
    assert report.coverage is None
    (requirement,) = report.requirements
    assert "height is a multiple of 2" in requirement.text and 'Concat "join"' in requirement.nodes
    why = report.why("large")
    assert why.index('Resize "up"') < why.index('Conv "down"') < why.index('axis 2 of input "x"')
    channels = report.why("y").split("  axis ")[2]
    assert 'Conv "head"' in channels and "join" not in channels
    with pytest.raises(onnxcc.UsageError, match='mean "large"'):
        report.why("larg")
    with pytest.raises(onnxcc.InputError, match='Concat "join"'):
        onnxcc.inspect(PYRAMID, {"x": floats(1, 4, 5, 8)})


def test_a_pattern_of_sizes_with_an_odd_first_one():
    model = parse("""g (float[1, 1, n] x) => (float[] y) <float[3] times = {1, 1, 8}> {
        small = MaxPool <kernel_shape = [1], strides = [8]> (x)
        large = Resize(small, , times)
        y = Add(x, large)
    }""")
    texts = [each.text for each in onnxcc.inspect(model, shapes_only=True).requirements]
    assert any(text.endswith("8, 16 and so on, every 8") for text in texts), texts


def test_a_size_that_only_a_run_can_tell():
    model = parse("g (float[n] x) => (int64[] y) { [find] y = NonZero(x) }")
    why = onnxcc.inspect(model, shapes_only=True).why("y")
    assert 'NonZero "find"' in why and "from the data, and is at most n" in why


def test_unknown_operators_are_reported(tmp_path):
    report = onnxcc.inspect(ODD, html=tmp_path / "page.html", mermaid=tmp_path / "graph.mmd")
    assert [node.status for node in report.nodes] == ["compiles", "unsupported", "unchecked"]
    assert report.coverage == 33 and report.tensors["a"].shape == ["n"]
    assert "Odd" in report.problem
    assert 'class="box unsupported"' in (tmp_path / "page.html").read_text()
    assert ":::unsupported" in (tmp_path / "graph.mmd").read_text()


def test_full_coverage_means_that_the_c_compiles():
    operators = Operators()

    @operators.op("Odd", domain="local")
    def odd(x):
        return call_c("int odd(float *y) { mistake }", "odd", [], Result(x.shape, x.dtype))

    report = onnxcc.inspect(ODD, plugin=operators)
    assert report.coverage < 100 and "mistake" in report.problem


def test_a_numpy_operator_is_covered():
    operators = Operators()
    operators.numpy("Odd", domain="local")(lambda x: x[::2])
    report = onnxcc.inspect(ODD, plugin=operators, time=True)
    assert report.coverage == 100 and [tensor.name for tensor in report.inputs] == ["x"]
