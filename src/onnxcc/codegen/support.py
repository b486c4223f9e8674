"""The fixed C around the steps, from `templates`: the header, a run's state and its helpers."""

from __future__ import annotations

from functools import cache
from importlib import resources
from string import Template

from onnxcc.base import limits
from onnxcc.codegen.tables import Tables
from onnxcc.emit.function import ALIGNMENT, PARAMETERS

TOO_LARGE = (
    f"a tensor would pass the limit of {limits.MAX_TENSOR_BYTES:,} bytes "
    f"or {limits.MAX_SIZE:,} on an axis"
)
SMALL_ARENA = "the arena is too small: at least {} bytes are needed"


@cache
def _template(file: str) -> Template:
    return Template((resources.files(__package__) / "templates" / f"{file}.in").read_text())


def filled(file: str, name: str, **values: object) -> str:
    return _template(file).substitute(name=name, NAME=name.upper(), alignment=ALIGNMENT, **values)


def header(name: str, details: str = "", **lengths: int) -> str:
    """`details` is C that tells of one model in particular."""
    return filled("model.h", name, details=details, **lengths)


def support(tables: Tables, driver: str) -> str:
    """The state of a run, and the helpers that the plan and the run, in `driver`, call."""
    values = {
        "parameters": PARAMETERS,
        "sizes": len(tables.sizes),
        "slots": max(len(tables.placement.sharing()), 1),
        "slack": tables.slack,
        "most_bytes": limits.MAX_TENSOR_BYTES,
        "most_size": limits.MAX_SIZE,
        "too_large": TOO_LARGE,
        "small_arena": SMALL_ARENA,
    }
    text = ""
    for part in ("launch", "poll_interrupt", "reserve", "bytes_of"):  # each before what it calls
        if f"{part}(" in driver + text:
            text = f"\n{filled(f'{part}.c', tables.name, **values)}{text}"
    return filled("state.c", tables.name, **values) + text
