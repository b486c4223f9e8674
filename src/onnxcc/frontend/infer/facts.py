"""What tracing finds out about a model."""

from dataclasses import dataclass, field

import onnx_ir as ir

from onnxcc.base.containers import Containers
from onnxcc.base.errors import Error, UnsupportedError, quote
from onnxcc.base.labels import Labels
from onnxcc.base.variant import Aspect
from onnxcc.frontend.graph.port_scales import PortScale
from onnxcc.loops import Tensor
from onnxcc.loops.scope import Scope, Size
from onnxcc.symbolic import Dim


class Specialize(UnsupportedError):
    """The model compiles only once more is known of some inputs: their rank, shape or value."""

    def __init__(self, reason: str, needs: dict[str, Aspect]) -> None:
        remedies = {"value": "{}->VALUE", "shape": "{}[SIZES]", "rank": "{}[?,?,...]"}
        flag = ",".join(remedies[aspect].format(name) for name, aspect in needs.items())
        super().__init__(f"{reason}.\n  Fix it with --input {quote(flag)}.")
        self.needs = needs


@dataclass
class Facts:
    """The result of tracing a model. If `error` is set, it does not compile and lacks tensors."""

    scope: Scope
    inputs: dict[str, Tensor] = field(default_factory=dict)
    sizes: dict[Size, tuple[str, int]] = field(default_factory=dict)  # the input and axis of each
    declared: dict[str, tuple[Dim, ...]] = field(default_factory=dict)  # input shapes in `sizes`
    outputs: list[tuple[str, Tensor]] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    scales: dict[str, PortScale] = field(default_factory=dict)  # of quantized inputs and outputs
    labels: Labels = field(default_factory=Labels)
    containers: Containers = field(default_factory=Containers)
    presence: dict[str, Tensor] = field(default_factory=dict)  # whether an optional input is given
    unknown: list[ir.Node] = field(default_factory=list)
    error: Error | None = None
