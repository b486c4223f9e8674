"""Prints the commands' results. Text goes through `_text`, so that names never act as markup."""

import itertools
import reprlib
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from json import dumps
from typing import TYPE_CHECKING, Any

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from onnxcc.base.errors import printable, quote
from onnxcc.tools.units import byte_count, byte_size, counted, duration, operations

if TYPE_CHECKING:
    from onnxcc.base.dtypes import Array
    from onnxcc.frontend.ops.catalog import Entry
    from onnxcc.runtime.manifest import Layer
    from onnxcc.tools.bench.benchmark import Benchmark
    from onnxcc.tools.convert import Conversion
    from onnxcc.tools.editing import Simplification
    from onnxcc.tools.export import Project
    from onnxcc.tools.inspect.report import Report
    from onnxcc.tools.quantize.results import Quantization
    from onnxcc.tools.verify.verification import Verification

_LISTED = 12  # rows shown of a long list
_UNWRAPPED = 1 << 14  # the width for a file or a pipe, where a row should stay one line


def _text(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style)


def _print(item: RenderableType) -> None:
    if sys.stdout.isatty():
        Console().print(item)
        return
    console = Console(width=_UNWRAPPED)
    with console.capture() as captured:
        console.print(item)
    print("\n".join(line.rstrip() for line in captured.get().split("\n")[:-1]))


def _table(rows: Iterable[Sequence[object]], headings: Sequence[str] = (), title: str = "") -> None:
    """Print a table. A heading that starts with ">" makes its column right-aligned."""
    if not (rows := list(rows)):
        return
    columns = (
        Column(name.lstrip(">"), justify="right" if name[:1] == ">" else "left", overflow="fold")
        for name in headings or [""] * len(rows[0])
    )
    table = Table(*columns, box=None, show_header=bool(headings), pad_edge=False)
    for row in rows:
        table.add_row(*map(_text, row))
    if title:
        print()
        _print(_text(title, "bold"))
    _print(Padding.indent(table, 2) if title else table)


def _shortened(rows: Sequence[Sequence[object]]) -> list[Sequence[object]]:
    more = [(f"and {len(rows) - _LISTED} more, which --json lists", "")]
    return [*rows[:_LISTED], *more] if len(rows) > _LISTED + 1 else list(rows)


def lines(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))))


def json(value: object) -> None:
    print(dumps(value))


def report(found: Report, tensors: bool, schedule: bool) -> None:
    from onnxcc.tools.inspect import summary

    _print(_text(found.model, "bold"))
    _table(summary.ports(found.inputs), title="Inputs")
    _table(summary.ports(found.outputs), title="Outputs")
    _table(_shortened(summary.requirements(found)), title="Requirements")
    inner = _shortened(summary.inner_sizes(found))
    _table(inner, title="Sizes that the inputs' shapes do not give")
    _table([[summary.operator_counts(found)]] if found.nodes else [], title="Operators")
    if tensors:
        _table(summary.ports(found.tensors.values()), title="Tensors")
    timed = any(layer.seconds for layer in found.schedule)
    if schedule or timed:
        rows = (
            (
                number,
                *_described(layer),
                operations(layer.flops) if layer.flops else "",
                *([duration(layer.seconds or 0)] if timed else []),
                layer.summary,
            )
            for number, layer in enumerate(found.schedule)
        )
        time = [">time"] if timed else []
        headings = (">step", "layer", "operator", "kernel", ">work", *time, "shapes")
        _table(rows, headings, "Schedule")
    _table(summary.pieces(found), title="Backends")
    _table(summary.headlines(found), title="Summary")
    if found.problem:
        lines(f"\nIt does not compile as it is: {found.problem}")


def _described(layer: Layer) -> tuple[str, str, str]:
    return layer.name, layer.op_type, layer.kernel


def arrays(outputs: Mapping[str, Array], number: int) -> None:
    rows = [
        (name, f"{x.dtype}{list(x.shape)}", _values(x))
        if hasattr(x, "dtype")
        else (name, type(x).__name__, reprlib.repr(x))  # maps, or no tensors at all
        for name, x in _listed(outputs)
    ]
    if number:
        print()
    _table(rows)


