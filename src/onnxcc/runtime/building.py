"""Fills a cache entry: the library, the weights and the manifest. Only a cold start imports this."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from onnxcc import limits, pipeline, symbolic
from onnxcc.codegen import Generated, support
from onnxcc.data.arrays import Port
from onnxcc.graph import Prepared
from onnxcc.infer import Facts, Specialize
from onnxcc.loops import Tensor
from onnxcc.loops.scope import Check, Define
from onnxcc.lower.program import buffers_of
from onnxcc.ops.arguments import dtype_of
from onnxcc.options import Options
from onnxcc.runtime.manifest import (
    FAULT_VALUES,
    LIBRARY,
    WEIGHTS,
    Layer,
    Manifest,
    Requirement,
    stamp,
)
from onnxcc.runtime.toolchain import build_library
from onnxcc.sources import Source
from onnxcc.target import Target
from onnxcc.variant import Variant

_GLUE = Path(__file__).with_name("glue")


def build_glue(folder: Path) -> None:
    counts = dict.fromkeys(("inputs", "outputs", "sizes", "offsets"), 1)
    header = support.header("model", rank=limits.MAX_RANK, values=FAULT_VALUES, **counts)
    (folder / "model.h").write_text(header)
    build_library([_GLUE / "python.c", _GLUE / "pool.c"], folder / LIBRARY)


def build_model(
    source: Source, options: Options, variant: Variant, target: Target, folder: Path
) -> None:
    with pipeline.compiling(source):
        prepared = pipeline.prepare(source, options)
        facts = pipeline.trace(prepared, options, variant)
        if isinstance(facts.error, Specialize):
            manifest = Manifest(_declared_inputs(prepared), needs=facts.error.needs)
        else:
            generated = pipeline.translate(facts, options, "model", limits.MAX_RANK, FAULT_VALUES)
            manifest = _describe(facts, generated)
            _write(generated, target, folder)
    home = source.path.parent if source.path else Path()
    manifest.external = {
        os.path.relpath(path, home): stamp(path) for path in prepared.external_files
    }
    manifest.save(folder)


def _write(generated: Generated, target: Target, folder: Path) -> None:
    (folder / "model.h").write_text(generated.header)
    (folder / "model.c").write_text(generated.source)
    with ThreadPoolExecutor(1) as beside, (folder / WEIGHTS).open("wb") as weights:
        compiled = beside.submit(build_library, [folder / "model.c"], folder / LIBRARY, target.cpu)
        generated.tables.write_weights(weights)
        compiled.result()


def port(name: str, tensor: Tensor) -> Port:
    shape = tuple(size if isinstance(size, int) else symbolic.show(size) for size in tensor.shape)
    return Port(name, tensor.dtype, shape)


def _declared_inputs(prepared: Prepared) -> list[Port]:
    return [
        Port(
            value.name or "",
            dtype_of(value.dtype or 0),
            None
            if value.shape is None
            else tuple(n if isinstance(n, int) else n.value or "?" for n in value.shape),
        )
        for value in prepared.model.graph.inputs
    ]


def _describe(facts: Facts, generated: Generated) -> Manifest:
    program, positions = generated.tables.program, {name: k for k, name in enumerate(facts.inputs)}
    axes = {size: {(positions[name], axis)} for size, (name, axis) in facts.sizes.items()}
    deciding = set()
    for item in program.early:
        if isinstance(item, Define):
            axes[item.size] = {pair for leaf in item.value.leaves for pair in axes.get(leaf, ())}
            deciding.update(buffer.position for buffer in buffers_of(item))

    def requirement(check: Check) -> Requirement:
        pairs = {pair for leaf in symbolic.leaves(check.condition) for pair in axes.get(leaf, ())}
        return Requirement(sorted(pairs), check.choice)

    return Manifest(
        inputs=[port(*pair) for pair in facts.inputs.items()],
        outputs=[port(*pair) for pair in facts.outputs],
        fixed=[
            [n if isinstance(n, int) else None for n in shape] for shape in facts.declared.values()
        ],
        deciding=sorted(deciding),
        requirements=[requirement(check) for check in generated.tables.checks],
        layers=[
            Layer(
                call.origin.name,
                call.origin.op_type,
                call.kind,
                call.summary,
                symbolic.show(call.flops),
            )
            for call in generated.calls
        ],
        plan_words=generated.plan_words,
    )
