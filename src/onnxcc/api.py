"""The Python interface. Each function imports what it needs, so that a cached start stays quick.

Every `model` and `**options` is as for `compile`. Every item of `data` is a path, as on the command
line, or a dict of arrays by input name.
"""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from onnxcc.base import files, sources, startup
from onnxcc.base.errors import UsageError, quote
from onnxcc.base.options import Options

if TYPE_CHECKING:
    from onnxcc.frontend.ops.catalog import Entry
    from onnxcc.runtime.model import Model
    from onnxcc.tools.bench.benchmark import Benchmark
    from onnxcc.tools.convert import Conversion
    from onnxcc.tools.data.files import Feed
    from onnxcc.tools.data.samples import Data
    from onnxcc.tools.editing import Graph, Simplification
    from onnxcc.tools.export import Project
    from onnxcc.tools.inspect.report import Report
    from onnxcc.tools.quantize.results import Quantization
    from onnxcc.tools.verify.verification import Verification

TOLERANCE = 1e-3
SECONDS = 1.0

Output = str | os.PathLike[str]


def compile(model: object, **options: Any) -> Model:
    """Compile a path, bytes, a ModelProto or `hf://OWNER/REPO/FILE`, or load it from the cache.

    The options are the fields of `Options`.

        model = onnxcc.compile("detector.onnx", threads=2)
        outputs = model.run({"images": batch})
    """
    from onnxcc.runtime.model import Model

    settings = Options.of(**options)
    return Model(sources.resolve(model), settings)


def load(model: object, **options: Any) -> Graph:
    """The graph with its shapes, to query, edit and save.

    graph = onnxcc.load("detector.onnx")
    graph.cut(outputs=["features"]).save("backbone.onnx")
    """
    with startup.importing():
        from onnxcc.tools import editing

    return editing.load(sources.resolve(model), Options.of(**options))


def run(
    model: object,
    *data: Data,
    out: Output | None = None,
    dump: str | Sequence[str] = (),
    state: Mapping[str, str] | None = None,
    **options: Any,
) -> list[Feed]:
    """The outputs for each sample, with the inner tensors that `dump` names or matches.

    `state` names inputs, each with the output that feeds it from one sample to the next.
    """
    return list(run_each(model, *data, out=out, dump=dump, state=state, **options))


def run_each(
    model: object,
    *data: Data,
    out: Output | None = None,
    dump: str | Sequence[str] = (),
    state: Mapping[str, str] | None = None,
    **options: Any,
) -> Iterator[Feed]:
    """Like `run`, but holding one sample at a time, however large the folder."""
    from onnxcc.tools.run import results

    source, settings = _resolved(model, options, data)
    with _protecting_inputs(source, settings, data, out):
        return results(source, settings, data, _listed(dump), state or {}, out)


def inspect(
    model: object,
    *data: Data,
    html: Output | None = None,
    mermaid: Output | None = None,
    time: bool = False,
    shapes_only: bool = False,
    code_size: bool = False,
    **options: Any,
) -> Report:
    """A model's shapes, requirements, coverage, work and memory, even if it does not compile.

    `html` and `mermaid` are files to write. With `time` the model is run, and each step is timed.
    With `code_size` the C is compiled and measured now, and otherwise when `code_bytes` is read.

        report = onnxcc.inspect("detector.onnx", input_shape="[1,3,320,320]")
        print(report.memory.arena, report.why("boxes"))
    """
    with startup.importing():
        from onnxcc.tools.inspect import diagram, inspection
        from onnxcc.tools.inspect.html import page

    if shapes_only and (time or code_size):
        flag = "--time runs" if time else "--code_size compiles"
        raise UsageError(f"{flag} the model, which --shapes_only rules out. Give only one.")
    source, settings = _resolved(model, options, data)
    if html and mermaid and os.path.realpath(html) == os.path.realpath(mermaid):
        raise UsageError(f"--html and --mermaid both name {quote(html)}. Give each its own file.")
    with _protecting_inputs(source, settings, data, html, mermaid):
        report = inspection.inspect(source, settings, data, shapes_only, code_size)
        if time and not report.problem:
            inspection.add_times(report, source, settings, data, SECONDS)
        for path, text in ((html, page), (mermaid, diagram.mermaid)):
            if path is not None:
                with files.atomic_write(path) as file:
                    file.write(text(report).encode())
    return report


def verify(
    model: object,
    *data: Data,
    tolerance: float = TOLERANCE,
    exported: bool = False,
    runner: str | None = None,
    **options: Any,
) -> Verification:
    """Compare with onnxruntime. The result is true, or else has the `first` tensor that differs.

    With `exported` it is the C project that is built and run, under a `runner` such as an emulator.
    """
    with startup.importing():
        from onnxcc.tools.verify import verification

    source, settings = _resolved(model, options, data)
    return verification.verify(source, settings, data, tolerance, exported, runner)


