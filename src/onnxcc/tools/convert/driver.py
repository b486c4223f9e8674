"""Converts a model and checks the result. Either all files are written, or none."""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from onnxcc.base.containers import shape_of
from onnxcc.base.errors import UsageError, quote
from onnxcc.base.files import atomic_write
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.compiler import pipeline
from onnxcc.frontend import graph
from onnxcc.frontend.graph.compression import compress_weights
from onnxcc.frontend.graph.editor import Editor
from onnxcc.frontend.simplify import simplify
from onnxcc.tools.convert import litert, openvino
from onnxcc.tools.convert.check import check_results
from onnxcc.tools.convert.litert import delegates
from onnxcc.tools.convert.precision import refuse_float64
from onnxcc.tools.data.files import Feed
from onnxcc.tools.data.samples import Data

SUFFIXES = {"litert": ".tflite", "openvino": ".xml", "armnn": ".tflite"}
_QUANTIZING = ("Quantize", "DynamicQuantize", "QLinear")


@dataclass
class Conversion:
    """The result of a conversion. `error` is the check's largest, or None without a check.

    `on_cpu` counts, for each of LiteRT's delegates, the operators that fall back to the CPU.
    """

    format: str
    files: list[Path]
    operators: dict[str, int]
    on_cpu: dict[str, dict[str, int]] = field(default_factory=dict)
    error: float | None = None

    @property
    def checked_in(self) -> str:
        """The runtime of the check. Arm NN is not on PyPI, and LiteRT reads the same file."""
        return "litert" if self.format == "armnn" else self.format


def convert(
    source: Source,
    options: Options,
    out: str | os.PathLike[str],
    format: str,
    data: Sequence[Data] = (),
    check: bool = True,
    tolerance: float | None = None,
) -> Conversion:
    files = _files(Path(out), format)
    if tolerance is not None and not tolerance >= 0:
        raise UsageError(f"--tolerance is {tolerance}. Give 0 or more.")
    if format == "armnn" and options.half_weights():
        raise UsageError("Arm NN cannot read float16 weights. Leave out --compress_to_fp16.")
    with ExitStack() as stack:
        targets = [stack.enter_context(atomic_write(path)) for path in files]
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        draft = folder / f"model{SUFFIXES[format]}"
        with pipeline.compiling(source):
            prepared = _simplified(source, options)
            refuse_float64(prepared.model, format)
            if format == "openvino":
                result = Conversion(format, files, openvino.write(prepared, options, draft))
            else:
                result = _write_tflite(prepared, options, draft, format)
        if check:
            if options.half_weights():  # The reference must use the same rounded weights.
                graph.save(prepared.model, folder / "rounded.onnx")
                source = Source(source.label, folder / "rounded.onnx")
                options = options.for_prepared()
            nodes = prepared.model.graph.all_nodes()
            quantized = any(node.op_type.startswith(_QUANTIZING) for node in nodes)
            write = partial(convert, format=format, check=False)
            result.error = check_results(
                result.checked_in, draft, source, options, data, quantized, tolerance, write
            )
        for path, target in zip(files, targets):
            with draft.with_suffix(path.suffix).open("rb") as written:
                shutil.copyfileobj(written, target)
    return replace(result, files=files)


def litert_for(source: Source, feed: Feed, folder: Path) -> Source:
    """A .tflite file for the sizes in `feed`, of a model to which the options have been applied."""
    options = Options(
        input_shape=",".join(str(shape_of(x)) for x in feed.values() if x is not None)
    )
    with pipeline.compiling(source):
        _write_tflite(_simplified(source, options), options, folder / "model.tflite", "litert")
    return Source(source.label, folder / "model.tflite")


def _files(path: Path, format: str) -> list[Path]:
    if path.suffix != (suffix := SUFFIXES[format]):
        raise UsageError(
            f"--format {format} writes a {suffix} file, and {quote(path)} is not named like one. "
            f"Give -o NAME{suffix}."
        )
    if format != "openvino":
        return [path]
    weights = path.with_suffix(".bin")
    if weights.exists() and not path.exists():
        raise UsageError(
            f"the weights would replace {quote(weights)}, which belongs to no IR. "
            "Remove it, or choose another name."
        )
    return [path, weights]


def _simplified(source: Source, options: Options) -> graph.Prepared:
    """Load and simplify. Weights are rounded to float16 after norms are folded into them."""
    prepared = pipeline.prepare(source, replace(options, compress_to_fp16=False, data_type=None))
    simplify(prepared, registry=pipeline.registry(options))
    if options.half_weights():
        compress_weights(Editor(prepared.model))
    return prepared


def _write_tflite(
    prepared: graph.Prepared, options: Options, path: Path, format: str
) -> Conversion:
    network = litert.lower(prepared, options, for_armnn=format == "armnn")
    path.write_bytes(litert.serialize(network))
    nodes = delegates.operators(network)
    counts = dict(Counter(node.op for node in nodes).most_common())
    on_cpu = delegates.cpu_fallbacks(nodes) if format == "litert" else {}
    return Conversion(format, [path], counts, on_cpu)
