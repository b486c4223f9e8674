"""The accumulators and the loops of a reduction, whether it is scalar or in vectors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from onnxcc import symbolic
from onnxcc.base import dtypes
from onnxcc.base.dtypes import value_type
from onnxcc.compiler.ir.scalars import ScalarBuilder, primitive
from onnxcc.compiler.ir.syntax import Expression, call, template
from onnxcc.compiler.ir.vector_forms import template_for, vector_type
from onnxcc.loops import Scalar
from onnxcc.loops.scalar import Counter, identity_of
from onnxcc.symbolic import Dim

_RUN = 256  # a long float sum is made of sums of this many steps, so that it loses few digits
_LONG = 4096


class Accumulators:
    """One scalar, or with `copies` so many vectors."""

    def __init__(self, out: ScalarBuilder, node: Scalar, copies: int | None) -> None:
        self._out, self._node, self._copies = out, node, copies
        self.identity = out.scalar(identity_of(node.detail.op, node.dtype))
        kind = value_type(node.dtype)
        if copies:
            kind = vector_type(node.dtype) or ""
            self.identity = call("vsplat" if kind == "vf" else "visplat", self.identity)
        self.totals: list[Expression] = [
            out.declare(kind, "total", self.identity) for _ in range(copies or 1)
        ]

    def add(self, values: Sequence[Expression]) -> None:
        op, dtype = self._node.detail.op, self._node.dtype
        for total, value in zip(self.totals, values):
            if self._copies:
                self._out.assign(total, template(template_for(op, dtype) or "", total, value))
            else:
                self._out.assign(total, primitive(op, dtype, total, value))

    @contextmanager
    def _partial(self) -> Iterator[Accumulators]:
        inner = Accumulators(self._out, self._node, self._copies)
        yield inner
        self.add(inner.totals)

    def sweep(
        self, step: int, hoist: Callable[[], None], inner: Callable[[Accumulators, Dim, Dim], None]
    ) -> None:
        """Open all loops but the last, which `inner` builds from a start and for a length.

        That loop advances by `step`. `hoist` is called before each loop.
        """
        out, node = self._out, self._node
        inexact = node.detail.op == "add" and node.dtype in dtypes.FLOATS

        def is_long(extents: Sequence[Dim]) -> bool:
            return inexact and symbolic.bounds(symbolic.product(extents))[1] > _LONG * step

        def descend(totals: Accumulators, depth: int) -> None:
            variable, extent = node.detail.variables[depth], node.dims[depth]
            hoist()
            if depth + 1 < len(node.dims):
                with out.loop(variable, 0, extent):
                    if is_long(node.dims[depth:]):
                        with totals._partial() as part:
                            descend(part, depth + 1)
                    else:
                        descend(totals, depth + 1)
            elif is_long([extent]):
                start, run = Counter(extent, "run"), _RUN * step
                with out.loop(start, 0, extent, run, unroll=False), totals._partial() as part:
                    inner(part, start.expr, out.let(symbolic.minimum(extent - start.expr, run)))
            else:
                inner(totals, 0, extent)

        with out.unless_empty(node.dims):
            descend(self, 0)
