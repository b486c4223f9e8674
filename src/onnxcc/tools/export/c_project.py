"""Exports a model as the files of a standalone C project."""

import os
import shutil
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.errors import InputError, UsageError, printable, quote
from onnxcc.base.options import NATIVE, Options
from onnxcc.base.sources import Source
from onnxcc.base.variant import Variant
from onnxcc.compiler import pipeline
from onnxcc.compiler.codegen import Generated
from onnxcc.compiler.codegen.text import comment, string
from onnxcc.compiler.ir.buffers import ALIGNMENT
from onnxcc.compiler.memory.capacities import counts
from onnxcc.frontend.infer import Facts
from onnxcc.runtime.cpus import available_cpus
from onnxcc.runtime.manifest_builder import port
from onnxcc.targets import SEMANTICS, find_target
from onnxcc.tools.export import arena_bound, template_data
from onnxcc.tools.export.folder import drafting
from onnxcc.tools.export.names import project_name
from onnxcc.tools.export.project import Project
from onnxcc.tools.export.selftest import (
    ARENA_FOR_DATA,
    SelfTestVector,
    arena_bytes,
    make_vector,
    pack,
    random_inputs,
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
) -> Project:
    """Write a standalone C project into `folder`, whole or not at all.

    Args:
        name: What its files and C names start with. The default comes from the model's file.
        feed: The inputs of the test vector. The default is seeded random values. If a rank depends
            on the inputs, the project holds the case that these take.
        check: Whether to carry a test vector, for which the model is also run in this process.
        library: Whether to build `libNAME.a` too, with the compiler that comes with onnxcc.
    """
    if options.backends != NATIVE:
        raise UsageError("a C project holds onnxcc's own code alone. Leave out --backends.")
    if options.half_weights():
        raise UsageError(
            "a C project stores float32 weights as float32, so --compress_to_fp16 and --data_type "
            "FP16 would round them and save nothing. Leave the option out, or make the weights "
            "smaller with onnxcc quantize."
        )
    if options.seed is not None:
        raise UsageError(
            "a C project takes its seed when it runs, in the context's `random`. Leave out --seed."
        )
    name, target = (
        project_name(source, name),
        find_target(options.target, precision=options.precision),
    )
    threads = pipeline.exported_threads(options)
    with drafting(Path(folder)) as draft:
        facts, vector = _traced(source, options, feed, check)
        with pipeline.compiling(source):
            generated = pipeline.translate(facts, options, name, serial=threads == 1)
        tables = generated.tables
        ceiling = arena_bound.ceiling(facts, tables, threads)
        if target.isa.bare and ceiling.arena_bytes is None:
            raise UsageError(
                f"{quote(source.label)} has no bound on its memory that suits {target.name}.\n"
                f"  To give it one, {ceiling.remedy}."
            )
        project = Project(
            draft,
            name,
            target.name,
            [port(*pair) for pair in facts.inputs.items()],
            [port(*pair) for pair in facts.outputs],
            tables.weight_bytes,
            *ceiling,
        )
        project.save()
        tables.write_weights(draft / f"{name}_weights.bin", available_cpus())
        if vector:
            (draft / "test_vector.bin").write_bytes(pack(vector, generated.lengths["rank"]))
        _write_texts(project, facts, generated, threads, vector)
        if library:
            project.build_library()
    return Project.open(folder)


def _traced(
    source: Source, options: Options, feed: Mapping[str, Any] | None, check: bool
) -> tuple[Facts, SelfTestVector | None]:
    """Infer shapes and make the test vector. If a rank depends on the inputs, use the vector's."""

    def trace(variant: Variant) -> Facts:
        with pipeline.compiling(source):
            facts = pipeline.trace(pipeline.prepare(source, options), options, variant)
            if facts.error:
                raise facts.error
            pipeline.refuse_python_calls(facts)
        return facts

    facts = trace(Variant())
    if feed is not None:
        vector = make_vector(source, options, facts, feed)
    elif check:
        vector = _random_vector(source, options, facts)
    else:
        return facts, None
    if vector.flipped != facts.scope.flipped:
        facts = trace(Variant(vector.flipped))
    return facts, vector if check else None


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


def _code(text: object) -> str:
    """Text as a Markdown code span, escaped so that nothing in it can end the span."""
    return "`" + printable(str(text)).replace("`", "'").replace("|", "\\|") + "`"


def _write_texts(
    project: Project,
    facts: Facts,
    generated: Generated,
    threads: int,
    vector: SelfTestVector | None,
) -> None:
    name, folder = project.name, project.folder
    schedule, placement = generated.tables.schedule, generated.tables.placement
    target, tensors = schedule.target, [*facts.inputs.values(), *dict(facts.outputs).values()]
    pool, check = target.isa.has_threads, vector is not None
    fixed_plan = generated.tables.fixed_plan() if project.max_arena_bytes is not None else None
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("onnxcc.tools.export"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(
        comment=comment, printable=printable, c_string=string, code=_code, show=symbolic.show
    )
    templates.globals.update(
        project=project,
        name=name,
        NAME=name.upper(),
        target=target,
        flags=(*SEMANTICS, *target.isa.flags),
        inputs=template_data.entries(facts.inputs.items()),
        outputs=template_data.entries(facts.outputs),
        symbols=template_data.symbols(tensors, counts(schedule, placement.slots)),
        capacities=placement.capacities,
        scales=facts.scales,
        requirements=template_data.requirements(schedule),
        cases=template_data.cases(generated.tables.checks),
        no_bound=limits.MAX_SIZE,
        alignment=ALIGNMENT,
        rank=generated.lengths["rank"],
        plan_bytes=8 * generated.plan_words,
        fixed_plan=fixed_plan,
        parts=[name, f"{name}_weights", *[f"{name}_infer"] * bool(fixed_plan)],
        threads=threads,
        pool=pool,
        check=check,
        vector=vector,
        vector_arena=vector and arena_bytes(vector, facts, generated.tables),
        arena_for_data=ARENA_FOR_DATA,
    )
    files = ["README.md", "Makefile", "CMakeLists.txt", "example.c", "npy.c", "npy.h", "ports.h"]
    files += ["selftest.c"] * check + ["board.c", "board.ld"] * target.isa.bare
    texts = {file: templates.get_template(f"{file}.in").render() for file in files}
    texts[f"{name}_weights.c"] = templates.get_template("weights.c.in").render()
    if fixed_plan:
        texts[f"{name}_infer.c"] = templates.get_template("infer.c.in").render()
    texts[f"{name}.h"] = generated.header_with(
        *(templates.get_template(f"{part}.h.in").render() for part in ("details", "calls"))
    )
    texts[f"{name}.c"] = generated.source
    for file, text in texts.items():
        (folder / file).write_text(text, encoding="utf-8")
    for file in ("pool.c", "pool.h") * pool:
        shutil.copyfile(str(resources.files("onnxcc.runtime") / "glue" / file), folder / file)
