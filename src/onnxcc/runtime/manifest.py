"""What the runtime knows of a compiled model. It is stored as JSON beside the library."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxcc.data.arrays import Port
from onnxcc.variant import Aspect

MANIFEST, LIBRARY, WEIGHTS = "manifest.json", "model.so", "weights.bin"
FAULT_VALUES = 40


class Requirement(NamedTuple):
    """A check in the generated code. `axes` are the (input, axis) pairs on which it depends."""

    axes: list[tuple[int, int]]
    choice: str | None


class Layer(NamedTuple):
    """A step of the run. `flops` is an expression in the inputs' symbols."""

    name: str
    op_type: str
    kernel: str
    summary: str
    flops: str


@dataclass
class Manifest:
    """With `needs`, there is no library yet: a build follows once those aspects are known."""

    inputs: list[Port]
    outputs: list[Port] = field(default_factory=list)
    needs: dict[str, Aspect] = field(default_factory=dict)
    fixed: list[list[int | None]] = field(default_factory=list)  # the sizes that the file fixes
    deciding: list[int] = field(default_factory=list)  # the inputs whose values decide sizes
    requirements: list[Requirement] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    plan_words: int = 0
    external: dict[str, list[int]] = field(default_factory=dict)  # stamps of the weights' files

    def save(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(dataclasses.asdict(self), default=str))

    @staticmethod
    def load(folder: Path) -> Manifest:
        fields = json.loads((folder / MANIFEST).read_bytes())
        for side in ("inputs", "outputs"):
            fields[side] = [
                Port(name, np.dtype(dtype), None if shape is None else tuple(shape))
                for name, dtype, shape in fields[side]
            ]
        fields["requirements"] = [Requirement(*entry) for entry in fields["requirements"]]
        fields["layers"] = [Layer(*entry) for entry in fields["layers"]]
        return Manifest(**fields)


def stamp(path: str | Path) -> list[int]:
    """Changes when a file is written or replaced."""
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
