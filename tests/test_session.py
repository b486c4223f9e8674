"""Each program here runs under onnxruntime and under onnxcc, and must see the same."""

import numpy as np
import onnx
import pytest
from text_models import floats, parse

import onnxcc
import onnxcc.session

onnxruntime = pytest.importorskip("onnxruntime")

MODEL = parse(
    """voice (float[batch, ?] x, float[2, batch, 3] state, int64 rate)
        => (float[batch, length] y, double[2, batch, depth] next, bool flag) {
        y = Relu(x)
        next = Cast <to = 11> (state)
        flag = Equal(rate, rate)
    }"""
)
MODEL.producer_name, MODEL.doc_string, MODEL.graph.doc_string = "maker", "about", "inner"
onnx.helper.set_model_props(MODEL, {"character": "a\n\u6f22\n"})
FEED = {"x": floats(1, 5), "state": floats(2, 1, 3), "rate": np.array(16000)}


def observe(engine, source):
    settings = engine.SessionOptions()
    settings.log_severity_level, settings.enable_cpu_mem_arena = 4, False
    settings.graph_optimization_level = engine.GraphOptimizationLevel.ORT_ENABLE_ALL
    settings.execution_mode = engine.ExecutionMode.ORT_SEQUENTIAL
    settings.intra_op_num_threads = settings.inter_op_num_threads = 1
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    session = engine.InferenceSession(source, sess_options=settings, providers=providers)
    meta = session.get_modelmeta()
    results = [
        session.run(None, FEED),
        session.run([], FEED, engine.RunOptions()),
        session.run(output_names=["flag", "y"], input_feed=FEED),
        session.run(("y",), {**FEED, "x": FEED["x"].tolist()}),
    ]
    return {
        "cpu": ("CPUExecutionProvider" in engine.get_available_providers(), engine.get_device()),
        "providers": session.get_providers(),
        "inputs": [(x.name, x.type, x.shape) for x in session.get_inputs()],
        "outputs": [(x.name, x.type, x.shape) for x in session.get_outputs()],
        "meta": {name: getattr(meta, name) for name in dir(meta) if name[0] != "_"},
        "threads": session.get_session_options().intra_op_num_threads,
        "entry": settings.get_session_config_entry("session.intra_op.allow_spinning"),
        "results": [(type(r), [(type(a), a.dtype, a.tolist()) for a in r]) for r in results],
    }


def test_a_program_sees_the_same(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(MODEL, path)
    for source in (str(path), path, MODEL.SerializeToString()):
        assert observe(onnxcc.session, source) == observe(onnxruntime, source)


def test_outputs_are_listed_before_a_model_can_be_built():
    model = parse("g (float[] x) => (float[] y) { y = Neg(x) }").SerializeToString()
    for engine in (onnxruntime, onnxcc.session):
        session = engine.InferenceSession(model)
        assert [(x.name, x.type, x.shape) for x in session.get_outputs()] == [
            ("y", "tensor(float)", [])
        ]
        assert session.run(["y"], {"x": np.float32([1])})[0] == -1


def test_onnxruntimes_own_options_and_onnxccs():
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 3
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = onnxcc.session.InferenceSession(
            MODEL, settings, ["CUDAExecutionProvider", "CPUExecutionProvider"], output="y"
        )
    assert session.model.threads == 3
    assert [output.name for output in session.get_outputs()] == ["y"]


@pytest.mark.parametrize(
    ("names", "feed", "expected"),
    [
        (["nxt"], FEED, 'Did you mean "next"'),
        ("y", FEED, "a list of output names"),
        (None, {"x": FEED["x"]}, 'no value is given for "state", "rate"'),
    ],
)
def test_bad_calls(names, feed, expected):
    with pytest.raises(onnxcc.InputError, match=expected):
        onnxcc.session.InferenceSession(MODEL).run(names, feed)
