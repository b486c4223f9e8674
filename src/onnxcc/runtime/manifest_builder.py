"""Builds the manifest from the compiler's results, so that a cached start needs no compiler."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxcc import symbolic
from onnxcc.base.arrays import Port, container_port
from onnxcc.base.containers import Container, Containers
from onnxcc.base.labels import Labels
from onnxcc.compiler.codegen import Generated
from onnxcc.compiler.schedule import buffers_read
from onnxcc.frontend.graph import Prepared
from onnxcc.frontend.graph.editor import container_kind
from onnxcc.frontend.graph.loader import SPELLINGS
from onnxcc.frontend.infer import Facts, Specialize
from onnxcc.frontend.ops.arguments import dtype_of
from onnxcc.loops import Tensor
from onnxcc.loops.scope import Check, Define
from onnxcc.runtime.manifest import CachePorts, Declared, Layer, Manifest, Requirement
from onnxcc.symbolic import Atom

_NO_VERSION = 2**63 - 1  # as onnxruntime gives it


def port(name: str, tensor: Tensor) -> Port:
    shape = tuple(size if isinstance(size, int) else symbolic.show(size) for size in tensor.shape)
    return Port(name, tensor.dtype, shape)


def declaration(value: ir.Value, tensor: Tensor | None = None) -> Declared:
    """The file's declaration, with its gaps filled from the inferred tensor."""
    dtype, shape = value.dtype or ir.DataType.UNDEFINED, None
    if value.shape is not None:
        shape = [size if isinstance(size, int) else size.value for size in value.shape]
        if len(spelled := value.meta.get(SPELLINGS, ())) == len(shape):
            shape = [name if size is None else size for size, name in zip(shape, spelled)]
    sequence, optional = container_kind(value)
    if sequence or optional:
        kind = f"seq(tensor({dtype.name.lower()}))" if sequence else f"tensor({dtype.name.lower()})"
        return Declared(
            value.name or "", f"optional({kind})" if optional else kind, None if sequence else shape
        )
    if tensor is not None:
        dtype = ir.DataType.from_numpy(tensor.dtype)
        written: Sequence[int | str | None] = [None] * tensor.rank
        if shape is not None and len(shape) == tensor.rank:
            written = shape
        shape = [ours if isinstance(ours, int) else n for ours, n in zip(tensor.shape, written)]
    return Declared(value.name or "", dtype.name.lower(), shape)


def _from_file(model: ir.Model, inputs: list[Port], outputs: Sequence[Tensor | None]) -> Manifest:
    graph = model.graph
    return Manifest(
        inputs,
        declared_inputs=[declaration(value) for value in graph.inputs],
        declared_outputs=list(map(declaration, graph.outputs, outputs)),
        metadata={
            "producer_name": model.producer_name or "",
            "graph_name": graph.name or "",
            "domain": model.domain or "",
            "description": model.doc_string or "",
            "graph_description": graph.doc_string or "",
            "version": _NO_VERSION if model.model_version is None else model.model_version,
            "custom_metadata_map": dict(model.metadata_props),
        },
    )


def stated(value: ir.Value) -> Port:
    """A value's type and shape as the model declares them. A map has the dtype `object`."""
    name, shape = value.name or "", value.shape
    if value.dtype is None:
        return Port(name, np.dtype(object), None)
    sizes = (
        None if shape is None else tuple(n if isinstance(n, int) else n.value or "?" for n in shape)
    )
    return container_port(Port(name, value.dtype.numpy(), sizes), *container_kind(value))


def declared(model: ir.Model) -> Manifest:
    """A manifest from only the types and shapes that the model declares."""
    graph = model.graph
    manifest = _from_file(model, list(map(stated, graph.inputs)), [None] * len(graph.outputs))
    manifest.outputs = list(map(stated, graph.outputs))
    manifest.containers = Containers(*map(_containers_among, (manifest.inputs, manifest.outputs)))
    return manifest


def _containers_among(ports: Sequence[Port]) -> dict[str, Container]:
    found = (port for port in ports if port.sequence or port.optional)
    return {port.name: Container(port.sequence, port.optional, port.shape) for port in found}


def unfinished(prepared: Prepared, wanted: Specialize) -> Manifest:
    """The manifest of a model that can be compiled only once its inputs are known."""
    for value in prepared.model.graph.inputs:
        if value.dtype != ir.DataType.STRING:
            dtype_of(value.dtype or 0)  # refuses what no build could take
    return dataclasses.replace(declared(prepared.model), outputs=[], needs=wanted.needs)


def finished(prepared: Prepared, facts: Facts, generated: Generated) -> Manifest:
    inputs = [port(*pair) for pair in facts.inputs.items()]
    manifest = _from_file(prepared.model, inputs, [tensor for _, tensor in facts.outputs])
    positions = {name: k for k, name in enumerate(facts.inputs)}
    axes: dict[Atom, set[tuple[int, int]]] = {
        size: {(positions[name], axis)} for size, (name, axis) in facts.sizes.items()
    }
    deciding: set[int] = set()
    for item in generated.tables.schedule.planning:
        if isinstance(item, Define):
            axes[item.size] = {pair for leaf in item.value.leaves for pair in axes.get(leaf, ())}
            deciding.update(buffer.position for buffer in buffers_read(item.value))

    def requirement(check: Check) -> Requirement:
        pairs = {pair for leaf in symbolic.leaves(check.condition) for pair in axes.get(leaf, ())}
        return Requirement(sorted(pairs), check.choice or check.waiver)

    manifest.outputs = [port(*pair) for pair in facts.outputs]
    manifest.flipped = sorted(facts.scope.flipped)
    manifest.fixed = [
        [size if isinstance(size, int) else None for size in shape]
        for shape in facts.declared.values()
    ]
    manifest.deciding = sorted(deciding)
    manifest.requirements = [requirement(check) for check in generated.tables.checks]
    manifest.caches = [
        CachePorts(cache.past.position, cache.present.position, cache.axis, cache.spare)
        for cache in generated.tables.schedule.caches.values()
    ]
    manifest.layers = [
        Layer(c.origin.name, c.origin.op_type, c.kind, c.summary) for c in generated.calls
    ]
    manifest.plan_words = generated.plan_words
    manifest.draws_random = generated.tables.draws_random
    manifest.containers = facts.containers
    _show_labels(manifest, facts.labels)
    return manifest


def _show_labels(manifest: Manifest, labels: Labels) -> None:
    """Describe the ports that hold strings or maps as callers see them."""

    def declared(output: Declared) -> Declared:
        if keys := labels.maps.get(output.name):
            kind = "string" if isinstance(keys[0], str) else "int64"
            return Declared(output.name, f"seq(map({kind},tensor(float)))", None)
        return output._replace(type="string") if output.name in labels.strings else output

    manifest.labels = labels
    manifest.inputs = list(map(labels.in_python, manifest.inputs))
    manifest.outputs = list(map(labels.in_python, manifest.outputs))
    manifest.declared_outputs = list(map(declared, manifest.declared_outputs))
