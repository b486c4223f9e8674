"""Recognises weights that a file stores in fewer bits than float32, without ever expanding them.

No operator is matched. The weights' definition is followed back to the file's own arrays, and is
either a 16-bit float or `(code - zero) * scale`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.base import dtypes
from onnxcc.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, Array, DType
from onnxcc.compiler.ir.loop_transforms import bindings, counters
from onnxcc.loops import Index, Scalar, Tensor
from onnxcc.loops.evaluate import evaluate
from onnxcc.loops.rewrite import Rewriter, loads, nodes
from onnxcc.loops.scalar import const
from onnxcc.loops.structures import AllowsByteRows
from onnxcc.symbolic import Apply, Dim, Expr

_LONGEST = 12  # definitions in a row that are followed
_HEAVIEST = 64  # nodes in one of them
_FEWEST = 1024  # weights, below which a matrix is not worth a kernel of its own
_CODE_BITS = {dtypes.INT4: 4, dtypes.UINT4: 4, dtypes.INT8: 8, dtypes.UINT8: 8}


def unfolded(value: Scalar, depth: int = _LONGEST) -> Scalar:
    """With the definitions of folded constants in place of their loads."""

    def load(old: Scalar, index: Index) -> Scalar:
        tensor: Tensor = old.detail
        body = tensor.body
        if not depth or body is None or body.weight > _HEAVIEST or not _is_known(tensor, depth):
            return tensor[index]
        sums = any(node.op == "reduce" for node in nodes(body))
        return tensor[index] if sums else unfolded(tensor.at(index), depth - 1)

    return Rewriter({}, load)(value)


def _is_known(tensor: Tensor, depth: int) -> bool:
    """Whether it is made of constants alone, though it may be too large to fold."""
    if tensor.foldable or not (depth and tensor.sources and tensor.static_shape):
        return tensor.foldable
    return all(_is_known(source, depth - 1) for source in tensor.sources)


class Codes(NamedTuple):
    """Unsigned integers of `bits`, of which each `block` in a column shares a scale.

    Without a `zero` that they all share, each block has its own.
    """

    bits: int
    block: int
    zero: int | None


@dataclass(frozen=True, eq=False)
class StoredWeights:
    """A matrix of [depth, columns], as expressions for its element at `index`."""

    index: Index
    depth: int
    columns: int
    encoding: Codes | DType
    values: Scalar
    zeros: Scalar | None = None
    scales: Scalar | None = None
    byte_rows: bool = False  # the file lets the other factor be rounded to 8 bits

    def read(self, part: Scalar, columns: range, step: int = 1) -> Array:
        """An expression's values as [columns, depth], at every `step` along the depth."""
        shape = len(columns), -(-self.depth // step)
        column, k = counters(shape)
        moved = Rewriter(bindings(self.index, (k * step, column + columns.start)))(part)
        return evaluate(moved, (column, k), shape)


def stored_weights(matrix: Tensor) -> StoredWeights | None:
    """None if they are not constant, or are stored as float32 or in a form that no kernel reads."""
    shape = matrix.static_shape
    if shape is None or len(shape) != 2 or matrix.dtype != FLOAT32 or matrix.nominal_size < _FEWEST:
        return None
    index = counters(shape)
    value = unfolded(matrix[index])
    constant = all(load.detail.foldable for load in loads(value))
    if not constant or not value.leaves <= bindings(index, index).keys() or 1 in shape:
        return None
    if value.op == "cast" and value.args[0].dtype in (FLOAT16, BFLOAT16):
        value = value.args[0]
        if not (value.op == "cast" and value.args[0].op == "mul"):
            return StoredWeights(index, *shape, value.dtype, value)
        value = value.args[0]  # dequantized to 16 bits, which the product need not round to
    if value.op != "mul" or value.dtype != FLOAT32:
        return None
    steps, scales = value.args
    steps = _uncast(steps)
    centred = steps.op == "sub" and steps.dtype in (FLOAT32, INT32)  # bytes would wrap around
    codes, zeros = steps.args if centred else (steps, const(0, INT32))
    codes = _uncast(codes)
    bits, block = _bits(codes), _block(index[0], shape[0], zeros, scales)
    if not (bits and block) or (block < shape[0] and block % (32 // bits)):
        return None
    # Signed codes are moved up by half their range, and their zero points with them.
    shift = 2 ** (bits - 1) if codes.op == "load" and codes.dtype in dtypes.SIGNED else 0
    codes, zeros = codes.cast(INT32) + shift, zeros.cast(FLOAT32) + shift
    shared = zeros.op == "const" and zeros.detail in range(2**bits)
    encoding = Codes(bits, block, int(zeros.detail) if shared else None)
    byte_rows = isinstance(matrix.structure, AllowsByteRows)
    return StoredWeights(index, *shape, encoding, codes, zeros, scales, byte_rows)


def _uncast(value: Scalar) -> Scalar:
    """Without the casts that leave a code as it is."""
    while value.op == "cast" and (
        value.dtype in (FLOAT32, INT32) or (value.dtype == dtypes.UINT8 and _mask(value.args[0]))
    ):
        if value.dtype == INT32 and value.args[0].dtype in dtypes.FLOATS:
            break
        value = value.args[0]
    return value


def _mask(value: Scalar) -> int:
    """The width of the field that an expression takes from packed bytes, or zero."""
    masks = [int(arg.detail) for arg in value.args if arg.op == "const" and value.op == "and"]
    return next((mask.bit_length() for mask in masks if mask in (3, 15, 255)), 0)


def _bits(codes: Scalar) -> int:
    return _CODE_BITS.get(codes.dtype, 0) if codes.op == "load" else _mask(codes)


def _block(k: Dim, depth: int, *parameters: Scalar) -> int:
    """How many steps along the depth leave the parameters the same, or zero if that is unknown."""
    divisors = {
        atom.args[1]
        for load in loads(*parameters)
        for dim in load.dims
        if isinstance(dim, Expr)
        for atom in dim.atoms()
        if isinstance(atom, Apply) and atom.op == "div" and atom.args[0] == k
    }
    for block in sorted({depth, *(n for n in divisors if isinstance(n, int))}, reverse=True):
        number, within = counters((-(-depth // block), block))
        rewriter = Rewriter(bindings((k,), (number * block + within,)))
        if all(symbolic.leaves(within).isdisjoint(rewriter(p).leaves) for p in parameters):
            return block
    return 0