def bench(
    model: object,
    *data: Data,
    layers: bool = False,
    against: str | Sequence[str] = (),
    seconds: float = SECONDS,
    **options: Any,
) -> Benchmark:
    """Time the first sample, by layer too, and beside "onnxruntime", "openvino" and "litert"."""
    with startup.importing():
        from onnxcc.tools.bench import benchmark
        from onnxcc.tools.convert import litert_for

    source, settings = _resolved(model, options, data)
    return benchmark.bench(source, settings, data, layers, _listed(against), seconds, litert_for)


def simplify(
    model: object, out: Output | None = None, *, avoid: str | Sequence[str] = (), **options: Any
) -> Simplification:
    """A smaller, equivalent model without the operators in `avoid`, saved to `out` if given."""
    with startup.importing():
        from onnxcc.tools import editing

    source, settings = sources.resolve(model), Options.of(**options)
    with _protecting_inputs(source, settings, (), out):
        result = editing.simplified(source, settings, avoid)
        if out is not None:
            result.graph.save(out)
    return result


def quantize(
    model: object, out: Output, *data: Data, validation: Data | Sequence[Data] = (), **options: Any
) -> Quantization:
    """Calibrate on `data` and write a QDQ model. The options include the fields of `Recipe`.

    Accuracy is judged on `validation`, or else on a part of `data` that is held out.
    """
    with startup.importing():
        from onnxcc.tools.quantize import driver
        from onnxcc.tools.quantize.recipe import Recipe

    names = {field.name for field in dataclasses.fields(Recipe)} & options.keys()
    recipe = Recipe(**{name: options.pop(name) for name in names})
    held_out = [validation] if isinstance(validation, str | os.PathLike | Mapping) else validation
    source, settings = _resolved(model, options, [*data, *held_out])
    with _protecting_inputs(source, settings, [*data, *held_out], out):
        return driver.quantize(source, settings, out, data, held_out, recipe)


def export(
    model: object,
    out: Output,
    *data: Data,
    format: Literal["c", "litert", "armnn", "openvino"] | None = None,
    name: str | None = None,
    check: bool = True,
    library: bool = False,
    tolerance: float | None = None,
    compact_weights: bool = False,
    c_array: bool = False,
    **options: Any,
) -> Project | Conversion:
    """Write a standalone C project, or a .tflite file or IR .xml if `out` is named like one.

    With `check` a project carries a test vector, made from `data`. The other formats are run on
    it in their own runtime, and are written only if the results are ours within `tolerance`.
    """
    with startup.importing():
        from onnxcc.tools import convert
        from onnxcc.tools.data.samples import first_sample
        from onnxcc.tools.export import export_c

    source, settings = _resolved(model, options, data)
    named = (kind for kind, suffix in convert.SUFFIXES.items() if os.fspath(out).endswith(suffix))
    kind: str = format or next(named, "c")
    if kind in convert.SUFFIXES:
        if name or library or compact_weights or c_array:
            raise UsageError(
                "--name, --library, --compact_weights and --c_array are for a C project. "
                "Leave them out."
            )
        if data and not check:  # Read it anyway: a mistyped option would land in `data`.
            first_sample(source, settings, data)
        with _protecting_inputs(source, settings, data):
            return convert.convert(source, settings, out, kind, data, check, tolerance)
    if kind != "c":
        raise UsageError(f"--format is {quote(kind)}. Give c, litert, armnn or openvino.")
    if tolerance is not None:
        raise UsageError("--tolerance is for --format litert, armnn and openvino. Leave it out.")
    feed = first_sample(source, settings, data) if data else None
    with _protecting_inputs(source, settings, data):
        return export_c(
            source,
            settings,
            out,
            name,
            feed=feed,
            check=check,
            library=library,
            compact_weights=compact_weights,
            c_array=c_array,
        )


def operators(plugin: Sequence[Output] = ()) -> list[Entry]:
    """The operators that compile, each with its domain and versions. This is `onnxcc ops`."""
    with startup.importing():
        from onnxcc.compiler import pipeline
        from onnxcc.frontend.ops import catalog

    return catalog.supported(pipeline.registry(Options(plugin=plugin)))


def _resolved(
    model: object, options: Mapping[str, Any], data: Sequence[Data]
) -> tuple[sources.Source, Options]:
    from onnxcc.tools.data.samples import with_overrides

    source = sources.resolve(model)
    return source, with_overrides(source, Options.of(**options), data)


@contextmanager
def _protecting_inputs(
    source: sources.Source, options: Options, data: Sequence[Data], *outputs: Output | None
) -> Iterator[None]:
    """Refuse to overwrite any file that the call reads. `outputs` are checked up front."""
    from onnxcc.tools.data.files import files_of

    def inputs() -> Iterator[Output]:
        yield from source.files()
        scripts = (*options.plugin, *(e for e in options.backends if str(e).endswith(".py")))
        yield from (os.path.expanduser(each) for each in scripts if isinstance(each, str))
        for item in data:
            if isinstance(item, str | os.PathLike):
                yield from (path for _, path in files_of(item))

    with files.protecting(inputs):
        for path in filter(None, outputs):
            files.refuse_input(path)
        yield


def _listed(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names
