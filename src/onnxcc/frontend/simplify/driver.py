"""The simplifier's driver: runs all passes and rules until the model stops changing."""

from collections.abc import Collection, Iterable
from contextlib import suppress

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from onnxcc.base.errors import UnsupportedError, UsageError, nearest, quote
from onnxcc.frontend.graph import Prepared
from onnxcc.frontend.graph.editor import Editor, tensors_by_name
from onnxcc.frontend.infer.tracer import origin_of
from onnxcc.frontend.ops import BUILT_IN, Registry
from onnxcc.frontend.simplify import (
    control,
    linear,
    movement,
    resize,
    sequences,
    shape_arithmetic,
    transposes,
)
from onnxcc.frontend.simplify.analysis import Analysis
from onnxcc.frontend.simplify.annotation import write_shapes
from onnxcc.frontend.simplify.builder import RewriteContext, Rule, remove_if_dead
from onnxcc.frontend.simplify.constant_folding import fold_constants
from onnxcc.frontend.simplify.cse import eliminate_common_subexpressions
from onnxcc.frontend.simplify.legalization import LEGALIZATIONS, function_body
from onnxcc.frontend.simplify.matching import (
    Declined,
    is_used,
)

_MAX_ROUNDS = 32  # real models take about four

# The operators that each rule is tried on, in order. `no_op` comes first for every node.
_RULES: tuple[tuple[Collection[str], Rule], ...] = (
    (["If"], control.constant_if),
    (["Loop"], control.arange_loop),
    *(([op_type], rule) for op_type, rules in sequences.RULES.items() for rule in rules),
    (shape_arithmetic.ARITHMETIC, shape_arithmetic.gather_from_shape),
    (movement.RESHAPES, movement.reshape_chain),
    (["Reshape"], movement.reshape_with_constant_shape),
    (["Transpose"], transposes.transpose_chain),
    (["Transpose"], transposes.cancel_transposes),
    (["Upsample"], resize.upsample_as_resize),
    (["Cast"], movement.cast_chain),
    (["CastLike"], movement.cast_like),
    (["Concat"], movement.concat_of_concat),
    (["Concat"], shape_arithmetic.merge_concat_inputs),
    (["Slice"], movement.slices_to_split),
    (movement.BROADCASTING, movement.redundant_expand),
    (["BatchNormalization"], linear.batch_norm),
    (["Add", "Sub", "Mul", "Div"], linear.channel_arithmetic),
    (["Add"], linear.matmul_add),
    (["Conv"], linear.pad_into_conv),
)


def simplify(
    prepared: Prepared,
    avoid: str | Iterable[str] = (),
    *,
    registry: Registry = BUILT_IN,
    grow: bool = False,
    strict: bool = True,
) -> None:
    """Rewrite `prepared.model` in place into a smaller one that gives the same results.

    The inputs, the outputs and the opset stay as they are, and so do the names of the tensors that
    are left. Afterwards constants are initializers, and every value that can be inferred has its
    `type` and `shape`. Quantized and float16 weights stay as they are stored.

    The operators in `avoid` are written with others, and no rule brings one in. One that is left
    raises `UnsupportedError` with the reason, unless `strict` is off. With `grow`, constants are
    folded even where that makes the file larger, as a converter wants.

        prepared = pipeline.prepare(source, options)
        simplify(prepared, ["Expand", "HardSwish"], registry=pipeline.registry(options))
    """
    model, avoided = prepared.model, _checked(avoid, prepared.model)
    editor = Editor(model)
    _make_names_unique(editor)
    reasons: dict[ir.Node, str] = {}
    for rounds_left in reversed(range(_MAX_ROUNDS)):
        remove_unused(model)
        context = RewriteContext(editor, Analysis(prepared, registry), avoided)
        context.known.trace_graph(model.graph)
        with context.known.active():
            if not (rounds_left and (_optimize(context, grow) or _legalize(context, reasons))):
                write_shapes(model, context.known)
                break
    remove_unused(model)
    RemoveUnusedOpsetsPass()(model)
    # ONNX's checker requires these, and real files often lack them.
    for graph in model.graphs():
        graph.name = graph.name or "graph"
    for node in model.graph.all_nodes():
        model.opset_imports.setdefault(node.domain, 1)
    left = [node for node in model.graph.all_nodes() if node.op_type in avoided]
    if left and strict:
        raise _cannot_avoid(left, reasons)


