"""The fixed C around the steps, from `templates`: the header, a run's state and its helpers."""

from collections.abc import Collection
from functools import cache
from importlib import resources
from string import Template

from onnxcc.base import limits
from onnxcc.compiler.codegen.tables import Tables
from onnxcc.compiler.ir.buffers import ALIGNMENT
from onnxcc.compiler.ir.syntax import INDEX

TOO_LARGE = (
    f"a tensor would pass the limit of {limits.MAX_TENSOR_BYTES:,} bytes "
    f"or {limits.MAX_SIZE:,} on an axis"
)
SMALL_ARENA = "the arena is too small: at least {} bytes are needed"
# The helpers, each in a template of its name, and the earlier ones that each calls.
_HELPERS = {
    "larger": (),
    "smaller": (),
    "bytes_of": (),
    "check_axis": (),
    "reserve": ("larger",),
    "ask_to_stop": (),
    "after_step": ("ask_to_stop",),
    "poll_interrupt": ("ask_to_stop",),
    "launch": ("larger", "smaller", "poll_interrupt"),
}


@cache
def _template(file: str) -> Template:
    return Template((resources.files(__package__) / "templates" / f"{file}.in").read_text())


def filled(file: str, name: str, **values: object) -> str:
    common = {"name": name, "NAME": name.upper(), "alignment": ALIGNMENT, "index": INDEX}
    return _template(file).substitute(common, **values)


def header(name: str, details: str = "", calls: str = "", /, **lengths: int) -> str:
    """`details` is C that tells of one model in particular, and `calls` declares more of it."""
    return filled("model.h", name, details=details, calls=calls, **lengths)


def support(tables: Tables, called: Collection[str]) -> str:
    """The state of a run, and those of its helpers that are called."""
    core = tables.schedule.target.core
    values = {
        "wake_cycles": core.wake_cycles,
        "share_cycles": core.share_cycles,
        "sizes": len(tables.sizes),
        "slots": max(len(tables.placement.sharing()), 1),
        "slack": tables.slack,
        "most_bytes": limits.MAX_TENSOR_BYTES,
        "most_size": limits.MAX_SIZE,
        "too_large": TOO_LARGE,
        "small_arena": SMALL_ARENA,
    }
    needed = set(called)
    for helper, callees in reversed(_HELPERS.items()):
        needed.update(callees if helper in needed else ())
    parts = ("state", *(helper for helper in _HELPERS if helper in needed))
    return "\n".join(filled(f"{part}.c", tables.name, **values) for part in parts)
