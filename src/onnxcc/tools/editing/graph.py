"""The editable graph of `onnxcc.load`: an onnx_ir model together with its inferred shapes."""

import dataclasses
import fnmatch
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from onnxcc import custom
from onnxcc.base import files
from onnxcc.base.arrays import Port
from onnxcc.base.dtypes import Array, DType
from onnxcc.base.errors import ModelError, UsageError, nearest, quote
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.compiler import pipeline
from onnxcc.frontend import simplify as rewrite
from onnxcc.frontend.graph import Prepared, extraction, save
from onnxcc.frontend.graph.editor import Editor, store, tensors_by_name
from onnxcc.frontend.infer import Facts
from onnxcc.frontend.infer.tracer import origin_of
from onnxcc.frontend.simplify.analysis import Analysis
from onnxcc.frontend.simplify.annotation import write_shapes
from onnxcc.frontend.simplify.builder import redirect
from onnxcc.frontend.simplify.driver import remove_unused
from onnxcc.loops import Tensor
from onnxcc.runtime.manifest_builder import port, stated
from onnxcc.tools.editing import outliner, patterns
from onnxcc.tools.editing.patterns import Condition, Match, Pattern

type Named = str | ir.Value


class Graph:
    """Nodes and tensors are onnx_ir's `Node` and `Value`. A tensor may also be given by name.

    Every edit is checked by inferring the shapes again, and is undone if it fails.
    """

    def __init__(self, prepared: Prepared, options: Options, source: Source) -> None:
        self._prepared, self._options = prepared, options
        self._label, self._path = source.label, source.path
        self._editor: Editor | None = None  # while an edit is under way

    @property
    def model(self) -> ir.Model:
        """The model itself. Change it only within `editing`."""
        return self._prepared.model

    def __repr__(self) -> str:
        return f"<onnxcc graph {quote(self._label)} of {len(self.model.graph)} nodes>"

    @property
    def inputs(self) -> list[Port]:
        """The name, type and shape of each input, as a compiled model gives them."""
        return [self._port(value) for value in self.model.graph.inputs]

    @property
    def outputs(self) -> list[Port]:
        return [self._port(value) for value in self.model.graph.outputs]

    @property
    def problem(self) -> str | None:
        """Why not every shape can be inferred, such as an unknown operator."""
        return str(self._facts.error) if self._facts.error else None

    def nodes(self, *op_types: str, name: str = "*") -> list[ir.Node]:
        """The main graph's nodes in order, or those of some operators and with a name like this."""
        return [
            node
            for node in self.model.graph
            if not op_types or node.op_type in op_types
            if fnmatch.fnmatchcase(origin_of(node).name, name)
        ]

    def node(self, name: str) -> ir.Node:
        """A node without a name goes by that of its first output."""
        nodes = {origin_of(node).name: node for node in self.model.graph.all_nodes()}
        if name not in nodes:
            raise UsageError(f"the graph has no node {quote(name)}.{nearest(str(name), nodes)}")
        return nodes[name]

    def tensor(self, tensor: Named) -> ir.Value:
        if isinstance(tensor, ir.Value):
            return tensor
        # Names change during an edit, so the cached table cannot be used then.
        values = self._by_name if self._editor is None else tensors_by_name(self.model.graph)
        if tensor not in values:
            remedy = nearest(str(tensor), values)
            raise UsageError(f"the graph has no tensor {quote(tensor)}.{remedy}")
        return values[tensor]

    def producer(self, tensor: Named) -> ir.Node | None:
        """None for an input or an initializer."""
        return self.tensor(tensor).producer()

    def consumers(self, tensor: Named) -> list[ir.Node]:
        return list(self.tensor(tensor).consumers())

    def shape(self, tensor: Named) -> tuple[int | str, ...] | None:
        """Each size is a number or a Python expression of symbols. None if it is not known."""
        return self._port(self.tensor(tensor)).shape

    def dtype(self, tensor: Named) -> DType:
        return self._port(self.tensor(tensor)).dtype

    def value(self, tensor: Named) -> Array | None:
        """A copy of the elements, if they are the same in every run."""
        value = self.tensor(tensor)
        if value.const_value is not None:
            return np.array(value.const_value.numpy())
        traced = self._traced(value)
        return np.array(traced.numpy()) if traced and traced.is_constant else None

    def match(self, pattern: Pattern, where: Condition = None) -> list[Match]:
        """Every place that fits a pattern, in subgraphs too.

        A pattern is a chain such as `"Conv -> Relu|Clip"`, or a function as onnxscript's rewriter
        takes: `lambda op, x: op.Mul(x, op.Sigmoid(x))`. `where` may name any of the pattern's
        parameters, and `match`.
        """
        return list(patterns.matches(self.model, pattern, where))

    def replace(
        self, pattern: Pattern, replacement: Callable[..., Any], where: Condition = None
    ) -> int:
        """Put `replacement(op, ...)` in the place of each match, and give their number."""
        with self._edit() as editor:
            found = patterns.matches(self.model, pattern, where)
            return sum(patterns.replace(editor, match, replacement) for match in found)

    def group(
        self,
        nodes: Pattern | Iterable[ir.Node],
        name: str,
        where: Condition = None,
        domain: str = "local",
    ) -> list[ir.Node]:
        """Turn some nodes, or each match of a pattern, into a call of a function."""
        with self._edit() as editor:
            groups: Iterable[Sequence[ir.Node]]
            if isinstance(nodes, str) or callable(nodes):
                groups = (match.nodes for match in patterns.matches(self.model, nodes, where))
            else:
                groups = [[n if isinstance(n, ir.Node) else self.node(n) for n in nodes]]
            return [outliner.group(editor, each, name, domain) for each in groups if each]

    def constant(self, array: Any, name: str = "constant") -> ir.Value:
        """A new initializer, for a replacement to use."""
        return (self._editor or Editor(self.model)).constant(name, np.array(array, order="C"))

    def set_value(self, tensor: Named, array: Any) -> None:
        """Make a weight, an input or a node's result a constant of its own type."""
        value = self.tensor(tensor)
        with self._edit() as editor:
            try:
                contents = np.array(array, self.dtype(value), order="C")
            except (ValueError, TypeError, OverflowError) as error:
                reason = quote(error)[1:-1]
                raise UsageError(f"the value of {quote(value.name)} is wrong: {reason}") from None
            if value.producer():
                redirect(editor, value, editor.constant("constant", contents), fresh=True)
                return
            if value in self.model.graph.inputs:
                self.model.graph.inputs.remove(value)
            graph = value.graph if isinstance(value.graph, ir.Graph) else self.model.graph
            store(graph, value, contents)

    def cut(self, inputs: Iterable[Named] = (), outputs: Iterable[Named] = ()) -> Graph:
        """A new graph that takes these tensors and gives those, and has only what they need."""
        starts, ends = (self._names(each) for each in (inputs, outputs))
        copy = dataclasses.replace(self._prepared, model=self.model.clone())
        part = Graph(copy, self._options, Source(self._label, self._path))
        with part._edit() as editor:
            values = [part.tensor(name) for name in starts]
            for value in values:
                _, dtype, shape = self._port(self.tensor(str(value.name)))
                value.type = ir.TensorType(ir.DataType.from_numpy(dtype))
                if shape is not None and not value.is_graph_input():
                    value.shape = ir.Shape([n if isinstance(n, int) else None for n in shape])
            if ends:
                extraction.cut_after(part.model, ends, None)
            fed = [extraction.cut_before(editor, value) for value in values]
            extraction.prune(part.model.graph, fed, fed)
        return part

    def simplify(self, avoid: str | Iterable[str] = ()) -> None:
        """Do what `onnxcc simplify` does. This undoes groups."""
        with self._edit(), pipeline.compiling():
            if self.model.functions:
                source = Source(self._label, data=self.to_proto().SerializeToString())
                self._adopt(pipeline.prepare(source, self._options).model)
            rewrite.simplify(self._prepared, avoid, registry=pipeline.registry(self._options))

    @contextmanager
    def editing(self) -> Iterator[ir.Model]:
        """A transaction, for edits through onnx_ir or onnxscript, or for several checked as one."""
        with self._edit() as editor:
            yield editor.model

    def to_proto(self) -> onnx.ModelProto:
        return ir.serde.serialize_model(self.model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model with its shapes. Weights of about 2 GB or more go to PATH.data.

        This may replace the model that was loaded, but never only the weights of that model.
        """
        in_place = self._path is not None and os.path.realpath(path) == os.path.realpath(self._path)
        with files.protecting(lambda: () if in_place else self._prepared.external_files):
            save(self.model, path)

    @contextmanager
    def _edit(self) -> Iterator[Editor]:
        if self._editor is not None:
            yield self._editor
            return
        before, was_sound = self.model.clone(), not isinstance(self._facts.error, ModelError)
        self._editor = Editor(self.model)
        try:
            yield self._editor
            self._settle()
            if was_sound and isinstance(error := self._facts.error, ModelError):
                raise ModelError(f"the edit was undone, as after it {error}")
        except BaseException:
            self._adopt(before)
            raise
        finally:
            self._editor = None

    def _settle(self) -> None:
        try:
            self.model.graph.sort()
        except ValueError:
            raise ModelError(
                "the edit was undone, as it makes a cycle. "
                "A group must hold every node that lies between two of its own."
            ) from None
        remove_unused(self.model)
        self._adopt(self.model)
        self._annotate()

    def _adopt(self, model: ir.Model) -> None:
        """Switch to this model, and drop the cached inference results."""
        self._prepared = dataclasses.replace(self._prepared, model=model)
        for cached in ("_facts", "_by_name"):
            vars(self).pop(cached, None)

    def _annotate(self) -> None:
        with pipeline.compiling(), suppress(ModelError):
            known = Analysis(self._prepared, pipeline.registry(self._with_functions()))
            known.trace_graph(self.model.graph)
            with known.active():
                write_shapes(self.model, known)

    def _with_functions(self) -> Options:
        """The options, with the groups as custom operators."""
        operators = custom.Operators()
        for function in self.model.functions.values():
            operators.function(ir.serde.serialize_function(function))
        plugins: Any = (*self._options.plugin, operators)
        return dataclasses.replace(self._options, plugin=plugins)

    @cached_property
    def _facts(self) -> Facts:
        with pipeline.compiling():
            return pipeline.trace(self._prepared, self._with_functions(), dead_too=True)

    @cached_property
    def _by_name(self) -> dict[str, ir.Value]:
        return tensors_by_name(self.model.graph)

    def _traced(self, value: ir.Value) -> Tensor | None:
        if value.graph is not self.model.graph or value.is_initializer():
            return None
        return self._facts.inputs.get(str(value.name)) or self._facts.tensors.get(str(value.name))

    def _port(self, value: ir.Value) -> Port:
        tensor = self._traced(value)
        return stated(value) if tensor is None else port(str(value.name), tensor)

    def _names(self, tensors: Iterable[Named]) -> list[str]:
        listed = [tensors] if isinstance(tensors, str | ir.Value) else tensors
        return [str(self.tensor(each).name) for each in listed]


def _unchecked(source: Source, options: Options) -> Graph:
    options = custom.with_plugins_loaded(options)
    with pipeline.compiling(source):
        return Graph(pipeline.prepare(source, options), options.for_prepared(), source)


def load(source: Source, options: Options) -> Graph:
    graph = _unchecked(source, options)
    graph._annotate()
    return graph


class Simplification(NamedTuple):
    """The simplified graph, and how many nodes of each operator there were and are."""

    graph: Graph
    before: Counter[str]
    after: Counter[str]


def simplified(source: Source, options: Options, avoid: str | Iterable[str]) -> Simplification:
    def census() -> Counter[str]:
        op_types = (node.op_type for node in graph.model.graph.all_nodes())
        return Counter(op_type for op_type in op_types if op_type != "Constant")

    graph = _unchecked(source, options)
    before = census()
    with pipeline.compiling(source):
        rewrite.simplify(graph._prepared, avoid, registry=pipeline.registry(graph._options))
    return Simplification(graph, before, census())
