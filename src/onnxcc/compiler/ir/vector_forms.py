"""Which scalar expressions can be computed a vector at a time."""

from onnxcc import symbolic
from onnxcc.base import dtypes
from onnxcc.base.dtypes import BOOL, FLOAT32, INT32, DType
from onnxcc.loops import Scalar
from onnxcc.loops.primitives import PRIMITIVES
from onnxcc.loops.scalar import Opaque
from onnxcc.symbolic import Apply, Atom, Dim, Expr

NARROW = (dtypes.INT8, dtypes.UINT8, dtypes.INT16, dtypes.UINT16)
HALVES = (dtypes.FLOAT16, dtypes.BFLOAT16)


def vector_type(dtype: DType) -> str | None:
    """Narrow integers are held in 32-bit lanes, and bools as lanes of all ones or all zeros."""
    if dtypes.computed_as(dtype) == FLOAT32:
        return "vf"
    return "vi" if dtype in (BOOL, INT32, *NARROW) else None


def stride_along(dim: Dim, variable: Atom) -> Dim | None:
    line = symbolic.split_linear(dim, variable)
    return None if line is None else line[0]


def known_stride(dim: Dim, variable: Atom) -> Dim:
    stride = stride_along(dim, variable)
    assert stride is not None
    return stride


def _is_interval(condition: Dim, variable: Atom) -> bool:
    """Whether a condition that holds at two values of the variable holds between them."""
    if not isinstance(condition, Expr) or variable not in symbolic.leaves(condition):
        return True

    def convex(atom: Atom) -> bool:
        if variable not in atom.leaves:
            return True
        if isinstance(atom, Apply) and atom.op == "min":
            return all(_is_interval(arg, variable) for arg in atom.args)
        linear = isinstance(atom, Apply) and stride_along(atom.args[0], variable) is not None
        return linear and isinstance(atom, Apply) and atom.op == "not_negative"

    return list(condition.terms.values()) == [1] and all(map(convex, condition.atoms()))


def gather_index(read: Scalar, variable: Atom) -> Opaque | None:
    """The 32-bit index from data by which alone a read of floats moves along a variable."""
    address = read.dims[0]
    moving = [a for a in symbolic.leaves(address) if isinstance(a, Opaque) and variable in a.leaves]
    if len(moving) != 1 or (read.dtype, moving[0].value.dtype) != (FLOAT32, INT32):
        return None
    return None if variable in symbolic.leaves(address - moving[0].expr) else moving[0]


def is_vectorisable(node: Scalar, variable: Atom) -> bool:
    """Whether a node that varies has a vector form, or else must be computed lane by lane."""
    kind = vector_type(node.dtype)
    if kind is None:
        return False
    if node.op == "read":
        if gather_index(node, variable):
            return True
        stride = stride_along(node.dims[0], variable)
        gathers = node.dtype in (FLOAT32, *HALVES)
        return stride is not None and (gathers or (stride == 1 and kind == "vi"))
    if (ramp := ramp_of(node)) is not None:
        return stride_along(ramp, variable) is not None
    if not all(vector_type(arg.dtype) for arg in node.args):
        return False
    match node.op:
        case "guard":
            return _is_interval(node.dims[0], variable)
        case "reduce":
            varies = any(variable in symbolic.leaves(extent) for extent in node.dims)
            return not varies and template_for(node.detail.op, node.dtype) is not None
        case "select" | "lookup" | "cast":
            return True
        case op if op in PRIMITIVES:
            return template_for(op, node.args[0].dtype) is not None
    return False


def template_for(op: str, dtype: DType) -> str | None:
    primitive = PRIMITIVES[op]
    if dtype in dtypes.FLOATS:
        return primitive.vector if vector_type(dtype) else None
    exact = op in ("and", "or", "xor", "eq") or (dtype != BOOL and op not in ("add", "sub", "mul"))
    return primitive.vector_integer if dtype == INT32 or (exact and vector_type(dtype)) else None


def ramp_of(node: Scalar) -> Dim | None:
    """The index that a node turns into a number, if 32 bits hold it."""
    inner = node.args[0] if node.op == "cast" else node
    if inner.op == "index" and node.dtype in (FLOAT32, INT32):
        return inner.dims[0] if max(map(abs, symbolic.bounds(inner.dims[0]))) < 2**31 else None
    return None
