"""Einsum, as matrix products of one pair of operands after another."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxcc.base.errors import ModelError, quote
from onnxcc.frontend.ops.arithmetic import to_compute_type
from onnxcc.frontend.ops.linear import matrix_product
from onnxcc.frontend.ops.movement import reshape_to
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import (
    Index,
    Scalar,
    Tensor,
    broadcast_index,
    broadcast_shapes,
    elementwise,
    fold,
    require_equal,
)
from onnxcc.symbolic import Dim, product

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
Label = str | int  # a letter, or an axis of the ellipsis counted from its end


class _Operand(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def at(self, places: Mapping[Label, Dim]) -> Scalar:
        index = [places[label] for label in self.labels]
        return self.tensor[broadcast_index(index, self.tensor.shape)]


def _labels(term: str, rank: int | None, spanned: int = 0) -> list[Label]:
    """The axis labels of an operand of the given rank.

    For the result, `rank` is None and `spanned` is the number of axes that the ellipsis stands for.
    """
    if not (match := _TERM.fullmatch(term)):
        raise ModelError(f"has the malformed term {quote(term)} in its equation")
    before, ellipsis, after = match.groups()
    spanned = spanned if rank is None else rank - len(before + after)
    if rank is not None and (spanned < 0 or (spanned and not ellipsis)):
        raise ModelError(f"has the term {quote(term)} for an input of rank {rank}")
    return [*before, *range(-spanned if ellipsis else 0, 0), *after]


def _arranged(x: _Operand, labels: list[Label], sizes: Mapping[Label, Dim]) -> Tensor:
    """Transpose an operand to the given labels, and sum over its other axes."""
    summed = [label for label in dict.fromkeys(x.labels) if label not in labels]

    def element(i: Index) -> Scalar:
        extents = [sizes[label] for label in summed]
        return fold("add", extents, lambda k: x.at(dict(zip(labels + summed, i + k))))

    return Tensor([sizes[label] for label in labels], x.tensor.dtype, element)


def _contracted(a: _Operand, b: _Operand, kept: set[Label], sizes: Mapping[Label, Dim]) -> _Operand:
    """Contract two operands by a batched matrix product, keeping the labels in `kept`."""
    shared = [label for label in dict.fromkeys(a.labels) if label in b.labels]
    batch, depth = ([s for s in shared if (s in kept) == wanted] for wanted in (True, False))
    rows, columns = (
        [label for label in dict.fromkeys(x.labels) if label in kept and label not in shared]
        for x in (a, b)
    )

    def matrices(x: _Operand, down: list[Label], across: list[Label]) -> Tensor:
        groups = [*([label] for label in batch), down, across]
        shape = [product(sizes[label] for label in group) for group in groups]
        return reshape_to(_arranged(x, batch + down + across, sizes), shape)

    left, right = matrices(a, rows, depth), matrices(b, depth, columns)
    result = matrix_product(left, right) if depth else elementwise(Scalar.__mul__, left, right)
    labels = batch + rows + columns
    return _Operand(reshape_to(result, [sizes[label] for label in labels]), labels)


def _sizes(operands: Sequence[_Operand]) -> dict[Label, Dim]:
    sizes: dict[Label, Dim] = {}
    for tensor, labels in operands:
        for label, size in zip(labels, tensor.shape):
            first = tensor.shape[labels.index(label)]
            require_equal(first, size, "takes a diagonal of axes of sizes {} and {}")
            (sizes[label],) = broadcast_shapes([sizes.get(label, 1)], [size])
    return sizes


@op("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(inputs):
        raise ModelError(f"has {len(inputs)} inputs for the equation {quote(equation)}")
    operands = [
        _Operand(to_compute_type(x), _labels(term, x.rank)) for x, term in zip(inputs, terms)
    ]
    sizes = _sizes(operands)
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    output = _labels(wanted, None, sum(isinstance(label, int) for label in sizes))
    if len(set(output)) < len(output) or not sizes.keys() >= set(output):
        raise ModelError(f"has a repeated or unknown label in the result of {quote(equation)}")
    result, *pending = operands
    while pending:
        other = pending.pop(0)
        kept = set(output).union(*(operand.labels for operand in pending))
        result = _contracted(result, other, kept, sizes)
    return _arranged(result, output, sizes).cast(inputs[0].dtype)
