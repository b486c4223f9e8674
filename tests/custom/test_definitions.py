"""Operators over tensors, as ONNX functions and in C, and the plug-in files that hold them."""

import re
import textwrap

import numpy as np
import pytest
from text_models import floats, parse

import onnxcc
from onnxcc.custom import Operators, Result, Tensor, call_c, standard

ONE = parse("g (float[n, 3] x) => (float[] y) { [mine] a = local.Op <k = 2.0> (x)  y = Neg(a) }")
TWO = parse("g (float[n, 3] x) => (float[] y) { [one] a = Neg(x)  [two] y = Neg(a) }")
X = floats(2, 3)
SCALE = """static int scale(const float *x, int64_t count, float k, float *y) {
    for (int64_t i = 0; i < count; i++) y[i] = k * x[i];
    return count > 9 ? 7 : 0;
}"""


def defined(function, name="Op", domain="local", **keywords):
    operators = Operators()
    operators.op(name, domain=domain, **keywords)(function)
    return operators


def output(model, plugin, x=X):
    return onnxcc.compile(model, plugin=plugin).run({"x": x})["y"]


def in_c(source):
    return lambda x, *, k: call_c(source, "scale", [x, x.size, k], Result(x.shape, x.dtype))


def test_a_definition_over_tensors_fuses():
    model = onnxcc.compile(ONE, plugin=defined(lambda x, *, k: x.map(lambda value: k * value)))
    np.testing.assert_array_equal(model.run({"x": X})["y"], -2 * X)
    assert len(model.manifest.layers) == 1


def test_an_onnx_function_exports(tmp_path):
    operators = Operators()
    operators.function("""<domain: "local", opset_import: ["": 13]>
        Op <k> (x) => (y) { c = Constant <value_float: float = @k> ()  y = Mul(x, c) }""")
    np.testing.assert_array_equal(output(ONE, operators), -2 * X)
    assert onnxcc.export(ONE, tmp_path / "project", plugin=operators).outputs[0].shape == ("n", 3)


def test_c_gets_sizes_and_attributes_and_may_fail():
    model = onnxcc.compile(ONE, plugin=defined(in_c(SCALE)))
    np.testing.assert_array_equal(model.run({"x": X})["y"], -2 * X)
    with pytest.raises(onnxcc.InputError, match=r'Op "mine".* scale returned 7'):
        model.run({"x": floats(4, 3)})


def test_a_built_in_is_replaced_for_all_nodes_or_for_one():
    def double(x):
        return standard("Add", x, x)

    np.testing.assert_array_equal(output(TWO, defined(double, "Neg", "")), 4 * X)
    np.testing.assert_array_equal(output(TWO, defined(double, "Neg", "", node="two")), -2 * X)
    np.testing.assert_array_equal(output(TWO, ()), X)
    with pytest.raises(onnxcc.UsageError, match='Did you mean "two"'):
        output(TWO, defined(double, "Neg", "", node="twoo"))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, *, k: 1 // 0, r"raised ZeroDivisionError at line \d+"),
        (lambda x, *, k: np.zeros(3), "returned ndarray"),
        (lambda x, *, k: Tensor(x.shape, x.dtype), "without elements"),
        (lambda x, *, k: Tensor([x.shape[0], 4], x.dtype, lambda i: x[i]), "reads index 3"),
        (lambda x: x, 'attribute "k"'),
        (lambda x, more, *, k: x, 'lacks its input "more"'),
        (in_c(SCALE.replace("k * x", "q * x")), "undeclared identifier 'q'"),
        (in_c(SCALE.replace("float k", "double k")), "conflicting types"),
        (in_c("int other(void);"), "does not define"),
    ],
)
def test_mistakes_name_the_node(function, expected):
    with pytest.raises(onnxcc.Error, match=expected) as caught:
        output(ONE, defined(function))
    assert 'Op "mine"' in str(caught.value)


def test_the_skeleton_in_the_message_works_once_filled_in(tmp_path):
    with pytest.raises(onnxcc.UnsupportedError) as caught:
        onnxcc.compile(ONE)
    skeleton = textwrap.dedent(str(caught.value).partition("--plugin:\n")[2])
    (tmp_path / "mine.py").write_text(re.sub("raise .*", "return k * input_0", skeleton))
    np.testing.assert_array_equal(output(ONE, tmp_path / "mine.py"), -2 * X)


def test_a_change_to_a_plug_in_or_to_what_it_reads_is_compiled(tmp_path):
    plugin = tmp_path / "mine.py"
    for sign, factor in [("+", 3), ("+", 4), ("-", 4)]:
        plugin.with_suffix(".txt").write_text(str(factor))
        plugin.write_text(
            "import pathlib, onnxcc.custom\n"
            "factor = float(pathlib.Path(__file__).with_suffix('.txt').read_text())\n"
            "operators = onnxcc.custom.Operators()\n"
            f"operators.op('Op', domain='local')(lambda x, *, k: x.map(lambda v: v {sign} factor))"
        )
        np.testing.assert_array_equal(output(ONE, plugin), -(X + int(f"{sign}{factor}")))


@pytest.mark.parametrize(
    ("text", "expected"),
    [("x = 1", "defines no operators"), ("def", "SyntaxError"), ("exit(3)", "SystemExit")],
)
def test_a_broken_file(tmp_path, text, expected):
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(onnxcc.UsageError, match=f"mine.py.* {expected}"):
        onnxcc.compile(ONE, plugin=tmp_path / "mine.py")
