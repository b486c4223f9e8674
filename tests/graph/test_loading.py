import gzip
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper
from text_models import floats, input_shapes, op_types, parse, prepare, run

from onnxcc.base.errors import Error, ModelError, UnsupportedError, UsageError
from onnxcc.frontend import graph

ADD = "g (float[4] x) => (float[4] y) { y = Add(x, w) }"
BRANCHES = """g (float[4] x, bool c) => (float[4] y) {
    y = If(c) <then_branch = t () => (float[4] a) { a = Neg(late) },
               else_branch = e () => (float[4] late) { }>
    dead = Abs(x)
    late = Relu(x)
}"""
FUNCTIONS = """g (float[4] x) => (float[4] y, float[4] t, float[4] same) {
    t = local.Outer <slope = 0.5> (x)
    y = local.Outer (t)
    same = local.Pass (x)
}
<domain: "local", opset_import: ["": 13, "local": 1]>
Outer <slope: float = 0.25> (x) => (y) {
    t = local.Inner <a: float = @slope> (x)  u = Add(t, t)  y = Add(u, u)
}
<domain: "local", opset_import: ["": 12]>
Inner <a> (x, top) => (y) { y = LeakyRelu <alpha: float = @a> (x) }
<domain: "local", opset_import: ["": 13]>
Pass (x) => (x) { }
"""


def sparse_model():
    model = parse("g (float[2,2] x) => (float[2,2] y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    indices = numpy_helper.from_array(np.int64([[0, 1], [1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    return model


def test_sorts_with_captures_and_keeps_dead_nodes():
    prepared, x = prepare(parse(BRANCHES)), floats(4)
    assert op_types(prepared) == ["Relu", "If", "Abs"]
    for condition, sign in ((True, -1), (False, 1)):
        np.testing.assert_array_equal(
            run(prepared, x=x, c=np.array(condition))[0], sign * x.clip(0)
        )


def test_long_reversed_chain():
    model = parse("g (float[4] v0) => (float[4] v5000) { }")
    model.graph.node.extend(
        helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(5000))
    )
    names = [node.outputs[0].name for node in prepare(model).model.graph]
    assert names == [f"v{i + 1}" for i in range(5000)]


def test_functions_get_their_own_attributes_and_names():
    prepared, x = prepare(parse(FUNCTIONS)), floats(4)
    assert not prepared.model.functions
    t = 4 * np.where(x < 0, 0.5 * x, x)
    np.testing.assert_allclose(run(prepared, x=x), [4 * np.where(t < 0, 0.25 * t, t), t, x])


def test_interface():
    model = parse(
        "g (float[4] w, float[4] x, int64 u) => (y, x, w, y) { y = Add(x, w) }", w=floats(4)
    )
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    prepared = prepare(model)
    assert input_shapes(prepared) == {"x": [4], "u": []}
    assert [value.name for value in prepared.model.graph.outputs] == ["y", "x", "w", "y"]
    assert prepared.model.graph.outputs[2].dtype == ir.DataType.FLOAT
    assert (prepared.model.opset_imports[""], prepared.model.graph[0].domain) == (13, "")


def test_unknown_sizes():
    model = parse("g (float[4] x) => (y) { y = Neg(x) }")
    shapes = {"a": [-1, "?", "", "None", "unk__1", None, "n", 3], "b": [0, 3], "c": [0], "d": None}
    model.graph.input.extend(helper.make_tensor_value_info(n, 1, s) for n, s in shapes.items())
    prepared = prepare(model)
    assert input_shapes(prepared) == {
        "x": [4], "a": [None] * 6 + ["n", 3], "b": [None, 3], "c": [0], "d": None,
    }  # fmt: skip
    assert prepared.bounds == {("b", 0): (0, None)}


def test_sparse_initializer():
    result = run(prepare(sparse_model()), x=np.zeros((2, 2), "f"))[0]
    assert result.tolist() == [[0, 5], [7, 0]]


def damaged(change):
    model = parse(ADD, w=floats(4))
    change(model)
    return model.SerializeToString()


