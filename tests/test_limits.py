"""Models far beyond real ones are refused at once, and long ones cost in proportion."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from text_models import parse, run

import onnxcc
from onnxcc.base import limits, sources
from onnxcc.base.options import Options
from onnxcc.compiler import pipeline

_UNDER_A_CAP = """
import resource, sys, onnxcc
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    try:
        print(onnxcc.compile(path, threads=1).run({"x": [1.0]})["y"].ravel()[:1])
    except onnxcc.Error as error:
        print(" ".join(str(error).split()))
"""


def filled(count, rest):
    one = "<value = float[1] {1}>"
    text = f"g (float[1] x) => (y) {{ c = ConstantOfShape{one}(s)  {rest} }}"
    return parse(text, s=[count // 1000, 1000], zero=[0])


def doubling(count):
    nodes = " ".join(f"v{k + 1} = Concat<axis=0>(v{k}, v{k})" for k in range(count))
    return parse(f"g (float[1] x) => (y) {{ v0 = Identity(x) {nodes} y = Neg(v{count}) }}")


def test_huge_tensors_under_a_memory_cap(tmp_path):
    cases = [
        (filled(25 * 10**9, "y = Add(c, x)"), "the limits are"),
        (filled(2 * 10**9, "y = Add(c, x)"), "memory"),
        (filled(2 * 10**9, "y = CumSum(c, zero)"), "memory"),
        (filled(2 * 10**9, "y = NonZero(c)"), "the limits are"),
        (filled(2 * 10**9, "r = Gather(c, zero)  y = Add(r, x)"), "[2.]"),
        (
            filled(
                2 * 10**9, "t = Transpose(c) r = Gather(c, zero) m = MatMul(r, t) y = Add(m, x)"
            ),
            "[1001.]",
        ),
        (doubling(40), "the limits are"),
    ]
    paths = [tmp_path / f"{k}.onnx" for k in range(len(cases))]
    for path, (model, _) in zip(paths, cases):
        onnx.save(model, path)
    done = subprocess.run(
        [sys.executable, "-c", _UNDER_A_CAP, *paths], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for line, (_, words) in zip(done.stdout.splitlines(), cases, strict=True):
        assert words in line


def nested(kind, depth):
    """Control flow within control flow, which adds one to x at the bottom."""
    body = f"y{depth} = Add(x{depth}, one)"
    for k in reversed(range(depth)):
        inner, result = f"x{k + 1}", f"y{k + 1}"
        if kind == "If":
            taken = f"a () => ({result}) {{ {inner} = Identity(x{k}) {body} }}"
            other = f"b () => (z{k}) {{ z{k} = Neg(x{k}) }}"
            test = f"t{k} = Sub(x{k}, one) p{k} = ReduceMax(t{k}) c{k} = Cast<to=9>(p{k})"
            body = f"{test} y{k} = If<then_branch = {taken}, else_branch = {other}>(c{k})"
        else:
            grown = f"g{k} = Concat<axis=0>({result}, one)"
            step = f"a (i{k}, c{k}, {inner}) => (d{k}, g{k}) {{ {body} {grown} d{k} = Not(c{k}) }}"
            body = f"y{k} = Loop<body = {step}>(trips, yes, x{k})"
    return parse(f"g (float[1] x0) => (y0) {{ {body} }}", one=np.float32([1]), trips=5, yes=True)


@pytest.mark.parametrize("kind", ["If", "Loop"])
def test_nesting_near_the_limit(kind):
    depth = limits.MAX_NESTING - 4
    (y,) = onnxcc.compile(nested(kind, depth)).run({"x0": [5]}).values()
    assert y.tolist() == [6] + [1] * depth * (kind == "Loop")


LINKS = {
    "elementwise": "a = Add(x, one)  y = Tanh(a)",
    "shapes": "a = Shape(x)  y = Reshape(x, a)",
    "nested sizes": "a = Tile(x, two)  y = Slice(a, first, far, zero, two)",
    "counts": "a = Less(x, one)  y = Compress(x, a)",
}


def chain(link, count):
    (first, second), nodes = parse(f"g (x) => (y) {{ {link} }}").graph.node, []
    for k in range(count // 2):
        names = {"x": f"v{k}", "a": f"a{k}", "y": f"v{k + 1}"}
        for node in (first, second):
            inputs, outputs = (
                [names.get(n, n) for n in side] for side in (node.input, node.output)
            )
            nodes.append(onnx.helper.make_node(node.op_type, inputs, outputs))
    weights = {"one": np.float32([1]), "zero": [0], "first": [1], "two": [2], "far": [2**62]}
    model = parse(f"g (float[n] v0) => (v{count // 2}) {{ }}", **weights)
    model.graph.node.extend(nodes)
    return model


def calls_to_translate(model):
    """A measure of work that, unlike time, is the same on every run."""
    count, options = 0, Options()

    def counter(*_):
        nonlocal count
        count += 1

    prepared = pipeline.prepare(sources.resolve(model), options)
    sys.settrace(counter)
    try:
        pipeline.translate(pipeline.trace(prepared, options), options)
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("name", LINKS)
def test_work_grows_in_step_with_a_chain(name):
    short, long = (calls_to_translate(chain(LINKS[name], count)) for count in (100, 400))
    assert long < 5 * short


def test_a_chain_deeper_than_the_stack_runs():
    model, x = chain(LINKS["elementwise"], 4000), np.float32([-3, 0, 2])
    (y,) = onnxcc.compile(model).run({"v0": x}).values()
    np.testing.assert_allclose(y, run(model, v0=x)[0], 1e-5)
