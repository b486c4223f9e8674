"""The C for reductions: plain, with a result in each lane, or across the lanes of a vector."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from onnxcc import symbolic
from onnxcc.base import dtypes
from onnxcc.emit import estimates, vectors
from onnxcc.emit import writer as writers
from onnxcc.emit.axes import Loop
from onnxcc.emit.ctext import value_type
from onnxcc.loops import Scalar
from onnxcc.loops.scalar import Counter, identity_of
from onnxcc.symbolic import Dim

if TYPE_CHECKING:
    from onnxcc.emit.vectors import Lanes
    from onnxcc.emit.writer import Writer

_RUN = 256  # a long float sum is made of sums of this many steps, so that it loses few digits
_LONG = 4096


def has_vector_form(node: Scalar) -> bool:
    return vectors.template_for(node.detail.op, node.dtype) is not None


class _Totals:
    """Accumulators for a reduction: one scalar, or some vectors."""

    def __init__(self, out: Writer, node: Scalar, copies: int | None) -> None:
        self._out, self._node, self._copies = out, node, copies
        self.identity = out.scalar(identity_of(node.detail.op, node.dtype))
        kind = value_type(node.dtype)
        if copies:
            kind = vectors.vector_type(node.dtype) or ""
            self.identity = f"{'vsplat' if kind == 'vf' else 'visplat'}({self.identity})"
        self.names = [out.assign(kind, self.identity, "total") for _ in range(copies or 1)]

    def add(self, values: Sequence[str]) -> None:
        op, dtype = self._node.detail.op, self._node.dtype
        for name, value in zip(self.names, values):
            if self._copies:
                text = (vectors.template_for(op, dtype) or "").format(name, value)
            else:
                text = writers.primitive_text(op, dtype, (name, value))
            self._out.line(f"{name} = {text};")

    @contextmanager
    def partial(self) -> Iterator[_Totals]:
        inner = _Totals(self._out, self._node, self._copies)
        yield inner
        self.add(inner.names)


Inner = Callable[[_Totals, Dim, Dim], None]


def _nest(
    out: Writer, node: Scalar, totals: _Totals, lanes: Lanes | None, step: int, inner: Inner
) -> None:
    """Open all loops but the last, which `inner` writes from a start and for a length."""
    body, loops = node.args[0], list(zip(node.detail.variables, node.dims))
    inexact = node.detail.op == "add" and node.dtype in dtypes.FLOATS

    def is_long(extents: Sequence[Dim]) -> bool:
        return inexact and symbolic.bounds(symbolic.product(extents))[1] > _LONG * step

    def descend(totals: _Totals, depth: int) -> None:
        variable, extent = loops[depth]
        out.hoist(body, lanes)
        if depth + 1 < len(loops):
            with out.loop(variable, 0, extent):
                if is_long(node.dims[depth:]):
                    with totals.partial() as part:
                        descend(part, depth + 1)
                else:
                    descend(totals, depth + 1)
        elif is_long([extent]):
            start = Counter(extent, "run")
            with out.loop(start, 0, extent, _RUN * step), totals.partial() as part:
                inner(part, start.expr, out.let(symbolic.minimum(extent - start.expr, _RUN * step)))
        else:
            inner(totals, 0, extent)

    with out.unless_empty(node.dims):
        descend(totals, 0)


def lanewise_reduction(out: Writer, node: Scalar, lanes: Lanes) -> list[str]:
    def inner(totals: _Totals, start: Dim, length: Dim) -> None:
        with out.loop(node.detail.variables[-1], start, start + length):
            totals.add(out.vectors.value(node.args[0], lanes))

    totals = _Totals(out, node, lanes.copies)
    _nest(out, node, totals, lanes, 1, inner)
    return totals.names


def scalar_reduction(out: Writer, node: Scalar) -> str:
    variable, body, width = node.detail.variables[-1], node.args[0], out.target.lanes

    def plain(totals: _Totals, start: Dim, length: Dim) -> None:
        with out.loop(variable, start, start + length):
            totals.add([out.scalar(body)])

    if not estimates.reduces_across_lanes(node, width):
        totals = _Totals(out, node, None)
        _nest(out, node, totals, None, 1, plain)
        return totals.names[0]

    kind = vectors.vector_type(node.dtype)
    copies = estimates.copies_for(body, Loop(variable, node.dims[-1]), width, latency_bound=True)

    def across(totals: _Totals, start: Dim, length: Dim) -> None:
        for lanes in out.vectors.sweep(variable, start, length, copies):
            values = out.vectors.value(body, lanes)
            if lanes.count:
                pick = "vselect" if kind == "vf" else "vpick"
                values = [
                    f"{pick}(viota() < (int32_t){lanes.count}, {values[0]}, {totals.identity})"
                ]
            totals.add(values)

    totals = _Totals(out, node, copies)
    _nest(out, node, totals, None, width * copies, across)
    for other in totals.names[1:]:
        totals.add([other])
    return out.assign(
        f"const {value_type(node.dtype)}", f"{kind}_{node.detail.op}({totals.names[0]})"
    )
