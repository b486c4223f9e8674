"""Large weights bypass protobuf, and come out the same."""

import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from text_models import floats, parse

import onnxcc
from onnxcc.base import sources
from onnxcc.frontend import graph

W = floats(101, 67)


def stored(model):
    return graph.prepare(sources.resolve(model), onnxcc.Options()).model.graph


def weighted():
    return parse("g (float[1, 101] x) => (float[1, 67] y) { y = MatMul(x, w) }", w=W)


@pytest.mark.parametrize("raw", [True, False])
def test_initializers_and_constants_within_branches(raw):
    model = parse(
        """g (bool c) => (float[101, 67] y) {
            y = If <then_branch = t () => (float[] a) { a = Constant <value = float {0}> () },
                    else_branch = e () => (float[101, 67] b) { b = Neg(w) }> (c)
        }"""
    )
    tensor = onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, W.shape, W, raw)
    tensor.doc_string = "kept"
    model.graph.initializer.extend([tensor, tensor])
    model.graph.node[0].attribute[0].g.node[0].attribute[0].t.CopyFrom(tensor)
    loaded = stored(model)
    constant = loaded[0].attributes["then_branch"].value[0].attributes["value"].value
    for each in (loaded.initializers["w"].const_value, constant):
        np.testing.assert_array_equal(each.numpy(), W)
        assert each.numpy().flags.aligned and each.numpy() is each.numpy()
        assert each.doc_string == "kept"


def test_damage_is_still_found():
    short, twice = weighted(), weighted()
    short.graph.initializer[0].raw_data = W.tobytes()[:-4]
    twice.graph.initializer.append(onnx.numpy_helper.from_array(-W, "w"))
    cut = weighted().SerializeToString()[:-100]
    for model, words in ((short, "holds 27,064 bytes"), (twice, "twice"), (cut, "truncated")):
        with pytest.raises(onnxcc.ModelError, match=words):
            stored(model)


def test_weights_are_held_once_and_outlast_their_file(tmp_path):
    weights = {f"w{k}": floats(512, 512, seed=k) for k in range(4)}
    path = tmp_path / "m.onnx"
    onnx.save(parse("g () => (float[512, 512] y) { y = Sum(w0, w1, w2, w3) }", **weights), path)
    tracemalloc.start()
    loaded = stored(path)
    path.write_bytes(b"")
    arrays = {name: value.const_value.numpy() for name, value in loaded.initializers.items()}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * sum(array.nbytes for array in arrays.values())
    np.testing.assert_equal(arrays, weights)


def test_sympy_is_imported_only_when_it_is_used():
    program = """if True:
        import sys, onnxcc
        onnxcc.operators()
        assert "sympy" not in sys.modules
        import onnx_ir
        assert (onnx_ir.SymbolicDim("max(n, 3)") * 2).evaluate({"n": 5}) == 10
        assert isinstance(sys.modules["sympy"].Max, type)
    """
    subprocess.run([sys.executable, "-c", program], check=True)
