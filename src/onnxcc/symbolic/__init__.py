"""Integer expressions for sizes, indices and the conditions on them.

A `Dim` is an `int` or an `Expr`. A condition is a `Dim` whose value is 0 or 1: `a < b` builds one,
and `proved(a < b)` asks whether it holds for every value of the symbols.
"""

from onnxcc.symbolic.expr import Apply, Atom, Dim, Expr, Symbol, bounds, leaves, nominal, weight
from onnxcc.symbolic.memo import memoizing
from onnxcc.symbolic.operators import install as _install_operators
from onnxcc.symbolic.rules import (
    all_of,
    any_of,
    broadcast,
    ceil_div,
    clamp,
    equal,
    maximum,
    minimum,
    product,
    proved,
    select,
    truncating_div,
)
from onnxcc.symbolic.text import polynomial_text, show, show_shape
from onnxcc.symbolic.walk import evaluate, recombine, split_linear, substitute

_install_operators()

__all__ = [
    "Apply",
    "Atom",
    "Dim",
    "Expr",
    "Symbol",
    "all_of",
    "any_of",
    "bounds",
    "broadcast",
    "ceil_div",
    "clamp",
    "equal",
    "evaluate",
    "leaves",
    "maximum",
    "memoizing",
    "minimum",
    "nominal",
    "polynomial_text",
    "product",
    "proved",
    "recombine",
    "select",
    "show",
    "show_shape",
    "split_linear",
    "substitute",
    "truncating_div",
    "weight",
]
