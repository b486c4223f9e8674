"""The other engines: how each gets a model in its own format, and runs it on one thread.

Models are converted on this machine. As a program, this file runs in the emulator, without onnxcc:

    python peers.py ENGINE FILE PRECISION INPUTS.npz OUTPUTS.npz
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

BY_PRECISION = {
    "f32": ["litert", "ncnn", "mnn", "onnxruntime"],
    "half": ["ncnn", "mnn"],
    "int8": ["litert", "onnxruntime"],
}


def convert(engine, model, feed, folder):
    """The engine's file, for the sizes of `feed`."""
    copy = Path(shutil.copy(model, folder / "model.onnx"))
    shapes = ",".join(f"[{','.join(map(str, array.shape))}]" for array in feed.values())
    match engine:
        case "litert":
            file = folder / "model.tflite"
            command = [sys.executable, "-m", "onnxcc", "export", model, "-o", file]
            command += ["--input_shape", shapes]
        case "ncnn":
            file = folder / "model.ncnn.param"
            package = Path(importlib.util.find_spec("pnnx").origin).parent
            command = [package / "pnnx", copy, f"inputshape={shapes}", "fp16=0"]
        case "mnn":  # by its extension module, since its command sends telemetry
            file = folder / "model.mnn"
            command = [sys.executable, "-c", "import sys, _tools; _tools.mnnconvert(sys.argv)"]
            command += ["-f", "ONNX", "--modelFile", copy, "--MNNModel", file]
        case _:
            return model
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return file


def onnxruntime(file, feed, half):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as engine

    options = engine.SessionOptions()
    options.intra_op_num_threads = 1
    session = engine.InferenceSession(file, options)
    return lambda: session.run(None, feed)


def litert(file, feed, half):
    """Which runs on XNNPACK."""
    from ai_edge_litert import interpreter

    signature = interpreter.Interpreter(file, num_threads=1).get_signature_runner()
    return lambda: [*signature(**feed).values()]


def ncnn(file, feed, half):
    import ncnn as engine

    net = engine.Net()
    net.opt.num_threads, net.opt.use_bf16_storage = 1, False
    for kind in ("packed", "storage", "arithmetic"):
        setattr(net.opt, f"use_fp16_{kind}", half)
    net.load_param(file)
    net.load_model(file.removesuffix("param") + "bin")

    def run():
        extractor = net.create_extractor()
        for name, (image,) in zip(net.input_names(), feed.values()):  # it has no batch axis
            extractor.input(name, engine.Mat(image))
        return [np.array(extractor.extract(name)[1]) for name in net.output_names()]

    return run


def mnn(file, feed, half):
    from MNN import expr, nn

    options = {"backend": 0, "numThread": 1, "precision": "low" if half else "high"}
    manager = nn.create_runtime_manager((options,))
    module = nn.load_module_from_file(file, list(feed), [], runtime_manager=manager)

    def run():
        results = module.forward([expr.const(x, x.shape, expr.NCHW) for x in feed.values()])
        return [expr.convert(result, expr.NCHW).read().copy() for result in results]

    return run


def load(engine, file, feed, precision):
    """A function that runs the model on `feed`, and returns a list of its outputs."""
    loader = {each.__name__: each for each in (onnxruntime, litert, ncnn, mnn)}[engine]
    return loader(str(file), feed, precision == "half")


if __name__ == "__main__":
    engine, file, precision, inputs, outputs = sys.argv[1:]
    run = load(engine, file, dict(np.load(inputs)), precision)
    for _ in range(2):  # the first fills the cache, and may pack weights
        results = run()
        os.getppid()  # which ends a lap of trace.c
    np.savez(outputs, *results)
