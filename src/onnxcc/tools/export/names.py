"""Chooses and validates the prefix of a project's files, functions and macros."""

import re
from pathlib import PurePath

from onnxcc.base.errors import UsageError, quote
from onnxcc.base.sources import Source
from onnxcc.compiler.codegen.text import identifier

# The project's other files, and the headers and libraries that a file of this name would hide.
_TAKEN = re.compile(
    "board|example|npy|onnxcc.*|pool|ports|selftest|c|m|gcc|pthread|sched|unistd|features|"
    "assert|complex|ctype|endian|errno|float|inttypes|limits|locale|math|signal|strings?|time|"
    "std(arg|bool|def|int|io|lib)",
    re.IGNORECASE,
)


def project_name(source: Source, name: str | None) -> str:
    """The user's name if it is valid in C, or by default one derived from the model's file."""
    if name is None:
        stem = identifier(PurePath(source.label).stem).lower() if source.path else ""
        plain = stem[:1].isalpha() and not _TAKEN.fullmatch(stem)
        return stem if plain else f"model_{stem}".rstrip("_")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise UsageError(
            f"--name {quote(name)} cannot start a name in C. "
            "Give a letter and then up to 63 letters, digits or underscores."
        )
    if _TAKEN.fullmatch(name):
        raise UsageError(
            f"--name {quote(name)} belongs to a standard file or to another of the project's. "
            f"Give one such as {quote(f'my_{name}')}."
        )
    return name
