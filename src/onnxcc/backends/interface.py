"""The interface that a backend implements, and the extraction of its subgraphs as models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, cast

import numpy as np
import onnx
import onnx_ir as ir

from onnxcc.base.errors import Error, UnsupportedError
from onnxcc.extras import engine_errors
from onnxcc.frontend.simplify.analysis import reads

type Run = Callable[[dict[str, Any]], Mapping[str, Any]]
"""Maps a partition's inputs to its outputs, by name. Several threads may call it at once."""

_IR_VERSION = 10  # the newest that every engine reads


class Backend(ABC):
    """Something that runs ONNX nodes. Subclass it, and put an instance in `backends`."""

    @property
    def name(self) -> str:
        """What messages and reports call it."""
        return type(self).__name__

    @abstractmethod
    def refusal(self, node: ir.Node) -> str | None:
        """Why it cannot run a node, or None if it can.

        The node's inputs have their `dtype` and `shape` where those are known.
        """

    @abstractmethod
    def compile(self, model: onnx.ModelProto, threads: int) -> Run:
        """Compile a model that holds only nodes which this backend accepted."""

    def describe(self, node: ir.Node) -> None:
        """Set the `dtype`, and if possible the `shape`, of results that ONNX cannot infer.

        Unless it is overridden, it finds the types by running the node once on ones.
        """
        fed = [value for value in reads(node) if not value.is_initializer()]
        if all(value.type for value in node.outputs) or not all(value.dtype for value in fed):
            return
        with suppress(Error), failures(self):
            feed = {str(value.name): _ones(value) for value in fed}
            results = self.compile(single_node_model(node), 1)(feed)
            for value in node.outputs:
                if isinstance(result := results.get(str(value.name)), np.ndarray):
                    value.dtype = ir.DataType.from_numpy(result.dtype)


def _ones(value: ir.Value) -> np.ndarray:
    assert value.dtype is not None
    shape = [size if isinstance(size, int) else 1 for size in value.shape or ()]
    return np.full(shape, "1" if value.dtype.is_string() else 1, value.dtype.numpy())


def failures(
    backend: Backend, kind: type[Error] = UnsupportedError
) -> AbstractContextManager[None]:
    return engine_errors(f"{backend.name} failed", kind)


def single_node_model(node: ir.Node) -> onnx.ModelProto:
    """A model of one node."""
    return extract_model([node], [value for value in node.outputs if value.name])


def extract_model(nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> onnx.ModelProto:
    """Extract nodes of a main graph as a model. Non-constant values from outside are inputs."""
    graph, members = nodes[0].graph, set(nodes)
    assert graph is not None
    read = {value: None for node in nodes for value in reads(node)}
    view = ir.GraphView(
        [v for v in read if v.producer() not in members and not v.is_initializer()],
        outputs,
        nodes=nodes,
        initializers=[value for value in read if value.is_initializer()],
        name="piece",
    )
    inner = ir.traversal.RecursiveGraphIterator(view)
    domains = dict.fromkeys(["", *(node.domain for node in inner)])
    model = onnx.ModelProto(ir_version=_IR_VERSION)
    model.opset_import.extend(
        onnx.helper.make_opsetid(domain, graph.opset_imports.get(domain, 1)) for domain in domains
    )
    ir.serde.serialize_graph_into(model.graph, cast(ir.GraphViewProtocol, view))
    return model