def _checked(avoid: str | Iterable[str], model: ir.Model) -> frozenset[str]:
    entries = [avoid] if isinstance(avoid, str) else avoid
    avoided = frozenset(name.strip() for each in entries for name in str(each).split(",")) - {""}
    if avoided:
        operators = {schema.name for schema in onnx.defs.get_all_schemas()}
        operators |= {node.op_type for node in model.graph.all_nodes()}
        for name in sorted(avoided - operators):
            remedy = nearest(name, operators) or " Give ONNX's names, as in Expand,HardSwish."
            raise UsageError(f"--avoid: there is no operator {quote(name)}.{remedy}")
    return avoided


def _make_names_unique(editor: Editor) -> None:
    """Rename duplicates across subgraphs, which would clash once nodes move between graphs."""
    tensors: set[str] = set()
    nodes: set[str | None] = set()
    for graph in editor.model.graphs():
        for name, value in tensors_by_name(graph).items():
            if name in tensors:
                value.name = editor.names.fresh(name)
            tensors.add(name)
        for node in graph:
            if node.name and node.name in nodes:
                node.name = editor.names.fresh(node.name)
            nodes.add(node.name)


def remove_unused(model: ir.Model) -> None:
    """Dead code elimination, of nodes and initializers, in every graph."""
    for node in reversed(list(model.graph.all_nodes())):
        remove_if_dead(node)
    RemoveUnusedNodesPass()(model)
    for graph in model.graph.subgraphs():
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]


def _optimize(context: RewriteContext, grow: bool) -> bool:
    model, changed = context.editor.model, False
    for graph in list(model.graphs()):
        changed |= fold_constants(context, graph, grow)
    changed |= eliminate_common_subexpressions(context, model.graph)
    for node in list(model.graph.all_nodes()):
        rules = (rule for op_types, rule in _RULES if node.op_type in op_types)
        for rule in (movement.no_op, *rules):
            if _is_present(node) and not node.domain:
                with suppress(Declined):
                    changed |= context.apply(rule, node)
    return changed


def _is_present(node: ir.Node) -> bool:
    """False once the node, or the node whose subgraph holds it, has been removed."""
    return node.graph is not None and any(map(is_used, node.outputs))


def _legalize(context: RewriteContext, reasons: dict[ir.Node, str]) -> bool:
    changed = False
    for node in list(context.editor.model.graph.all_nodes()):
        if node.op_type not in context.avoid or not _is_present(node):
            continue
        for rule in (*LEGALIZATIONS.get("" if node.domain else node.op_type, ()), function_body):
            try:
                changed |= context.apply(rule, node)
                break
            except Declined as reason:
                reasons[node] = reasons.get(node) or str(reason)
    return changed


def _cannot_avoid(nodes: list[ir.Node], reasons: dict[ir.Node, str]) -> UnsupportedError:
    groups: dict[tuple[str, str], list[ir.Node]] = {}
    for node in nodes:
        reason = reasons.get(node) or "onnxcc knows no other way to write it"
        groups.setdefault((node.op_type, reason), []).append(node)
    lines = [f"--avoid cannot remove {len(nodes)} node{'s' * (len(nodes) > 1)}"]
    for (_, reason), (first, *others) in groups.items():
        more = f" and {len(others)} more" if others else ""
        lines.append(f"  {origin_of(first)}{more}: {reason}.")
    lines.append(
        "  Fixing sizes with --input may fold them away. Otherwise cut them off with --output."
    )
    return UnsupportedError("\n".join(lines))
