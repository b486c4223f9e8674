"""Each program here runs under onnxruntime and under onnxcc, and must see the same."""

import json
import pickle
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from text_models import floats, parse

import onnxcc
import onnxcc.session

onnxruntime = pytest.importorskip("onnxruntime")

MODEL = parse(
    """voice (float[batch, unk__7] x, float[2, batch, 3] state, int64 rate)
        => (float[batch, None] y, double[2, batch, depth] next, bool flag) {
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


BOTH = pytest.mark.parametrize("engine", [onnxruntime, onnxcc.session], ids=["theirs", "ours"])
ADD = parse(
    "g (float[batch, width] x) => (float[batch, width] y, float[batch, width] z)"
    "{ y = Add(x, k)  z = Neg(x) }",
    k=np.float32([1]),
)
ADD.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
ADD_BYTES, X = ADD.SerializeToString(), floats(2, 3)


def test_the_classes_have_all_of_onnxruntimes_members():
    # These concern other devices, sparse tensors, or onnxruntime's own partitioning.
    absent = {"as_sparse_tensor", "ort_value_from_sparse_tensor", "device_mem_type"}
    absent |= {"get_provider_graph_assignment_info", "run_with_ortvaluevector"}
    missing = {
        member
        for name in ("InferenceSession", "SessionOptions", "RunOptions", "IOBinding", "OrtValue")
        for member in dir(getattr(onnxruntime, name))
        if member[0] != "_" and not hasattr(getattr(onnxcc.session, name), member)
    }
    assert missing <= absent


@BOTH
def test_binding(engine):
    session, x, z = engine.InferenceSession(ADD_BYTES), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z", "cpu", 0, onnx.TensorProto.FLOAT, z.shape, z.ctypes.data)
    binding.bind_output("y")
    x *= 2  # what is bound is the memory
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [-x, x + 1])
    np.testing.assert_array_equal(z, -x)
    y = binding.get_outputs()[1]
    described = y.shape(), y.data_type(), y.element_type(), y.device_name(), y.is_tensor()
    assert described == ([2, 3], "tensor(float)", 1, "cpu", True)
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", y)
    binding.bind_ortvalue_output("y", engine.OrtValue.ortvalue_from_numpy(z))
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(z, x + 1 + 1)
    binding.bind_cpu_input("x", X[:1])
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)


@BOTH
def test_values(engine):
    session = engine.InferenceSession(ADD_BYTES)
    value = engine.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    value.update_inplace(X)
    (z,) = session.run_with_ort_values(["z"], {"x": value})
    assert isinstance(z, engine.OrtValue)
    np.testing.assert_array_equal([z.numpy(), session.run(["z"], {"x": value})[0]], [-X, -X])


@BOTH
def test_overrides_with_external_data(engine, tmp_path):
    copy = onnx.load_from_string(ADD_BYTES)
    onnx.save(copy, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    settings = engine.SessionOptions()
    settings.add_free_dimension_override_by_name("batch", 2)
    settings.add_free_dimension_override_by_denotation("DATA_CHANNEL", 3)
    session = engine.InferenceSession(tmp_path / "m.onnx", settings)
    assert [each.shape for each in session.get_inputs() + session.get_outputs()] == [[2, 3]] * 3
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X + 1)
    five = engine.OrtValue.ortvalue_from_numpy(np.float32([5]))
    settings.add_external_initializers(["k"], [five])
    session = engine.InferenceSession(copy.SerializeToString(), settings)
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X + 5)


@BOTH
def test_errors_are_of_onnxruntimes_types(engine, tmp_path):
    session = engine.InferenceSession(ADD_BYTES)
    unknown = parse("g (float[1] x) => (float[1] y) { y = local.Nothing(x) }").SerializeToString()
    for name, call in [
        ("NoSuchFile", lambda: engine.InferenceSession(tmp_path / "absent.onnx")),
        ("InvalidProtobuf", lambda: engine.InferenceSession(b"not a model")),
        ("Fail", lambda: engine.InferenceSession(unknown)),
        ("InvalidArgument", lambda: session.run(None, {"x": X[0]})),
        ("InvalidArgument", lambda: session.run(["w"], {"x": X})),
    ]:
        with pytest.raises(getattr(engine.capi.onnxruntime_pybind11_state, name)) as raised:
            call()
        copy = pickle.loads(pickle.dumps(raised.value))
        assert isinstance(copy, getattr(onnxruntime.capi.onnxruntime_pybind11_state, name))
    with pytest.raises(ValueError, match="x"):
        session.run(None, {})
    with pytest.raises(TypeError):
        engine.InferenceSession(5)


@BOTH
def test_terminate_ends_a_run_from_another_thread(engine):
    endless = parse(
        """g (bool go, float[1] x) => (float[1] y) { y = Loop("", go, x) <body = b
            (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
            d = Identity(c)  w = Neg(v) }> }"""
    )
    session, options = engine.InferenceSession(endless.SerializeToString()), engine.RunOptions()
    threading.Timer(0.2, setattr, [options, "terminate", True]).start()
    with pytest.raises(Exception, match="terminate flag"):
        session.run(None, {"go": np.array(True), "x": X[0, :1]}, options)
    assert session.run(None, {"go": np.array(False), "x": X[0, :1]})[0] == X[0, 0]


@BOTH
def test_asynchronous_runs_profiles_and_optimized_files(engine, tmp_path):
    settings, done, seen = engine.SessionOptions(), threading.Event(), []
    settings.enable_profiling, settings.profile_file_prefix = True, str(tmp_path / "profile")
    settings.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    settings.intra_op_num_threads = 2
    session = engine.InferenceSession(ADD_BYTES, settings)
    session.run_async(["z"], {"x": X}, lambda *given: (seen.extend(given), done.set()), "mine")
    assert done.wait(60) and seen[1:] == ["mine", ""]
    np.testing.assert_array_equal(seen[0], [-X])
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [event["name"] for event in events].count("model_run") == 1
    saved = engine.InferenceSession(settings.optimized_model_filepath)
    np.testing.assert_array_equal(saved.run(None, {"x": X})[0], X + 1)


def run_program(text, folder):
    """`install` cannot be undone, so it gets a process of its own."""
    onnx.save(ADD, folder / "add.onnx")
    start = "import sys, numpy as np, onnxcc.session\nfeed = {'x': np.float32([[1, 2]])}\n"
    subprocess.run([sys.executable, "-c", start + textwrap.dedent(text)], cwd=folder, check=True)


def test_install_after_the_imports_leaves_the_rest_of_the_package_working(tmp_path):
    text = "g (float[n] x) => (float[n] y) { t = Cast<to=8>(x)  y = Cast<to=1>(t) }"
    onnx.save(parse(text), tmp_path / "strings.onnx")
    program = """
        import onnxruntime
        from onnxruntime import InferenceSession
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        class Child(InferenceSession): pass
        held, earlier = [InferenceSession], InferenceSession("add.onnx")

        onnxcc.session.install(backends="native,onnxruntime")
        onnxcc.session.install()
        settings = onnxruntime.SessionOptions()
        settings.add_free_dimension_override_by_name("batch", 1)
        for kind in onnxruntime.InferenceSession, InferenceSession, Child, held[0]:
            session = kind("add.onnx", settings)
            assert isinstance(session, onnxcc.InferenceSession)
            assert session.get_inputs()[0].shape == [1, "width"]
        value = onnxruntime.OrtValue.ortvalue_from_numpy(feed["x"])
        (y,) = session.run_with_ort_values(["y"], {"x": value})
        assert isinstance(y, onnxruntime.OrtValue)
        assert y.numpy().tolist() == earlier.run(["y"], feed)[0].tolist() == [[2, 3]]
        try:
            sys.exit(str(session.run(["w"], feed)))
        except InvalidArgument:
            pass
        assert InferenceSession("strings.onnx").run(None, {"x": [2.5]})[0] == 2.5
        assert onnxcc.verify("add.onnx")
        from onnxruntime.tools.onnx_model_utils import optimize_model
        import onnx, pathlib
        optimize_model(pathlib.Path("add.onnx"), pathlib.Path("theirs.onnx"))
        assert "com.microsoft" in str(onnx.load("theirs.onnx").opset_import)
    """
    run_program(program, tmp_path)


def test_install_without_onnxruntime(tmp_path):
    program = """
        sys.modules["onnxruntime"] = None  # as if it were absent
        onnxcc.session.install()
        import importlib.metadata, importlib.util, onnxruntime
        from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
        assert importlib.util.find_spec("onnxruntime")
        assert onnxruntime.__version__ in [
            each.version for each in importlib.metadata.distributions(name="onnxruntime", path=[])
        ]
        assert onnxruntime.InferenceSession("add.onnx").run(["y"], feed)[0].tolist() == [[2, 3]]
        for call, file, kind in [
            (onnxruntime.InferenceSession, "absent.onnx", NoSuchFile),
            (onnxcc.verify, "add.onnx", onnxcc.UsageError),
        ]:
            try:
                sys.exit(str(call(file)))
            except kind:
                pass
    """
    run_program(program, tmp_path)
