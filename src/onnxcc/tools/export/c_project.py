"""Exports a model as the files of a standalone C project."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxcc.base.errors import InputError, OperatorBuildError, UsageError, quote
from onnxcc.base.options import NATIVE, Options
from onnxcc.base.sources import Source
from onnxcc.base.variant import Variant
from onnxcc.compiler import pipeline
from onnxcc.frontend.infer import Facts
from onnxcc.runtime.cpus import available_cpus
from onnxcc.runtime.manifest_builder import port
from onnxcc.targets import find_target
from onnxcc.tools.export import arena_bound
from onnxcc.tools.export.code_size import code_bytes
from onnxcc.tools.export.compact import Archive, CompactChooser, quantization_scales
from onnxcc.tools.export.folder import drafting
from onnxcc.tools.export.names import project_name
from onnxcc.tools.export.node_table import node_table
from onnxcc.tools.export.project import Project
from onnxcc.tools.export.provenance import provenance
from onnxcc.tools.export.selftest import SelfTestVector, make_vector, pack, random_inputs
from onnxcc.tools.export.texts import write_texts

_TARGET_ONLY = (
    "The C of a custom operator does not build on this machine. For a test vector, give it a "
    "portable version under #ifdef ONNXCC_IN_PROCESS."
)


def export_c(
    source: Source,
    options: Options,
    folder: str | os.PathLike[str],
    name: str | None = None,
    *,
    feed: Mapping[str, Any] | None = None,
    check: bool = True,
    library: bool = False,
    compact_weights: bool = False,
    c_array: bool = False,
) -> Project:
    """Write a standalone C project into `folder`, whole or not at all.

    Args:
        name: What its files and C names start with. The default comes from the model's file.
        feed: The inputs of the test vector. The default is seeded random values. If a rank depends
            on the inputs, the project holds the case that these take.
        check: Whether to carry a test vector, for which the model is also run in this process.
        library: Whether to build `libNAME.a` too, with the compiler that comes with onnxcc.
        compact_weights: Whether the weights ship as small as in the model, and are packed later.
        c_array: Whether the weights are a C array, which needs no assembler.
    """
    if options.backends != NATIVE:
        raise UsageError("a C project holds onnxcc's own code alone. Leave out --backends.")
    if options.half_weights() and not compact_weights:
        raise UsageError(
            "a C project's weights are packed as the kernels read them, so --compress_to_fp16 and "
            "--data_type FP16 would round them and save nothing. Leave the option out, or add "
            "--compact_weights."
        )
    if options.seed is not None:
        raise UsageError(
            "a C project takes its seed when it runs, in the context's `random`. Leave out --seed."
        )
    name = project_name(source, name)
    target = find_target(options.target, options.optimize, options.precision or "f32")
    threads = pipeline.exported_threads(options)
    own = {"name": name, "compact_weights": compact_weights, "c_array": c_array}
    with drafting(Path(folder)) as draft:
        plain = replace(options, optimize=None)  # so that the test vector does not depend on it
        graph, facts, vector, no_vector = _traced(source, plain, feed, check)
        with pipeline.compiling(source):
            scales = quantization_scales(facts) if compact_weights else []
            choose = CompactChooser() if compact_weights else None
            generated = pipeline.translate(facts, options, name, choose=choose, serial=threads == 1)
        tables = generated.tables
        ceiling = arena_bound.ceiling(facts, tables, threads)
        if target.isa.bare and ceiling.arena_bytes is None:
            raise UsageError(
                f"{quote(source.label)} has no bound on its memory that suits {target.name}.\n"
                f"  To give it one, {ceiling.remedy}."
            )
        weights, archive = draft / f"{name}_weights.bin", None
        if compact_weights:
            with weights.open("wb") as file:
                archive = Archive(generated, scales, file)
        else:
            tables.write_weights(weights, available_cpus())
        project = Project(
            draft,
            name,
            target.name,
            [port(*pair) for pair in facts.inputs.items()],
            [port(*pair) for pair in facts.outputs],
            tables.weight_bytes,
            *ceiling,
            compact_bytes=weights.stat().st_size if compact_weights else None,
            model_bytes=_model_bytes(source),
            code_bytes=code_bytes(generated) if target.isa.bare else None,
            stack_bytes=max(generated.stack_bytes, archive.stack_bytes if archive else 0),
            port_bytes=arena_bound.port_bytes(facts, tables),
            no_vector=no_vector,
            provenance=provenance(source, options, target, own),
            labels=facts.labels,
            containers=facts.containers,
        )
        project.save()
        if vector:
            (draft / "test_vector.bin").write_bytes(pack(vector, generated.lengths["rank"]))
        write_texts(
            project,
            facts,
            generated,
            threads=threads,
            vector=vector,
            archive=archive,
            node_rows=node_table(graph, facts, generated),
            c_array=c_array,
        )
        if library:
            project.build_library()
    return Project.open(folder)


def _model_bytes(source: Source) -> int:
    external = {file for file in source.files()[1:] if file.is_file()}
    return len(source.encoded()) + sum(file.stat().st_size for file in external)


class _Traced(NamedTuple):
    graph: ir.Graph
    facts: Facts
    vector: SelfTestVector | None = None
    no_vector: str = ""  # why there is none, if one was asked for


def _traced(
    source: Source, options: Options, feed: Mapping[str, Any] | None, check: bool
) -> _Traced:
    """Infer shapes and make the test vector. If a rank depends on the inputs, use the vector's."""

    def trace(variant: Variant) -> _Traced:
        with pipeline.compiling(source):
            prepared = pipeline.prepare(source, options)
            facts = pipeline.trace(prepared, options, variant)
            if facts.error:
                raise facts.error
            pipeline.refuse_python_calls(facts)
        return _Traced(prepared.model.graph, facts)

    traced = trace(Variant())
    if feed is None and not check:
        return traced
    facts = traced.facts
    try:
        if feed is None:
            vector = _random_vector(source, options, facts)
        else:
            vector = make_vector(source, options, facts, feed)
    except OperatorBuildError:
        if options.target == "host":
            raise
        return traced._replace(no_vector=_TARGET_ONLY)
    if vector.flipped != facts.scope.flipped:
        traced = trace(Variant(vector.flipped))
    return traced._replace(vector=vector if check else None)


def _random_vector(source: Source, options: Options, facts: Facts) -> SelfTestVector:
    with pipeline.compiling(source):
        feed = random_inputs(facts)
    try:
        return make_vector(source, options, facts, feed)
    except InputError as error:
        raise InputError(
            f"random inputs will not do for the test vector: {error}\n"
            "  Give DATA that the model takes, or leave the vector out with --no-check."
        ) from None
