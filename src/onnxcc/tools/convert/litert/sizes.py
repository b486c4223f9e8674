"""Data-dependent sizes, such as the count of detections.

Delegates need fixed shapes, so a tensor is padded to the upper bound of its size, and the true size
is computed beside it as a scalar. Only the model's outputs are cut to their true sizes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from onnxcc import symbolic
from onnxcc.base.errors import UnsupportedError
from onnxcc.base.limits import MAX_SIZE
from onnxcc.loops.scope import Size
from onnxcc.symbolic import Atom, Dim, Symbol
from onnxcc.tools.convert.litert import arrays
from onnxcc.tools.convert.litert.arithmetic import where
from onnxcc.tools.convert.litert.labeled import Label, Labeled, combined
from onnxcc.tools.convert.litert.network import MAX_ELEMENTS, Node

_MAX_PADDED_ELEMENTS = 1 << 26  # elements of one padded tensor; more would be no use on a phone


class Unbounded(UnsupportedError):
    """Some data-dependent sizes have no bound that is small enough to pad to."""

    def __init__(self, sizes: set[Size]) -> None:
        super().__init__("has a size that only a run can tell, and LiteRT needs a bound for it")
        self.sizes = sizes


class Sizes:
    """The current value of each size: a number, or a symbol that stands for a LiteRT scalar."""

    def __init__(self, capacities: Mapping[Size, int]) -> None:
        self._capacities = capacities
        self._known: dict[Atom, Dim] = {}
        self._values: dict[Atom, Labeled | UnsupportedError] = {}
        self._originals: dict[Atom, Size] = {}
        self._unchecked: dict[Atom, Dim] = {}

    def simplified(self, dim: Dim) -> Dim:
        return symbolic.substitute(dim, self._known) if self._known else dim

    def unchecked(self, condition: Dim) -> Dim:
        """A condition over symbols without ranges, so that it is not assumed to hold."""
        return symbolic.substitute(condition, self._unchecked)

    def capacity(self, dim: Dim) -> int:
        """The upper bound of a size. It is never 0, because LiteRT mishandles empty tensors."""
        return self.extents([dim])[0]

    def extents(self, shape: Sequence[Dim]) -> dict[Label, int]:
        dims = [self.simplified(dim) for dim in shape]
        bounds = [max(symbolic.bounds(dim)[1], 1) for dim in dims]
        leaves = [leaf for dim in dims for leaf in symbolic.leaves(dim) if leaf in self._values]
        most = MAX_ELEMENTS if self._capacities else _MAX_PADDED_ELEMENTS
        if leaves and math.prod(bounds) > most:
            for leaf in leaves:
                self.value(leaf)
            raise Unbounded({self._originals[leaf] for leaf in leaves})
        return dict(enumerate(map(int, bounds)))

    def value(self, symbol: Atom) -> Labeled:
        if isinstance(found := self._values[symbol], UnsupportedError):
            raise found
        return found

    def fail(self, size: Size, error: UnsupportedError) -> None:
        """Record an error, to be raised only if the size is used."""
        self._known.pop(size, None)
        self._values[size] = error

    @contextmanager
    def local(self) -> Iterator[None]:
        """Forget afterwards what a subgraph defines."""
        known, unchecked = dict(self._known), dict(self._unchecked)
        yield
        self._known, self._unchecked = known, unchecked

    def nodes(self) -> list[Node]:
        return [value.node for value in self._values.values() if isinstance(value, Labeled)]

    def is_defined(self, size: Size) -> bool:
        return size in self._known

    def define(
        self,
        size: Size,
        value: Labeled,
        bound: Dim | None = None,
        unless: tuple[Labeled, Labeled] | None = None,
    ) -> None:
        """Give a size a value of at most `bound`.

        Inside a branch, `unless` holds the branch's condition and the size's value if that is
        false.
        """
        limits = [self.simplified(dim) for dim in (bound, size.limit) if dim is not None]
        high = min([size.high, *(symbolic.bounds(limit)[1] for limit in limits)])
        if (number := value.node.number) is not None:
            high = int(number)
        if unless:
            high = max(high, symbolic.bounds(self._known[size])[1])
            value = combined(where, unless[0], value, unless[1])
        if (number := value.node.number) is not None:
            self._known[size] = int(number)
            return
        if self._capacities.get(size, high) < high:
            # An out-of-range gather stops the run, which is better than dropping elements.
            high = self._capacities[size]
            table = Labeled.iota(0, high + 1).node
            value = Labeled.plain(arrays.gather(table, 0, arrays.reshape(value.node, [1])))
        symbol = Symbol(size.name, min(size.low, high), int(high))
        self._known[size], self._values[symbol] = symbol.expr, value
        self._originals[symbol] = size
        if size.plan_time:  # A plan-time size's range already assumes the model's requirements.
            free = Symbol(size.name, -MAX_SIZE, MAX_SIZE)
            self._unchecked[size], self._values[free] = free.expr, value
