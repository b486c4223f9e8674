"""The result of inspecting a model, as plain data."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from onnxcc.base.arrays import Port
from onnxcc.base.errors import UsageError, nearest, quote
from onnxcc.runtime.manifest import Layer
from onnxcc.tools.inspect.provenance import Reason, chain
from onnxcc.tools.inspect.requirements import Requirement
from onnxcc.tools.inspect.schedule import Memory

type Status = Literal["compiles", "delegated", "unsupported", "fails", "unchecked", "dead"]


@dataclass(frozen=True)
class TensorFact:
    """A size is a number, or a Python expression of the symbols."""

    name: str
    dtype: str
    shape: list[int | str]

    @staticmethod
    def of(port: Port) -> TensorFact:
        shape = ["..."] if port.shape is None else port.shape
        return TensorFact(port.name, port.dtype.name, list(shape))

    def type_text(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class SymbolFact:
    """A symbolic size. Work and memory are given at `value`, which is None if data-dependent."""

    origin: str
    low: int
    bound: int | str
    value: int | None

    def text(self) -> str:
        if self.value is not None:
            return self.origin
        return f"{self.origin}, from the data, and is at most {self.bound}"


@dataclass(frozen=True)
class NodeFact:
    """`inputs` include the values that its subgraphs capture. A `constant` node is folded."""

    name: str
    op_type: str
    inputs: list[str]
    outputs: list[str]
    status: Status
    constant: bool
    inner: list[str]  # the nodes of its subgraphs, each as its operator and name


@dataclass(frozen=True)
class PartitionFact:
    """A graph partition. `refusals` has, for each node, why each preferred backend refused it."""

    backend: str
    nodes: list[str]
    outputs: list[str]
    refusals: dict[str, dict[str, str]]


@dataclass
class Report:
    """The result of `inspect`. With a `problem`, the facts of later stages are missing."""

    model: str
    target: str
    opset: int | None
    inputs: list[TensorFact]
    outputs: list[TensorFact]
    tensors: dict[str, TensorFact]
    symbols: dict[str, SymbolFact]
    requirements: list[Requirement]
    nodes: list[NodeFact]
    parameters: int
    reasons: dict[str, list[Reason]] = field(repr=False)
    problem: str | None = None
    schedule: list[Layer] = field(default_factory=list)
    memory: Memory | None = None
    pieces: list[PartitionFact] = field(default_factory=list)  # only with --backends
    measure_code: Callable[[], int | None] | None = field(default=None, repr=False, compare=False)
    measured_code_bytes: int | None = None

    @property
    def code_bytes(self) -> int | None:
        """The size of the machine code. Reading it runs the C compiler, unless that has run."""
        if self.measured_code_bytes is None and self.measure_code:
            self.measured_code_bytes = self.measure_code()
        return self.measured_code_bytes

    @property
    def flops(self) -> int | None:
        """Operations in convolutions and matrix products, counting a multiply-add as two."""
        return sum(layer.flops for layer in self.schedule) if self.memory else None

    @property
    def coverage(self) -> int | None:
        """The percentage of live nodes that compile. It is 100 only if the whole model does."""
        if not (self.problem or self.memory or self.pieces):
            return None
        live = [node.status == "compiles" for node in self.nodes if node.status != "dead"]
        return math.floor(100 * sum(live) / len(live)) if live else 0 if self.problem else 100

    def why(self, name: str) -> str:
        """Explain where each size of a tensor comes from."""
        known = {tensor.name: tensor for tensor in (*self.outputs, *self.inputs)} | self.tensors
        if name not in known:
            if any(name in node.outputs for node in self.nodes):
                return f"Nothing is known of {quote(name)}: {self.problem or 'it is no tensor'}"
            raise UsageError(f"--why: the model has no tensor {quote(name)}.{nearest(name, known)}")
        lines = [f"{quote(name)} is {known[name].type_text()}"]
        for axis, reason in enumerate(self.reasons.get(name, ())):
            steps = list(chain(self.reasons, name, axis))
            lines += [f"  axis {axis}", *(f"    {step.size} {step.text}" for step in steps)]
            said = {step.size for step in steps if step.text.startswith("is axis")}
            lines += [
                f"    {s} is {self.symbols[s].text()}" for s in reason.symbols if s not in said
            ]
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        """What `onnxcc inspect --json` prints."""
        fields = dataclasses.asdict(dataclasses.replace(self, reasons={}, measure_code=None))
        del fields["reasons"], fields["measure_code"]
        fields["code_bytes"] = fields.pop("measured_code_bytes")
        for tensor in fields["tensors"].values():
            del tensor["name"]
        return fields | {"flops": self.flops, "coverage": self.coverage}
