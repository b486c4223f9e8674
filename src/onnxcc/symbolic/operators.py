"""Installs `//`, `%`, the comparisons and `repr` on `Expr`.

They call the simplification rules and the printer, which import `Expr`. Defining them in the class
would make an import cycle.
"""

from collections.abc import Callable
from typing import Any

from onnxcc.symbolic.expr import Dim, Expr
from onnxcc.symbolic.rules import floor_div, modulo, not_negative
from onnxcc.symbolic.text import show


def _ordering(margin: Callable[[Expr, Dim], Dim]) -> Callable[[Expr, Dim], Any]:
    """A comparison operator that builds the condition `margin(a, b) >= 0`."""
    return lambda a, b: not_negative(margin(a, b)) if isinstance(b, int | Expr) else NotImplemented


def install() -> None:
    methods: dict[str, Callable[..., Any]] = {
        "__floordiv__": floor_div,
        "__rfloordiv__": lambda divisor, value: floor_div(value, divisor),
        "__mod__": modulo,
        "__rmod__": lambda divisor, value: modulo(value, divisor),
        "__ge__": _ordering(lambda a, b: a - b),
        "__le__": _ordering(lambda a, b: b - a),
        "__gt__": _ordering(lambda a, b: a - (b + 1)),
        "__lt__": _ordering(lambda a, b: (b - 1) - a),
        "__repr__": show,
    }
    for name, method in methods.items():
        setattr(Expr, name, method)
