"""The compiler's stages in order, from a source to C. Every command goes through these.

with pipeline.compiling(source):
    prepared = pipeline.prepare(source, options)
    facts = pipeline.trace(prepared, options)
    generated = pipeline.translate(facts, options)
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from onnxcc import custom, symbolic
from onnxcc.base import startup
from onnxcc.base.dtypes import FLOAT16, FLOAT32, DType
from onnxcc.base.errors import ModelError, UnsupportedError, quote, reporting_lack_of_memory
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.base.variant import Variant
from onnxcc.compiler.codegen import Generated, generate
from onnxcc.compiler.memory.placement import Placement, place
from onnxcc.compiler.passes import build_schedule
from onnxcc.compiler.schedule import Chooser, Schedule
from onnxcc.frontend import graph
from onnxcc.frontend.infer import Facts, infer
from onnxcc.loops import Tensor
from onnxcc.loops.control import items_of
from onnxcc.targets import find_target
from onnxcc.targets.description import Precision

_THREADS = 4  # that an export allows for by default, where there are any


@contextmanager
def compiling(source: Source | None = None) -> Iterator[None]:
    """Put the source's name on what is found wrong with the model.

    This also pauses the cycle collector, which would rescan the growing graph again and again.
    """
    try:
        label = source.label if source else None
        with startup.collector_paused(), symbolic.memoizing(), reporting_lack_of_memory(label):
            yield
    except (ModelError, UnsupportedError) as error:
        if source and quote(source.label) not in str(error):
            error.args = (f"{quote(source.label)}: {error}",)
        raise


def registry(options: Options, variant: Variant | None = None) -> custom.Extended:
    """The operators that a model may use: the built-in ones, and those of the plug-ins."""
    rules = [rule for each in custom.load_plugins(options.plugin) for rule in each.rules]
    return custom.Extended(rules, dict(variant.results if variant else ()))


def prepare(source: Source, options: Options) -> graph.Prepared:
    """Load the model and edit it as the options say."""

    def describe(model: ir.Model, name: str) -> tuple[DType, list[int | None]]:
        facts = trace(graph.Prepared(model, {}, ()), options, dead_too=True)
        if (tensor := facts.tensors.get(name)) is None:
            raise facts.error or ModelError(f"the type and shape of {quote(name)} are not known")
        return tensor.dtype, [size if isinstance(size, int) else None for size in tensor.shape]

    return graph.prepare(source, options, describe)


def trace(
    prepared: graph.Prepared,
    options: Options,
    variant: Variant | None = None,
    dead_too: bool = False,
) -> Facts:
    """Infer shapes, types and requirements. A fault of the model is left in `Facts.error`."""
    operators = registry(options, variant)
    facts = infer(prepared, variant, operators, dead_too)
    operators.review(prepared.model, facts)
    return facts


def schedule(
    facts: Facts, options: Options, choose: Chooser | None = None, serial: bool = False
) -> tuple[Schedule, Placement]:
    """Choose kernels and their order, and place the buffers. This uses up the facts."""
    if facts.error:
        raise facts.error
    target = find_target(options.target, options.optimize, precision_of(facts, options))
    result = build_schedule(facts, target, choose, serial=serial)
    return result, place(result, options.capacity)


def exported_threads(options: Options) -> int:
    """How many threads an export allows for."""
    return options.threads or (_THREADS if find_target(options.target).isa.has_threads else 1)


def precision_of(facts: Facts, options: Options) -> Precision:
    """The option or, without one, float16 where both the weights and the target have it."""
    if options.precision or not find_target(options.target).isa.has_float16:
        return options.precision or "f32"
    elements = Counter[DType]()
    for item in items_of(facts.scope.root):
        if isinstance(item, Tensor) and item.is_constant and item.name:
            elements[item.dtype] += item.nominal_size
    return "half" if elements[FLOAT16] > elements[FLOAT32] else "f32"


def refuse_python_calls(facts: Facts) -> None:
    """Raise for a NumPy operator that has not been connected to this process."""
    for call in custom.python_calls(facts):
        if not (call.hook.is_input or facts.error):
            raise UnsupportedError(
                f"{call.origin} is a NumPy operator, which runs only inside Python. "
                "Define it over tensors, as an ONNX function or in C."
            )


def translate(
    facts: Facts,
    options: Options,
    name: str = "model",
    rank: int = 0,
    values: int = 0,
    choose: Chooser | None = None,
    serial: bool = False,
) -> Generated:
    """Schedule the model and write its C, which with `serial` is for one thread alone.

    `name`, `rank` and `values` are as in `generate`.
    """
    refuse_python_calls(facts)
    return generate(*schedule(facts, options, choose, serial), name, rank, values)