def calls(levels, width):
    body = " ".join(f"v{i + 1} = local.F{{0}}(v{i})" for i in range(width))
    header = '<domain: "local", opset_import: ["": 13]>'
    functions = [
        f"{header} F{i} (v0) => (v{width}) {{ {body.format(i + 1)} }}" for i in range(levels)
    ]
    return "g (float x) => (y) { y = local.F0(x) }" + "\n".join(functions)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (b"PK\x03\x04" + bytes(26) + b"archive/data.pkl", "PyTorch"),
        (b"\x1c\0\0\0TFL3\0\0", "TFLite"),
        (damaged(id)[:40], "truncated"),
        (damaged(lambda m: m.ClearField("opset_import")), "no opset"),
        (damaged(lambda m: m.graph.initializer[0].dims.append(2)), '"w" holds 16 bytes'),
        (damaged(lambda m: m.graph.initializer[0].dims.append(2**40)), "limit of 16 GiB"),
        (damaged(lambda m: m.graph.initializer[0].dims.extend([1] * 40)), "rank 41"),
        (damaged(lambda m: m.graph.input[0].ClearField("type")), "not declared as a tensor"),
        (damaged(id).replace(b"Add", b"A\xff\xfe"), "UTF-8"),
        (parse("g (float x) => (y) { y = Add(x, W74) }"), 'Add that makes "y" needs "W74"'),
        (parse("g (float x) => (z) { y = Neg(x) }"), 'outputs "z"'),
        (parse("g (float x) => (y) { y = Add(x, z)  z = Neg(y) }"), "cycle"),
        (parse("g (float x) => (y) { y = Neg(x)  y = Abs(x) }"), '"y" is defined twice'),
        (parse(calls(2, 1).replace("local.F2", "local.F0")), "recursive"),
        (parse(calls(20, 4)), "1,000,000 nodes"),
        (parse(calls(40, 1)), "nested"),
        (parse(FUNCTIONS, opset=16), "one opset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(source, words):
    with pytest.raises(Error, match=words):
        prepare(source)


@pytest.mark.parametrize("depth", [28, 1000])
def test_deep_nesting(depth):
    model = parse("g (bool c) => (c) { }")
    inner = model.graph
    for _ in range(depth):
        node = inner.node.add(op_type="If", input=["c"], output=["y"])
        inner = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        inner.name = "branch"
    with pytest.raises((ModelError, UnsupportedError), match="limit of 24"):
        prepare(model)


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "mo dèle" / "m.onnx"
    path.parent.mkdir()
    model = prepare(parse(ADD.replace("4", "500"), w=floats(500))).model
    graph.save(model, path, inline_bytes=0)
    assert not isinstance(model.graph.initializers["w"].const_value, ir.ExternalTensor)
    return path, path.with_name("m.onnx.data")


def test_external_data_round_trip(external):
    path, data = external
    prepared = prepare(path)
    assert prepared.external_files == (data,)
    for model in (prepared, onnx.load(path)):
        np.testing.assert_array_equal(run(model, x=np.zeros(500, "f"))[0], floats(500))
    path.unlink()
    with pytest.raises(UsageError, match="belongs to no model"):
        graph.save(prepared.model, path, inline_bytes=0)


def test_external_data_faults(external, tmp_path):
    path, data = external
    with pytest.raises(ModelError, match="Pass the model's path"):
        prepare(path.read_bytes())
    outside = data.rename(tmp_path / "outside")
    with pytest.raises(ModelError, match=r'"m\.onnx\.data" is missing'):
        prepare(path)
    data.write_bytes(bytes(10))
    with pytest.raises(ModelError, match=r'"m\.onnx\.data" is truncated'):
        prepare(path)
    data.unlink()
    data.symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    for location in (data.name, "../outside", str(outside)):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ModelError, match="outside the model's folder"):
            prepare(path)


def mutate(data, generator):
    data = bytearray(data)
    for _ in range(generator.randint(1, 3)):
        position = generator.randrange(len(data))
        data[position] = generator.choice([generator.randrange(256), data[position] ^ 1, 0, 8])
    return bytes(data)


def test_mutated_bytes_load_or_are_refused():
    generator, refused = random.Random(0), 0
    for model in (parse(BRANCHES), parse(FUNCTIONS), parse(ADD, w=floats(4)), sparse_model()):
        for _ in range(300):
            try:
                prepare(mutate(model.SerializeToString(), generator))
            except Error:
                refused += 1
    assert 0 < refused < 1200
