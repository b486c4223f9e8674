"""What an export was made from, in a form that names no folder, machine or time."""

import dataclasses
import shlex
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.targets import Target
from onnxcc.tools.export.folder import file_digest


class Provenance(NamedTuple):
    version: str
    options: str  # as on the command line
    sha256: list[tuple[str, str]]  # of the model, and then of its weights files and plug-ins


def provenance(
    source: Source, options: Options, target: Target, own: Mapping[str, object]
) -> Provenance:
    """`own` has the options of the export itself."""
    plugins = [Path(each) for each in options.plugin if isinstance(each, str)]
    given = {
        field.name: value
        for field in dataclasses.fields(options)
        if (value := getattr(options, field.name)) != field.default
    }
    given |= {"target": target.name, "optimize": target.optimize}
    given |= {"plugin": tuple(path.name for path in plugins), **own}
    others = dict.fromkeys([*source.files()[1:], *plugins])
    return Provenance(
        metadata.version("onnxcc"),
        shlex.join(word for pair in given.items() for word in _words(*pair)),
        [
            (source.path.name if source.path else "the model", source.digest()),
            *((path.name, file_digest(path)) for path in others if path.is_file()),
        ],
    )


def _words(option: str, value: object) -> Iterator[str]:
    for each in value if isinstance(value, tuple) else [value]:
        if each is not False:
            yield from (f"--{option}", str(each))[: 1 if each is True else 2]
