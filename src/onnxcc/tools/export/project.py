"""An exported project on disk: building it, and running its example program on arrays."""

import dataclasses
import json
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxcc.base.arrays import Port, coerce_value
from onnxcc.base.containers import Absent, Containers, as_seen, assemble, flatten
from onnxcc.base.dtypes import Array
from onnxcc.base.errors import InputError, UsageError, quote
from onnxcc.base.labels import Labels, Others
from onnxcc.runtime.processes import run_program
from onnxcc.runtime.toolchain import build_archive
from onnxcc.targets import find_target, runs_here
from onnxcc.tools.export.provenance import Provenance

_DESCRIPTION = "project.json"
_REFUSED = 1  # the example's exit status when the model or the files are at fault


def _execute(command: Sequence[str | Path]) -> subprocess.CompletedProcess[str]:
    try:
        return run_program(command)
    except OSError as error:
        raise UsageError(
            f"cannot run {quote(command[0])}: {error.strerror}. Install or build it first."
        ) from error


def _succeeded(done: subprocess.CompletedProcess[str]) -> str:
    if done.returncode:
        raise UsageError(
            f"{quote(done.args[0])} failed with status {done.returncode}:\n"
            f"{done.stdout[-1000:]}{done.stderr[-4000:]}"
        )
    return done.stdout


@dataclasses.dataclass(frozen=True)
class Project:
    """If the arena has no bound, `max_arena_bytes` is None and `remedy` says how to give it one."""

    folder: Path
    name: str
    target: str
    inputs: list[Port]
    outputs: list[Port]
    weight_bytes: int
    max_arena_bytes: int | None
    remedy: str
    compact_bytes: int | None = None  # of the weights as they ship, if they are packed at start-up
    model_bytes: int = 0  # of the ONNX file, with its external data
    code_bytes: int | None = None  # measured only for a microcontroller
    stack_bytes: int = 0  # at most
    port_bytes: int | None = None  # of the inputs and outputs in the caller's memory, at most
    no_vector: str = ""  # why there is no test vector, if one was asked for
    provenance: Provenance | None = None
    labels: Labels = dataclasses.field(default_factory=Labels)
    containers: Containers = dataclasses.field(default_factory=Containers)

    @property
    def flash_bytes(self) -> int | None:
        shipped = self.weight_bytes if self.compact_bytes is None else self.compact_bytes
        return None if self.code_bytes is None else self.code_bytes + shipped

    @property
    def ram_bytes(self) -> int | None:
        """At most, with the weights if they are packed at start-up."""
        if self.max_arena_bytes is None or self.port_bytes is None:
            return None
        packed = 0 if self.compact_bytes is None else self.weight_bytes
        return self.max_arena_bytes + self.port_bytes + self.stack_bytes + packed

    def save(self) -> None:
        fields = {key: value for key, value in vars(self).items() if key != "folder"}
        fields["provenance"] = self.provenance and self.provenance._asdict()
        fields["labels"] = dataclasses.asdict(self.labels)
        fields["containers"] = dataclasses.asdict(self.containers)
        (self.folder / _DESCRIPTION).write_text(json.dumps(fields, default=str) + "\n")

    @staticmethod
    def open(folder: str | os.PathLike[str]) -> Project:
        try:
            fields = json.loads(Path(folder, _DESCRIPTION).read_bytes())
            for side in ("inputs", "outputs"):
                fields[side] = [Port(n, np.dtype(t), tuple(shape)) for n, t, shape in fields[side]]
            if recorded := fields.get("provenance"):
                fields["provenance"] = Provenance(**recorded)
            fields["labels"] = Labels(**fields.get("labels", {}))
            fields["containers"] = Containers.from_json(fields.get("containers", {}))
            return Project(Path(folder), **fields)
        except OSError, ValueError, TypeError, KeyError:
            raise UsageError(
                f"{quote(folder)} is not an exported project. Write one with onnxcc export."
            ) from None

    def make(self, *arguments: str) -> str:
        """Run `make` with such arguments as `CC=clang` or `check`, and return what it printed."""
        return _succeeded(_execute(["make", "-s", "-C", self.folder.absolute(), *arguments]))

    def build_library(self) -> Path:
        """Build `libNAME.a` for the project's target with Zig's Clang, and no other tool."""
        library = self.folder / f"lib{self.name}.a"
        parts = (
            self.folder / f"{self.name}{part}.c" for part in ("", "_weights", "_infer", "_pack")
        )
        sources = [source for source in parts if source.exists()]
        build_archive(find_target(self.target), sources, library)
        return library

    def run(self, feed: Mapping[str, Any], runner: Sequence[str] = ()) -> dict[str, Array]:
        """What the example program gives, once `make` has built it. A `runner` is an emulator."""
        if not runner and not runs_here(find_target(self.target)):
            raise UsageError(
                f"this processor cannot run code for {self.target}. "
                "Run `make check` on the device or under an emulator."
            )
        labels, containers = self.labels, self.containers
        ports = list(map(labels.in_python, as_seen(self.inputs, containers.inputs)))
        if missing := [p.name for p in ports if p.name not in feed and not p.optional]:
            raise InputError(f"no value is given for {', '.join(map(quote, missing))}.")
        others: Others = {}
        values = [labels.encode(p.name, coerce_value(p, feed.get(p.name)), others) for p in ports]
        with tempfile.TemporaryDirectory() as scratch:
            files = []
            for k, array in enumerate(flatten(self.inputs, containers.inputs, values)):
                np.save(file := Path(scratch, f"input_{k}.npy"), array)
                files.append("-" if isinstance(array, Absent) else str(file))
            done = _execute([*runner, self.folder.absolute() / "example", scratch, *files])
            if done.returncode == _REFUSED and done.stderr.startswith("error: "):
                raise InputError(done.stderr.removeprefix("error: ").strip())
            _succeeded(done)
            arrays = [
                np.load(Path(scratch, f"output_{k}.npy")).view(port.dtype)
                for k, port in enumerate(self.outputs)
            ]
        results = zip(self.outputs, assemble(self.outputs, containers.outputs, arrays))
        return {port.name: labels.decode(port.name, value, others) for port, value in results}
