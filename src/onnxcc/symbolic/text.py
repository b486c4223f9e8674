"""Prints expressions as Python source that uses only `+ - * // % min max`."""

from collections.abc import Callable, Iterable

from onnxcc.symbolic.expr import Apply, Atom, Dim, Expr, Symbol, bounds


def polynomial_text(dim: Dim, factor_text: Callable[[Atom], str], space: str = "") -> str:
    """Write out the sum of products, positive terms first and the constant last."""
    if not isinstance(dim, Expr):
        return str(int(dim))
    terms, text, times = dim.terms, "", f"{space}*{space}"
    order = list(terms)
    if len(order) > 1:
        order.sort(key=lambda m: (terms[m] < 0, not m, [atom.serial for atom in m]))
    for monomial in order:
        factor = terms[monomial]
        parts = list(map(factor_text, monomial))
        if abs(factor) != 1 or not parts:
            parts.insert(0, str(abs(factor)))
        sign = "-" if factor < 0 else "+"
        text += f"{space}{sign}{space}" if text else sign.strip("+")
        text += times.join(parts)
    return text


def _operand(dim: Dim) -> str:
    return _factor(dim.atom) if isinstance(dim, Expr) and dim.atom else _grouped(dim)


def _grouped(dim: Dim) -> str:
    return show(dim) if isinstance(dim, int) else f"({show(dim)})"


def _factor(atom: Atom) -> str:
    loose = isinstance(atom, Apply) and atom.op in ("div", "mod")
    return f"({_atom(atom)})" if loose else _atom(atom)


def _atom(atom: Atom) -> str:
    if not isinstance(atom, Apply):
        return atom.name if isinstance(atom, Symbol) else "data"
    first = atom.args[0]
    match atom.op:
        case "div" | "mod":
            divisor = atom.args[1]
            below = _operand(divisor) if bounds(divisor)[0] > 0 else f"max(1,{show(divisor)})"
            return f"{_operand(first)}{'//' if atom.op == 'div' else '%'}{below}"
        case "not_negative":
            return f"min(1,max(0,{show(first + 1)}))"
        case "zero":
            return f"max(0,min({show(1 - first)},{show(first + 1)}))"
        case "select":
            return _grouped(first * atom.args[1] + (1 - first) * atom.args[2])
    listed = ",".join(map(show, atom.args))
    if atom.op == "broadcast":
        return f"max({listed})" + ("" if atom.low > 0 else f"*min(1,{listed})")
    return f"{atom.op}({listed})"


def show(dim: Dim) -> str:
    """For example `2*((height+31)//32)`."""
    if isinstance(dim, Expr):
        offset = dim.terms.get((), 0)
        rest = dim - offset
        if isinstance(rest, Expr) and (atom := rest.atom):
            return _atom(atom) + (f"{offset:+}" if offset else "")
    return polynomial_text(dim, _factor)


def show_shape(shape: Iterable[Dim]) -> str:
    return f"[{', '.join(map(show, shape))}]"
