"""Inputs that have a default, because an initializer has their name."""

import numpy as np
import onnx
import pytest
from text_models import parse

import onnxcc

MODEL = parse(
    "g (float[n] gain, float[2] x) => (float[2] y) { y = Mul(x, gain) }", gain=np.float32([2])
)
X, GAIN = np.float32([1, 10]), np.float32([3, 4])


@pytest.mark.parametrize("backends", ["native", "onnxruntime"])
def test_a_compiled_model_takes_a_value_or_none(backends):
    model = onnxcc.compile(MODEL, backends=backends)
    assert [port.name for port in model.inputs] == ["x"]
    assert model.run({"x": X, "gain": GAIN})["y"].tolist() == [3, 40]
    assert model.run({"x": X})["y"].tolist() == [2, 20]
    with pytest.raises(onnxcc.InputError, match='no value is given for "x"'):
        model.run({"gain": GAIN})
    with pytest.raises(onnxcc.InputError, match='no input "gian"'):
        model.run({"x": X, "gain": GAIN, "gian": GAIN})


def test_a_session_lists_and_takes_it():
    session = onnxcc.InferenceSession(MODEL)
    (gain,) = session.get_overridable_initializers()
    assert (gain.name, gain.type, gain.shape) == ("gain", "tensor(float)", ["n"])
    assert session.run(["y"], {"x": X, "gain": GAIN})[0].tolist() == [3, 40]


def test_samples_give_it_or_leave_it_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("both", x=X, gain=GAIN)
    np.savez("plain", X)
    np.save("first", X)
    np.save("gain", GAIN)
    for data in (["both.npz", "plain.npz"], [{"x": X, "gain": GAIN}, {"x": X}]):
        assert [r["y"].tolist() for r in onnxcc.run(MODEL, *data)] == [[3, 40], [2, 20]]
        assert onnxcc.verify(MODEL, *data)
    for data in (["gain=gain.npy", "first.npy"], ["gain.npy", "first.npy"]):
        assert onnxcc.run(MODEL, *data)[0]["y"].tolist() == [3, 40]


def test_options_by_position_pass_it_by():
    model = onnxcc.compile(MODEL, input_shape="[2]", scale=2)
    assert model.run({"x": X, "gain": GAIN})["y"].tolist() == [1.5, 20]


def test_a_frozen_one_takes_no_value():
    with pytest.raises(onnxcc.InputError, match='no input "gain"'):
        onnxcc.compile(MODEL, input="gain->5").run({"x": X, "gain": GAIN})


def test_state_starts_from_the_default():
    stream = onnxcc.compile(MODEL).with_state({"gain": "y"})
    for _ in range(2):
        stream.run({"x": X})
    assert stream.state["gain"].tolist() == [2, 200]


def test_a_written_model_keeps_it_on_request(command):
    onnx.save(MODEL, "m.onnx")
    command("simplify", "m.onnx", "-o", "s.onnx", "--override", "gain")
    assert [value.name for value in onnx.load("s.onnx").graph.input] == ["x", "gain"]
    assert '"x"' in command("run", "m.onnx", "--override", "x", status=1).err
