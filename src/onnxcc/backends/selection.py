"""Parses the entries of `--backends` into backends."""

from collections.abc import Sequence
from typing import Final, Literal

from onnxcc.backends.engines import OnnxRuntime, OpenVINO
from onnxcc.backends.interface import Backend
from onnxcc.base.errors import UsageError, nearest, quote
from onnxcc.custom.plugins import run_file

NATIVE: Final = "native"
type Choice = Backend | Literal["native"]

_ENGINES = {"onnxruntime": OnnxRuntime, "openvino": OpenVINO}
_FORMS = "native, onnxruntime[:PROVIDER], openvino[:DEVICE] or a .py file"


def name_of(choice: Choice) -> str:
    return choice if isinstance(choice, str) else str(choice.name)


def choose(entries: Sequence[object]) -> list[Choice]:
    """The backends that the entries name, in order of preference."""
    choices = [choice for entry in entries for choice in _find(entry)]
    names = list(map(name_of, choices))
    if not names:
        raise UsageError(f"--backends is empty. Give {_FORMS}.")
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"--backends names {quote(name)} twice. Give it once.")
    return choices


def _find(entry: object) -> list[Choice]:
    if isinstance(entry, Backend):
        return [entry]
    if not isinstance(entry, str):
        raise UsageError(
            f"a backend cannot be a value of type {type(entry).__name__}. "
            "Give a name, or an instance of onnxcc.backends.Backend."
        )
    if entry == NATIVE:
        return [NATIVE]
    if entry.endswith(".py"):
        found = {id(x): x for x in run_file(entry).values() if isinstance(x, Backend)}
        if not found:
            raise UsageError(
                f"{quote(entry)} makes no backend. Put an instance of onnxcc.backends.Backend "
                "at its top level."
            )
        return list(found.values())
    name, colon, detail = entry.partition(":")
    if name not in _ENGINES:
        remedy = nearest(name.lower(), [NATIVE, *_ENGINES]) or f" Give {_FORMS}."
        raise UsageError(f"--backends: there is no backend {quote(entry)}.{remedy}")
    return [_ENGINES[name](detail) if colon else _ENGINES[name]()]
