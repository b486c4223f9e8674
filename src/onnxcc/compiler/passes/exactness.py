"""Finds the tensors in which a last bit can change a result by a whole step.

A comparison, Floor, Sign or a cast to an integer tells an exact value from a near miss. What feeds
one keeps the model's own order of operations: no scale is folded into its weights, a 16-bit float
is rounded as it would be when stored, and Pow and Log are worked out in float64.
"""

from onnxcc.base.dtypes import FLOAT32, FLOAT64, FLOATS, computed_as, has_few_bits
from onnxcc.compiler.kernels.stored_weights import stored_weights, unfolded
from onnxcc.compiler.passes.blocks import expressions_of, redefine
from onnxcc.compiler.schedule import Schedule
from onnxcc.loops import Convolution, Product, Scalar, Tensor, apply
from onnxcc.loops.control import Assign, items_of
from onnxcc.loops.primitives import PRIMITIVES
from onnxcc.loops.rewrite import Rewriter, nodes

_STEPS = ("floor", "ceil", "fmod", "lt", "le", "eq")
_SOMETIMES_EXACT = ("pow", "log")  # their vector forms are a few bits off


def is_approximate(node: Scalar) -> bool:
    """Whether a node is a function such as exp, which only a few arguments make exact."""
    return node.op in PRIMITIVES and PRIMITIVES[node.op].cost >= 10 and node.op != "fmod"


def has_exact_weights(tensor: Tensor) -> bool:
    """Whether it is a product of floats by weights that were made by hand, and not trained."""
    form = tensor.structure
    if not isinstance(form, Convolution | Product) or tensor.dtype not in FLOATS:
        return False
    weights = form.weights if isinstance(form, Convolution) else form.right
    if stored := stored_weights(weights):  # these are never expanded all at once
        value, columns = unfolded(weights[stored.index]), range(stored.columns)
        return all(has_few_bits(stored.read(value, columns[k : k + 64])) for k in columns[::64])
    return weights.foldable and has_few_bits(weights.numpy())


def find_exact_tensors(schedule: Schedule) -> None:
    exact, items = schedule.exact, list(items_of(schedule.facts.scope.root))
    # A second sweep follows the state of a loop into its earlier trips.
    for item in reversed(items * (1 + any(isinstance(item, Assign) for item in items))):
        if isinstance(item, Assign) and item.target in exact:
            exact.add(item.source)
        elif not isinstance(item, Tensor):
            for value in expressions_of(item):
                _mark(value, exact, wanted=False, rounds=False)
        elif item.body is not None and not item.is_constant:
            product = isinstance(item.structure, Convolution | Product)
            if item in exact and product and not has_exact_weights(item):
                continue  # its sums are rounded anyway, unless they are of zeros
            # Quantization rounds too, and is allowed to be one step off.
            if _mark(item.body, exact, item in exact, rounds=item.dtype in FLOATS):
                redefine(item, lambda _, body=item.body: _InFloat64({})(body))  # type: ignore[misc]


def _mark(root: Scalar, exact: set[Tensor], wanted: bool, rounds: bool) -> bool:
    """Add the tensors that an expression needs exactly. Returns whether a Pow or Log counts."""
    seen, pending, widen = set(), [(root, wanted)], False
    while pending:
        if (entry := pending.pop()) in seen:
            continue
        seen.add(entry)
        node, wanted = entry
        parts, on_floats = node.children, bool(node.args) and node.args[0].dtype in FLOATS
        if node.op == "load":
            exact.update([node.detail] if wanted else [])
            wanted = False
        elif node.op == "select" and all(arm.op != "const" for arm in node.args[1:]):
            parts = (*node.args[0].args, *node.args[1:])  # the kink of a LeakyRelu is no step
        elif node.op == "round":
            wanted = rounds
        elif on_floats and (node.op in _STEPS or (node.op == "cast" and node.dtype not in FLOATS)):
            wanted = len(set(node.args)) == len(node.args)  # x == x only tests for NaN
        elif node.op in _SOMETIMES_EXACT:
            widen |= wanted and computed_as(node.dtype) == FLOAT32
        elif is_approximate(node):
            wanted = False
        pending += [(part, wanted) for part in parts]
    return widen


class _InFloat64(Rewriter):
    def rebuild(self, node: Scalar) -> Scalar:
        node = super().rebuild(node)
        if node.op not in _SOMETIMES_EXACT or node.dtype not in FLOATS:
            return node
        return apply(node.op, *(arg.cast(FLOAT64) for arg in node.args)).cast(node.dtype)


def varies_with_code(body: Scalar) -> bool:
    """Whether two pieces of code for one expression may give different last bits.

    Vector and scalar functions differ, as do orders of summation and fused multiply-adds.
    """
    return any(
        is_approximate(node)
        or (node.op == "reduce" and node.detail.op in ("add", "mul"))
        or (node.op in ("add", "sub") and any(arg.op == "mul" for arg in node.args))
        for node in nodes(body)
        if node.dtype in FLOATS
    )
