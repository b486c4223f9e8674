"""Tracks which sizes are known to be equal, and picks a representative for each class."""

from onnxcc import symbolic
from onnxcc.symbolic import Apply, Atom, Dim, Expr, Symbol


class Equalities:
    """A union-find over size expressions.

    Every table maps directly to a representative and is updated when an equality is added. So
    `canonical` needs one pass over each table, and cannot loop.
    """

    def __init__(self) -> None:
        self._symbols: dict[Atom, Dim] = {}  # replaced wherever they occur
        self._broadcasts: dict[Atom, Dim] = {}  # likewise
        self._expressions: dict[Dim, Dim] = {}  # replaced only as a whole
        self._equations: list[tuple[Dim, Dim]] = []  # from which the last two tables follow

    def canonical(self, dim: Dim) -> Dim:
        if not isinstance(dim, Expr):
            return dim
        if not self._symbols.keys().isdisjoint(symbolic.leaves(dim)):
            dim = symbolic.substitute(dim, self._symbols)
        if self._broadcasts:
            dim = symbolic.substitute(dim, self._broadcasts)
        return self._expressions.get(dim, dim)

    def replace(self, symbol: Atom, value: Dim) -> None:
        """Eliminate a symbol in favour of a number or of another symbol."""
        value = symbolic.substitute(value, self._symbols)
        if symbol in self._symbols or value == symbol.expr:
            return
        self._symbols[symbol] = value
        _redirect(self._symbols, symbol.expr, value)
        # An equation that names the symbol may now be trivial, or join two other groups.
        if any(symbol in symbolic.leaves(side) for pair in self._equations for side in pair):
            equations, self._equations = self._equations, []
            self._broadcasts, self._expressions = {}, {}
            for left, right in equations:
                self.equate(left, right)

    def equate(self, left: Dim, right: Dim) -> None:
        """Make the simpler expression the representative of both. The left one wins a tie."""
        kept, dropped = sorted(map(self.canonical, (left, right)), key=symbolic.weight)
        if kept == dropped or not isinstance(dropped, Expr):
            return
        self._equations.append((kept, dropped))
        atom = dropped.atom
        if isinstance(atom, Apply) and atom.op == "broadcast":
            self._broadcasts[atom] = kept
            for key, value in self._broadcasts.items():
                self._broadcasts[key] = symbolic.substitute(value, {atom: kept})
            self._expressions = {k: self.canonical(v) for k, v in self._expressions.items()}
        elif not isinstance(atom, Symbol):
            self._expressions[dropped] = kept
            _redirect(self._expressions, dropped, kept)


def _redirect[Key](table: dict[Key, Dim], old: Dim, new: Dim) -> None:
    table.update({key: new for key, value in table.items() if value == old})
