"""What the runtime knows of a compiled model. It is stored as JSON beside the library."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxcc.base.arrays import Port
from onnxcc.base.containers import Containers, as_seen
from onnxcc.base.labels import Labels
from onnxcc.base.variant import Aspect

MANIFEST, LIBRARY, WEIGHTS = "manifest.json", "model.so", "weights.bin"
FAULT_VALUES = 40


class Requirement(NamedTuple):
    """A check in the generated code: the (input, axis) pairs it reads, and its assumption."""

    axes: list[tuple[int, int]]
    choice: str | None


@dataclass(frozen=True)
class Layer:
    """A step of the schedule. Reports add its time, and its FLOPs by the plain definition."""

    name: str
    op_type: str
    kernel: str
    summary: str
    flops: int = 0
    seconds: float | None = None


class CachePorts(NamedTuple):
    """An input and an output that may be one buffer. With `spare`, it may have unused rows."""

    input: int
    output: int
    axis: int
    spare: bool


class Declared(NamedTuple):
    """An input or output as the file declares it: ONNX's name for the type, and its sizes."""

    name: str
    type: str
    shape: list[int | str | None] | None


@dataclass
class Manifest:
    """With `needs`, there is no library yet: building waits for those ranks, shapes or values."""

    inputs: list[Port]
    outputs: list[Port] = field(default_factory=list)
    needs: dict[str, Aspect] = field(default_factory=dict)
    flipped: list[str] = field(default_factory=list)  # the assumptions that this variant inverts
    fixed: list[list[int | None]] = field(default_factory=list)  # the sizes that the file fixes
    deciding: list[int] = field(default_factory=list)  # the inputs whose values decide sizes
    requirements: list[Requirement] = field(default_factory=list)
    caches: list[CachePorts] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    plan_words: int = 0
    draws_random: bool = False
    external: dict[str, str] = field(default_factory=dict)  # versions of the weights' files
    declared_inputs: list[Declared] = field(default_factory=list)
    declared_outputs: list[Declared] = field(default_factory=list)
    labels: Labels = field(default_factory=Labels)
    containers: Containers = field(default_factory=Containers)
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def seen_inputs(self) -> list[Port]:
        """As callers see them, where `inputs` has a sequence as the tensors that stand for it."""
        return as_seen(self.inputs, self.containers.inputs)

    @property
    def seen_outputs(self) -> list[Port]:
        return as_seen(self.outputs, self.containers.outputs)

    def text(self) -> str:
        return json.dumps(dataclasses.asdict(self), default=str)

    @staticmethod
    def load(folder: Path) -> Manifest:
        fields = json.loads((folder / MANIFEST).read_bytes())
        readers: dict[str, Any] = {
            "inputs": _port,
            "outputs": _port,
            "requirements": Requirement,
            "caches": CachePorts,
            "declared_inputs": Declared,
            "declared_outputs": Declared,
        }
        for name, reader in readers.items():
            fields[name] = [reader(*entry) for entry in fields[name]]
        fields["layers"] = [Layer(**entry) for entry in fields["layers"]]
        fields["labels"] = Labels(**fields["labels"])
        fields["containers"] = Containers.from_json(fields["containers"])
        return Manifest(**fields)


def _port(name: str, dtype: str, shape: list[int | str] | None) -> Port:
    return Port(name, np.dtype(dtype), None if shape is None else tuple(shape))
