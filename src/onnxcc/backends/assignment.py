"""Assigns each node to the first backend that supports it, inferring types along the way."""

from collections.abc import Sequence
from contextlib import suppress

import onnx_ir as ir

from onnxcc.backends.interface import Backend, failures
from onnxcc.backends.selection import NATIVE, Choice, name_of
from onnxcc.base.dtypes import SUPPORTED
from onnxcc.base.errors import Error, UnsupportedError, printable, quote
from onnxcc.frontend.graph import Prepared
from onnxcc.frontend.infer.tracer import Tracer, origin_of
from onnxcc.frontend.ops import Registry
from onnxcc.frontend.simplify.analysis import Analysis, UnknownRank, reads
from onnxcc.frontend.simplify.annotation import ShapeWriter
from onnxcc.frontend.simplify.onnx_inference import standard_types

_LISTED = 5  # the most unsupported nodes that an error lists


class Assignment:
    """`backends` has each node's backend, and `refusals` why the preferred ones refused it."""

    def __init__(self, prepared: Prepared, registry: Registry, choices: Sequence[Choice]) -> None:
        self.backends: dict[ir.Node, Choice] = {}
        self.refusals: dict[ir.Node, dict[str, str]] = {}
        self._choices, self._opsets = choices, prepared.model.opset_imports
        self._tracer = Tracer(registry, self._opsets)
        self._known = Analysis(prepared, registry)
        self._writer = ShapeWriter(prepared.model.graph, self._known)
        for node in prepared.model.graph:
            self._visit(node)
        self._check()

    def reassign(self, nodes: Sequence[ir.Node], reason: str) -> None:
        """Move nodes from their current backends to the next ones that support them."""
        for node in nodes:
            self.refusals[node][name_of(self.backends.pop(node))] = reason
            self._assign(node, None)
        self._check()

    def _visit(self, node: ir.Node) -> None:
        error = self._known.trace(node)
        self._writer.write(node)
        untraced = [v for v in node.outputs if v.name and self._known.tensor(v) is None]
        if untraced:
            self._infer(node, untraced)
        self.refusals[node] = {}
        self._assign(node, error)
        backend = self.backends.get(node)
        if isinstance(backend, Backend) and any(v.shape is None or not v.type for v in untraced):
            with failures(backend):
                backend.describe(node)
        for value in untraced:
            if not self._known.has(value):
                self._known.declare(value, self._writer.meanings())

    def _infer(self, node: ir.Node, results: Sequence[ir.Value]) -> None:
        """Use ONNX's own inference. Types stored in the file are trusted, and shapes are not."""
        types = {value: ir.serde.serialize_value(value).type for value in reads(node)}
        found = standard_types(node, self._opsets, types) if all(v.type for v in types) else {}
        for value in results:
            value.shape = None
            if value in found:
                with suppress(ir.serde.SerdeError):  # a map, which onnx_ir cannot hold
                    stated = ir.serde.deserialize_type_proto_for_type(found[value])
                    value.type = stated or value.type
                    value.shape = ir.serde.deserialize_type_proto_for_shape(found[value])

    def _assign(self, node: ir.Node, error: Error | None) -> None:
        for choice in self._choices:
            if name_of(choice) in self.refusals[node]:
                continue
            if choice == NATIVE:
                reason = self._native_refusal(node, error)
            else:
                with failures(choice):
                    reason = choice.refusal(node)
            if reason is None:
                self.backends[node] = choice
                return
            self.refusals[node][name_of(choice)] = printable(str(reason)).rstrip(".")

    def _native_refusal(self, node: ir.Node, error: Error | None) -> str | None:
        for each in ir.traversal.RecursiveGraphIterator([node]):  # type: ignore[arg-type]
            if not self._tracer.knows(each):
                return f"it lacks the operator {f'{each.domain}.{each.op_type}'.lstrip('.')}"
        if error and not isinstance(error, UnknownRank):
            return str(error).replace(str(origin_of(node)), "the node", 1).partition("\n")[0]
        # With an unknown rank, compiling waits for the first run, so only types can be checked.
        for value in (*reads(node), *(value for value in node.outputs if value.name)):
            if self._known.has(value):
                continue
            if not isinstance(value.type, ir.TensorType):
                return f"{quote(value.name)} is no tensor of a known type"
            if value.type.dtype.numpy() not in SUPPORTED:
                return f"it lacks the type {value.type.dtype.name.lower()} of {quote(value.name)}"
        return None

    def _check(self) -> None:
        left = [node for node in self.refusals if node not in self.backends]
        # Consumers of an unsupported node have untyped inputs, so report only the root causes.
        left = [node for node in left if all(v.type for v in reads(node))] or left[:1]
        if not left:
            return
        lines = [f"no backend takes {len(left)} node{'s' * (len(left) > 1)}"]
        for node in left[:_LISTED]:
            lines.append(f"  {origin_of(node)}")
            lines += [f"    {printable(name)}: {why}." for name, why in self.refusals[node].items()]
        lines.append("  Add a backend to --backends, or define the operator with --plugin.")
        raise UnsupportedError("\n".join(lines))
