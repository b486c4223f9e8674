"""Sequences of known length become plain tensors."""

import numpy as np
import onnx_ir as ir
import pytest
import random_lists
from text_models import floats, parse, prepare, run

import onnxcc
from onnxcc.frontend.simplify import simplify

_NUMBERS = {"zero": 0, "one": 1, "two": 2, "last": -1, "sizes": [1, 0, 4], "yes": True}
_APPENDING = """rows = Loop (trips, yes, start) <body = b (int64 t, bool go, seq(float[]) s)
        => (bool on, seq(float[]) longer) {
    on = Identity(go)  old = SequenceAt(s, last)  step = Cast <to = 1> (t)  new = Add(old, step)
    longer = SequenceInsert(s, new)
}>"""


def model(body, trips=3):
    text = f"g (float[n, 5] x, int64 k, bool c) => (float[] y) {{ {body} }}"
    return parse(text, 17, trips=trips, **_NUMBERS)


def feeds():
    return [{"x": floats(n, 5), "k": np.array(n - 5), "c": np.array(n > 4)} for n in (4, 6)]


def sequence_operators(proto):
    kinds = {node.op_type for node in ir.from_proto(proto).graph.all_nodes()}
    return {kind for kind in kinds if "Sequence" in kind or "Optional" in kind}


@pytest.mark.parametrize(
    "body",
    [
        """parts = SplitToSequence <axis = 1> (x, two)
        a = SequenceAt(parts, zero)  b = SequenceAt(parts, last)  s = SequenceConstruct(b, a)
        y = ConcatFromSequence <axis = -1> (s)""",
        """parts = SplitToSequence <axis = -1> (x, sizes)  fewer = SequenceErase(parts, zero)
        more = SequenceInsert(fewer, x, last)  y = ConcatFromSequence <axis = 1> (more)""",
        """parts = SplitToSequence <axis = 1, keepdims = 0> (x)  fewer = SequenceErase(parts)
        y = ConcatFromSequence <axis = -2, new_axis = 1> (fewer)""",
        "parts = SplitToSequence(x, two)  y = SequenceAt(parts, one)",
        "parts = SplitToSequence(x)  y = SequenceAt(parts, k)",
        "m = Neg(x)  s = SequenceConstruct(x, m, x)  y = SequenceAt(s, k)",
        "some = Optional(x)  same = OptionalGetElement(some)  y = Neg(same)",
        f"start = SequenceConstruct(x)  {_APPENDING}  y = ConcatFromSequence <axis = 0> (rows)",
        """parts = SplitToSequence <axis = 1> (x, two)
        s = SequenceMap <body = f (float[] a, float b) => (float[] r) { r = Mul(a, b) }>
            (parts, top)
        top = ReduceMax <keepdims = 0> (x)  y = ConcatFromSequence <axis = 1> (s)""",
        """m = Neg(x)  pair = SequenceConstruct(x, m)
        s = If (c) <then_branch = a () => (seq(float[]) u) { u = Identity(pair) },
            else_branch = b () => (seq(float[]) v) { w = Abs(x)  v = SequenceConstruct(m, w) }>
        y = ConcatFromSequence <axis = 0> (s)""",
    ],
)
def test_none_is_left(body, rewritten):
    rewritten(model(body), *feeds())
    assert not sequence_operators(rewritten.model)


def test_a_long_loop_is_unrolled_only_on_request(rewritten):
    body = f"start = SequenceConstruct(x)  {_APPENDING}  y = ConcatFromSequence <axis = 0> (rows)"
    assert "Loop" in rewritten(model(body, 70), *feeds())
    rewritten(model(body, 70), *feeds(), avoid="SequenceInsert")
    assert not sequence_operators(rewritten.model)


def test_a_sequence_of_unknown_length_cannot_be_avoided():
    net = model("parts = SplitToSequence(x, two)  y = ConcatFromSequence <axis = 0> (parts)")
    with pytest.raises(onnxcc.UnsupportedError, match="does not have a known length"):
        simplify(prepare(net), "ConcatFromSequence")


@pytest.mark.parametrize("seed", range(7))
@pytest.mark.parametrize("sizes", [None, "x[3]"])
def test_random_programs_keep_their_results(seed, sizes):
    program = random_lists.Program(seed, borders=False)
    simplify(prepared := prepare(program.model, input=sizes))
    feed = {"x": np.array([4, 11, 30])}
    assert run(prepared, **feed) == run(program.model, **feed)