def _listed(outputs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The outputs, with each tensor of a sequence by itself."""
    for name, value in outputs.items():
        if isinstance(value, list) and value and hasattr(value[0], "dtype"):
            yield from ((f"{name}.{position}", item) for position, item in enumerate(value))
        else:
            yield name, value


def _values(array: Array) -> str:
    import numpy as np  # --help imports this module, and should not wait for NumPy

    if array.size <= 8 or array.dtype == object:
        return " ".join(map(str, array.flat[:8])) + (" ..." if array.size > 8 else "")
    values = array.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        return f"min {values.min():.6g}, mean {values.mean():.6g}, max {values.max():.6g}"


def verification(result: Verification) -> None:
    rows = (
        (o.name, f"{o.error:.1e}", o.detail or ("agrees but for near ties" if o.tied else "agrees"))
        for o in result.outputs
    )
    _table(rows, ("output", ">error", ""))
    samples = counted(result.samples, "sample")
    if result:
        lines(f"Every output is within {result.tolerance:g} of onnxruntime's, on {samples}.")
        if result.ties:
            lines(
                f"  On {counted(result.ties, 'sample')} a near tie in a selection or a rounding "
                "went the other way, so each of those was compared on equal inputs."
            )
        return
    lines(f"The results differ from onnxruntime's on sample {result.samples}.")
    if first := result.first:
        lines(f"The first tensor that differs is {quote(first.tensor.name)}, from {first.node}.")
        lines(f"  It {first.tensor.detail}.")
        if first.fused:
            lines("  It is right when the tensors before it are stored, so fusion is at fault.")


def benchmark(result: Benchmark) -> None:
    shapes = ", ".join(f"{quote(name)} {shape}" for name, shape in result.shapes.items())
    lines(f"{printable(result.model)} on {counted(result.threads, 'thread')}: {shapes}")
    if result.layers and result.core_peak_flops:
        _layers(result.layers, result.core_peak_flops, result.threads)
    ours = result.engines["onnxcc"]
    rows = [
        (
            engine,
            duration(each.seconds),
            byte_size(each.peak_bytes),
            *(f"{each.seconds / ours.seconds:.2f}x", f"{each.difference:.1e}") * (each is not ours),
        )
        for engine, each in result.engines.items()
    ]
    headings = ("engine", ">time", ">peak memory", ">onnxcc's speed", ">difference")
    _table(rows, headings[: len(rows[-1])], "Whole runs")
    for refusal in result.refusals.values():
        lines(f"  {refusal}")


def _layers(layers: Sequence[Layer], core_peak: float, threads: int) -> None:
    total = sum(layer.seconds or 0 for layer in layers)

    def figures(seconds: float, flops: int) -> tuple[str, ...]:
        rate = flops / seconds
        rates = (f"{rate / 1e9:.1f}", f"{rate / core_peak / threads:.0%}") if flops else ("", "")
        return duration(seconds), f"{seconds / total:.1%}", *rates

    rows = [(*_described(x), *figures(x.seconds, x.flops)) for x in layers if x.seconds]
    if rows:
        rows.append(("all", "", "", *figures(total, sum(x.flops for x in layers if x.seconds))))
    headings = ("layer", "operator", "kernel", ">time", ">share", ">GFLOP/s", ">of peak")
    _table(
        rows, headings, f"Layers, against a measured peak of {core_peak / 1e9:.0f} GFLOP/s a core"
    )


def simplification(result: Simplification, path: object) -> None:
    _, before, after = result
    lines(f"Wrote {quote(path)} with {counted(after.total(), 'node')}, from {before.total():,}.")
    changed = sorted(name for name in before | after if before[name] != after[name])
    rows = ((name, before[name], after[name]) for name in changed)
    _table(rows, ("operator", ">before", ">after"))


def quantization(result: Quantization, every_layer: bool) -> None:
    int8 = sum(not layer.kept for layer in result.layers)
    share = min(result.integer_work, 1 if int8 == len(result.layers) else 0.999)  # not rounded up
    lines(
        f"Wrote {quote(result.path)} with {int8} of {counted(len(result.layers), 'layer')} in "
        f"int8, which do {share:.1%} of the multiplications."
    )
    rows = [
        (x.name, x.op_type, f"{x.work:.1%}", f"{x.snr:.1f} dB" if x.snr else "", x.kept or "int8")
        for x in result.layers
        if every_layer or (x.kept and x.snr is not None)
    ]
    title = "Layers" if every_layer else "Kept in float for accuracy"
    _table(rows, ("layer", "operator", ">work", ">alone in int8", ""), title)
    others: dict[tuple[str, str], list[float]] = {}
    for x in result.layers:
        if x.kept and x.snr is None and not every_layer:
            others.setdefault((x.op_type, x.kept), []).append(x.work)
    kinds = [(str(len(work)), op, f"{sum(work):.1%}", why) for (op, why), work in others.items()]
    _table(kinds, (">layers", "operator", ">work", ""), "In float for other reasons")
    judged = f"{counted(result.judged_on, 'sample')} that calibration did not see"
    judged = judged if result.judged_on else "the only sample, which calibration saw too"
    rows_by_output = ((name, f"{snr:.1f} dB") for name, snr in result.accuracy.items())
    _table(rows_by_output, title=f"Signal to noise on {judged}")
    agreements = ((name, f"{share:.1%}") for name, share in result.top1.items())
    _table(agreements, title="Top-1 agreement with float")
    scales = ((name, *map(_runs, port[:2])) for name, port in result.scales.items())
    _table(scales, ("", ">scale", ">zero point"), "real = scale * (integer - zero point)")


def _runs(values: Array) -> str:
    """The values, with each run of equal ones written once."""
    runs = [(f"{value:.9g}", len(list(run))) for value, run in itertools.groupby(values.flat)]
    return ", ".join(f"{count} of {text}" if values.ndim else text for text, count in runs)


def project(written: Project) -> None:
    folder, most = printable(shlex.quote(str(written.folder))), written.max_arena_bytes
    lines(f"Wrote {folder} for {written.target}. Build it with: make -C {folder}")
    arena = f"has no bound; {written.remedy}" if most is None else f"at most {byte_count(most)}"
    rows = [("Arena", arena), ("Stack", f"at most {byte_count(written.stack_bytes)}")]
    rows += _weight_rows(written)
    if written.flash_bytes is not None:
        rows.append(("Flash", f"{byte_count(written.flash_bytes)}: weights and code"))
    if written.ram_bytes is not None:
        rows.append(("RAM", f"at most {byte_count(written.ram_bytes)} in all"))
    _table(rows + [("No test", written.no_vector)] * bool(written.no_vector))


def _weight_rows(written: Project) -> list[tuple[str, str]]:
    """The weights' sizes, and where packing has made them much larger, the other choices."""
    packed, model = byte_count(written.weight_bytes), byte_size(written.model_bytes)
    if written.compact_bytes is None:
        rows = [("Weights", f"{packed}, packed for the kernels; the model is {model}")]
        choices = ["--compact_weights ships them at about the model's size, to pack at start-up"]
    else:
        shipped = f"{byte_count(written.compact_bytes)} as they ship; the model is {model}"
        rows, choices = [("Weights", shipped), ("Packed", f"{packed} of RAM, at start-up")], []
    if written.provenance and "--optimize memory" not in written.provenance.options:
        choices.append("--optimize memory packs them smaller, and runs slower")
    grown = written.weight_bytes > 1.25 * written.model_bytes + (1 << 16)
    return rows + [("Choice", choice) for choice in choices if grown]


def conversion(written: Conversion) -> None:
    def listed(counts: Mapping[str, int]) -> str:
        return ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "none"

    files = " and ".join(printable(shlex.quote(str(path))) for path in written.files)
    lines(f"Wrote {files} with {counted(sum(written.operators.values()), 'operator')}.")
    if written.error is not None:
        lines(f"In {written.checked_in} its results are within {written.error:.1e} of onnxcc's.")
    rows = ((delegate, listed(counts)) for delegate, counts in written.on_cpu.items())
    _table(rows, title="Operators that each delegate leaves on the CPU")


def operators(entries: Sequence[Entry]) -> None:
    rows = ((e.name, e.domain or "ai.onnx", " ".join(map(str, e.versions))) for e in entries)
    _table(rows, ("operator", "domain", "versions"))
