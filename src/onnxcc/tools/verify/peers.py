"""Loads a model into onnxruntime, OpenVINO or LiteRT, for comparing results and speed."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from onnxcc.extras import (
    engine_errors,
    import_onnxruntime,
    import_openvino,
    onnxruntime_options,
    require_extra,
)
from onnxcc.tools.data.files import Feed

type Run = Callable[[Feed], Feed]


def refusals(engine: str) -> AbstractContextManager[None]:
    return engine_errors(f"{engine} cannot run this model")


def load_onnxruntime(path: Path | None, threads: int) -> Run:
    """With its default optimizations, for timing."""
    runtime, settings = import_onnxruntime(), onnxruntime_options(threads)
    with refusals("onnxruntime"):
        return _runner(runtime.InferenceSession(path, settings, providers=["CPUExecutionProvider"]))


def load_reference(path: Path | None) -> Run:
    """onnxruntime without its optimizations, and with exact integer products."""
    from onnxcc.backends.exact import reference_session  # A timed process must not load onnx.

    assert path is not None
    with refusals("onnxruntime"):
        return _runner(reference_session(path))


def _runner(session: Any) -> Run:
    names = [output.name for output in session.get_outputs()]

    def run(feed: Feed) -> Feed:
        with refusals("onnxruntime"):
            return dict(zip(names, session.run(None, feed)))

    return run


def load_openvino(path: Path | None, threads: int, feed: Feed, precision: str = "f32") -> Run:
    """Compiled for the static shapes of `feed`, which is OpenVINO's fastest case."""
    core = import_openvino().Core()
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    with refusals("openvino"):
        model = core.read_model(path)
        used = {name for port in model.inputs for name in port.names} & feed.keys()
        model.reshape({name: list(feed[name].shape) for name in used})
        request = core.compile_model(model, "CPU", settings).create_infer_request()

    def run(feed: Feed) -> Feed:
        with refusals("openvino"):
            given = {name: feed[name] for name in used}
            results = request.infer(given, share_inputs=True, share_outputs=True)
        return {name: array for port, array in results.items() for name in port.names}

    return run


def load_litert(path: Path | None, threads: int) -> Run:
    """For a .tflite file, with LiteRT's default delegate, XNNPACK."""
    runtime = require_extra("ai_edge_litert.interpreter", "litert")
    with refusals("litert"):
        signature = runtime.Interpreter(str(path), num_threads=threads).get_signature_runner()

    def run(feed: Feed) -> Feed:
        with refusals("litert"):
            return dict(signature(**feed))

    return run
