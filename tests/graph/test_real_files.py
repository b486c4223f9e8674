"""Files as exporters and editors leave them, from the bytes to the results."""

import numpy as np
import onnx
import pytest
from text_models import floats, parse, run

import onnxcc
from onnxcc import backend
from onnxcc.base import limits


def results(model, **feed):
    return list(onnxcc.compile(model).run(feed).values())


def test_wrong_and_repeated_outputs():
    model = parse("g (float[n] x) => (int64[7,7] y, float y, bool[2] x) { y = Neg(x) }")
    outputs = backend.prepare(model).run([np.float32([1, 2, 3])])
    assert [y.tolist() for y in outputs] == [[-1, -2, -3], [-1, -2, -3], [1, 2, 3]]


def test_sizes_through_floats_round_as_float32_does():
    model = parse(
        """g (float[n] x) => (y, z) {
            s = Shape(x)  f = Cast<to=1>(s)  m = Mul(f, ratio)
            a = Floor(m)  b = Cast<to=7>(a)  y = ConstantOfShape(b)
            c = Ceil(m)  d = Cast<to=7>(c)  z = ConstantOfShape(d) }""",
        ratio=np.float32(0.7),
    )
    compiled = onnxcc.compile(model)
    for size in (0, 1, 10, 20, 30, 90, 170):
        ours = compiled.run({"x": floats(size)}).values()
        assert [y.shape for y in ours] == [y.shape for y in run(model, x=floats(size))]


def test_negative_pads_crop():
    model = parse("g (float[n] x) => (y) { y = Pad(x, pads) }", pads=[-2, 1])
    assert results(model, x=[1, 2, 3, 4])[0].tolist() == [3, 4, 0]
    with pytest.raises(onnxcc.InputError, match="negative size"):
        results(model, x=[])


def test_a_reshape_that_contradicts_the_input():
    model = parse("g (float[1,3,5] x) => (y) { y = Reshape(x, shape) }", shape=[2, 8])
    with pytest.raises(onnxcc.ModelError, match=r'Reshape "y" cannot arrange 15 .* \[2, 8\]'):
        onnxcc.compile(model)


def test_weights_past_two_gigabytes(tmp_path):
    """The file has holes, and only the rows that are gathered are read."""
    rows, width = 2**19 + 8, 1024
    path = tmp_path / "grand modèle" / "m.onnx"
    path.parent.mkdir()
    table = np.memmap(path.with_name("poids é.bin"), np.float32, "w+", shape=(rows, width))
    table[-1] = np.arange(width)
    table.flush()
    model = parse("g (float[1024] x) => (y) { r = Gather(w, last)  y = Add(x, r) }", last=-1)
    w = model.graph.initializer.add(name="w", data_type=1, dims=[rows, width], data_location=1)
    w.external_data.add(key="location", value="poids é.bin")
    path.write_bytes(model.SerializeToString())
    np.testing.assert_array_equal(results(path, x=np.ones(width))[0], np.arange(width) + 1)


def test_opsets_outside_the_known_ones():
    text = "g (float[2] x) => (y) { y = NODE }"
    assert results(parse(text.replace("NODE", "Neg(x)"), 6), x=[1, 2])[0].tolist() == [-1, -2]
    with pytest.raises(onnxcc.UnsupportedError, match=r"opset 6.*PRelu may mean"):
        onnxcc.compile(parse(text.replace("NODE", "PRelu(x, x)"), 6))
    future = max(limits.LAST_OPSET, onnx.defs.onnx_opset_version()) + 1
    with pytest.raises(onnxcc.UnsupportedError, match=f"opset {future}.*Neg may mean"):
        onnxcc.compile(parse(text.replace("NODE", "Neg(x)"), future))


def test_a_sequence_inside_the_model():
    model = parse(
        """g (float[3,n] x, int64 k) => (y, z) {
            parts = SplitToSequence<keepdims=0>(x)  row = SequenceAt(parts, k)
            more = SequenceInsert(parts, row)  fewer = SequenceErase(more, first)
            y = ConcatFromSequence<axis=1, new_axis=1>(fewer)  z = SequenceLength(more) }""",
        first=0,
    )
    feed = {"x": floats(3, 5), "k": np.array(-2)}
    for actual, expected in zip(results(model, **feed), run(model, **feed), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
