"""Converts a model for MNN or ncnn, and loads it, for comparing results and speed."""

import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from onnxcc.base.dtypes import Array
from onnxcc.base.errors import UnsupportedError, UsageError
from onnxcc.extras import require_extra
from onnxcc.tools.data.files import Feed
from onnxcc.tools.verify.peers import Run, refusals


def load_mnn(path: Path, threads: int, feed: Feed, outputs: list[str], half: bool) -> Run:
    """Through the converter's library, because MNN's commands report their use."""
    mnn, converted = require_extra("MNN", "mnn"), str(path.with_suffix(".mnn"))
    arguments = ["-f", "ONNX", "--modelFile", str(path), "--MNNModel", converted]
    settings = {"backend": 0, "numThread": threads, "precision": "low" if half else "high"}
    with refusals("mnn"):
        require_extra("_tools", "mnn").mnnconvert(["mnnconvert", *arguments])
        manager = mnn.nn.create_runtime_manager((settings,))
        module = mnn.nn.load_module_from_file(converted, [*feed], outputs, runtime_manager=manager)

    def variable(array: Array) -> Any:
        real = array.dtype.kind == "f"
        values = array.astype(np.float32 if real else np.int32, copy=False)
        kind = mnn.expr.float if real else mnn.expr.int
        return mnn.expr.const(values, array.shape, mnn.expr.NCHW, kind)

    def run(given: Feed) -> Feed:
        with refusals("mnn"):
            results = module.forward([variable(given[name]) for name in feed])
            plain = (mnn.expr.convert(result, mnn.expr.NCHW).read().copy() for result in results)
            return dict(zip(outputs, plain, strict=True))

    return run


def load_ncnn(path: Path, threads: int, feed: Feed, outputs: list[str], half: bool) -> Run:
    """Through pnnx, at the shapes of `feed`. ncnn's tensors have no batch axis."""
    ncnn, converter = require_extra("ncnn", "ncnn"), find_spec("pnnx")  # which imports PyTorch
    if converter is None or converter.origin is None:
        raise UsageError("this needs the package pnnx. Install it with: pip install --no-deps pnnx")
    if any(array.shape[:1] != (1,) or array.dtype != np.float32 for array in feed.values()):
        raise UnsupportedError("ncnn takes only float32 inputs with a batch of one")
    shapes = ",".join(f"[{','.join(map(str, array.shape))}]" for array in feed.values())
    graph, weights = path.with_name("ncnn.param"), path.with_name("ncnn.bin")
    command = [
        str(Path(converter.origin).with_name("pnnx")),
        str(path),
        f"inputshape={shapes}",
        "fp16=0",
    ]
    command += [f"ncnnparam={graph}", f"ncnnbin={weights}"]
    failed = subprocess.run(command, cwd=path.parent, capture_output=True, check=False).returncode
    network = ncnn.Net()
    network.opt.num_threads, network.opt.use_bf16_storage = threads, False
    for use in ("packed", "storage", "arithmetic"):
        setattr(network.opt, f"use_fp16_{use}", half)
    if failed or network.load_param(str(graph)) or network.load_model(str(weights)):
        raise UnsupportedError("ncnn cannot run this model: pnnx does not convert it")

    def run(given: Feed) -> Feed:
        with refusals("ncnn"), network.create_extractor() as extractor:
            for k, name in enumerate(feed):
                extractor.input(f"in{k}", ncnn.Mat(np.ascontiguousarray(given[name][0])))
            found = (extractor.extract(f"out{k}")[1] for k in range(len(outputs)))
            return {name: np.array(result)[None] for name, result in zip(outputs, found)}

    return run
