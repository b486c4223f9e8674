"""Makes Python's `//`, `%`, ordering and `repr` on an `Expr` stand for the rules and for `show`.

Those are built on `Expr`, so its own module cannot import them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxcc.symbolic.expr import Dim, Expr
from onnxcc.symbolic.rules import floor_div, modulo, not_negative
from onnxcc.symbolic.text import show


def _ordering(margin: Callable[[Expr, Dim], Dim]) -> Callable[[Expr, Dim], Any]:
    """The comparison that holds where `margin` is not negative."""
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
