"""Writes a project's text files from the templates."""

from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import jinja2

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.errors import printable
from onnxcc.compiler.codegen import Generated
from onnxcc.compiler.codegen.helpers import definitions
from onnxcc.compiler.codegen.text import comment, string
from onnxcc.compiler.codegen.wrapping import wrapped
from onnxcc.compiler.ir.buffers import ALIGNMENT
from onnxcc.compiler.memory.capacities import counts
from onnxcc.frontend.infer import Facts
from onnxcc.targets import find_target
from onnxcc.tools.export import template_data
from onnxcc.tools.export.compact import Archive
from onnxcc.tools.export.compact.loop_nests import DEEPEST
from onnxcc.tools.export.node_table import Row
from onnxcc.tools.export.project import Project
from onnxcc.tools.export.selftest import ARENA_FOR_DATA, SelfTestVector, arena_bytes

_BYTES_IN_LINE = 22
_CONVERSIONS = ("float16_of", "float16_bits", "bfloat16_of", "bfloat16_bits")


def _code(text: object) -> str:
    """Text as a Markdown code span, escaped so that nothing in it can end the span."""
    return "`" + printable(str(text)).replace("`", "'").replace("|", "\\|") + "`"


def _byte_lines(path: Path) -> Iterator[str]:
    spellings = [f"{byte}," for byte in range(256)]
    with path.open("rb") as file:
        while line := file.read(_BYTES_IN_LINE):
            yield "".join(map(spellings.__getitem__, line))


def write_texts(
    project: Project,
    facts: Facts,
    generated: Generated,
    *,
    threads: int,
    vector: SelfTestVector | None,
    archive: Archive | None,
    node_rows: list[Row],
    c_array: bool,
) -> None:
    """The binary files are in the project's folder already."""
    name, folder = project.name, project.folder
    schedule, placement = generated.tables.schedule, generated.tables.placement
    target, tensors = schedule.target, [*facts.inputs.values(), *dict(facts.outputs).values()]
    pool, check = target.isa.has_threads, vector is not None
    fixed_plan = generated.tables.fixed_plan() if project.max_arena_bytes is not None else None
    library_parts = ["weights", *["infer"] * bool(fixed_plan), *["pack"] * bool(archive)]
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
        flags=(*target.isa.semantics, *target.isa.flags),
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
        parts=[name, *(f"{name}_{part}" for part in library_parts)],
        archive=archive,
        most_loops=DEEPEST + 1,
        conversions="\n".join(definitions(find_target("scalar"), _CONVERSIONS)),
        node_rows=node_rows,
        c_array=c_array,
        file_size=lambda file: (folder / file).stat().st_size,
        byte_lines=lambda file: _byte_lines(folder / file),
        threads=threads,
        pool=pool,
        check=check,
        vector=vector,
        vector_arena=vector and arena_bytes(vector, facts, generated.tables),
        arena_for_data=ARENA_FOR_DATA,
    )
    files = ["README.md", "Makefile", "CMakeLists.txt", "example.c", "npy.c", "npy.h", "ports.h"]
    files += ["selftest.c"] * check + ["board.c", "board.ld"] * target.isa.bare
    files += ["nodes.md"] + ["misra.md"] * target.isa.is_strict_c
    names = {file: file for file in files} | {f"{p}.c": f"{name}_{p}.c" for p in library_parts}
    for template, file in names.items():
        pieces = templates.get_template(f"{template}.in").generate()
        with (folder / file).open("w", encoding="utf-8") as text:
            is_code = template.endswith((".c", ".h")) and template != "weights.c"
            text.writelines([wrapped("".join(pieces))] if is_code else pieces)
    origin, details, calls = (
        templates.get_template(f"{part}.in").render()
        for part in ("provenance", "details.h", "calls.h")
    )
    header = wrapped(origin + generated.header_with(details, calls))
    (folder / f"{name}.h").write_text(header, encoding="utf-8")
    (folder / f"{name}.c").write_text(wrapped(origin) + generated.readable_source, encoding="utf-8")
    for file in ("pool.c", "pool.h") * pool:
        glue = resources.files("onnxcc.runtime") / "glue" / file
        (folder / file).write_text(wrapped(glue.read_text("utf-8")), encoding="utf-8")
