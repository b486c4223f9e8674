"""The vectoriser: computes an expression at several consecutive values of a loop variable."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.base import dtypes
from onnxcc.base.dtypes import BOOL, FLOAT32, INT32, DType, value_type
from onnxcc.compiler.ir import loop_costs
from onnxcc.compiler.ir.buffers import Buffer
from onnxcc.compiler.ir.loop_transforms import Loop
from onnxcc.compiler.ir.reductions import Accumulators
from onnxcc.compiler.ir.scalars import ScalarBuilder
from onnxcc.compiler.ir.syntax import (
    Expression,
    Operand,
    Variable,
    call,
    listed,
    string,
    template,
)
from onnxcc.compiler.ir.vector_forms import (
    HALVES,
    NARROW,
    gather_index,
    is_vectorisable,
    known_stride,
    ramp_of,
    stride_along,
    template_for,
    vector_type,
)
from onnxcc.loops import Scalar
from onnxcc.loops.scalar import Opaque
from onnxcc.loops.scope import Size
from onnxcc.symbolic import Apply, Atom, Dim, Expr


class Lanes(NamedTuple):
    """`copies` whole vectors along `variable`, or one with only `used` lanes in use."""

    variable: Atom
    copies: int = 1
    used: Expression | None = None


class VectorBuilder(ScalarBuilder):
    def sweep(self, variable: Atom, start: Dim, length: Dim, copies: int) -> Iterator[Lanes]:
        """Yield inside a loop over whole vectors, and again for what is left over."""
        width = self.target.lanes
        done: Dim = 0
        for count in dict.fromkeys((copies, 1)):
            reach = length - length % (width * count)
            if reach != done:
                with self.loop(variable, start + done, reach - done, width * count, unroll=False):
                    yield Lanes(variable, count)
            done = reach
        if (rest := length % width) != 0:
            left = self.dim(self.let(rest), literal=True)
            with self.when(left) if isinstance(rest, Expr) else self.block():
                self.bind(variable, self.dim(start + done), "i")
                yield Lanes(variable, 1, left)

    def hoist(self, node: Scalar, lanes: Lanes | None = None) -> None:
        """Loop-invariant code motion: compute each part whose variables already have values."""
        seen, pending = set(), [node]
        while pending:
            if (part := pending.pop()) in seen or part.op == "const":
                continue
            seen.add(part)
            if self._is_bound(part.leaves):
                if lanes and lanes.variable in part.leaves:
                    if vector_type(part.dtype):
                        self.vectors(part, lanes)
                elif part.op != "index":
                    self.scalar(part)
                continue
            for dim in part.dims:
                self.hoist_index(dim, lanes)
            if part.op != "guard":
                pending.extend(part.children)

    def hoist_index(self, dim: Dim, lanes: Lanes | None = None) -> None:
        for atom in dim.atoms() if isinstance(dim, Expr) else ():
            if not isinstance(atom, Apply) or atom in self.known:
                continue
            if all(isinstance(leaf, Size) for leaf in atom.leaves):
                continue
            if self._is_bound(atom.leaves) and not (lanes and lanes.variable in atom.leaves):
                self.bind(atom, self.atom(atom))
            else:
                for arg in atom.args:
                    self.hoist_index(arg, lanes)

    def _is_bound(self, leaves: frozenset[Atom]) -> bool:
        return all(isinstance(leaf, Size | Opaque) or leaf in self.known for leaf in leaves)

    def vectors(self, node: Scalar, lanes: Lanes) -> list[Expression]:
        """Compute an expression, and return its vector for each copy."""
        if lanes.variable not in node.leaves:
            value = -self.scalar(node) if node.dtype == BOOL else self.scalar(node)
            splat = "vsplat" if vector_type(node.dtype) == "vf" else "visplat"
            return [call(splat, value)] * lanes.copies
        if (node, lanes) not in self.known:
            strided = node.op == "read" and stride_along(node.dims[0], lanes.variable) != 1
            whole = is_vectorisable(node, lanes.variable) and not (strided and lanes.used)
            values = self._vectorised(node, lanes) if whole else self._by_lane(node, lanes)
            self.known[node, lanes] = values
        found: list[Expression] = self.known[node, lanes]
        return found

    def _declare(self, node: Scalar, values: list[Expression]) -> list[Expression]:
        return [self.declare(vector_type(node.dtype) or "", "v", value) for value in values]

    def _zeros(self, node: Scalar, lanes: Lanes) -> list[Expression]:
        return self._declare(node, [listed(vector_type(node.dtype) or "", 0)] * lanes.copies)

    def _vectorised(self, node: Scalar, lanes: Lanes) -> list[Expression]:
        if node.op == "reduce":
            return self._reduce_each_lane(node, lanes)
        if node.op == "guard":
            return self._guarded(node, lanes)
        if node.op == "read":
            return self._declare(node, [self._read(node, lanes, k) for k in range(lanes.copies)])
        if (ramp := ramp_of(node)) is not None:
            stride = known_stride(ramp, lanes.variable)
            steps = call("viota").cast("vu") * self.dim(stride).cast("uint32_t")
            firsts = (self.dim(ramp + stride * k * self.target.lanes) for k in range(lanes.copies))
            ramps = ((steps + first.cast("uint32_t")).cast("vi") for first in firsts)
            return self._declare(node, [_convert(each, INT32, node.dtype) for each in ramps])
        first, source = node.args[0], node.args[0].dtype
        if node.op == "cast" and (first.op, source, node.dtype) == ("round", FLOAT32, INT32):
            exact = self.vectors(first.args[0], lanes)
            return self._declare(node, [call("vnearest", x) for x in exact])
        operands = list(zip(*(self.vectors(arg, lanes) for arg in node.args)))
        if node.op == "lookup":
            found = (call("vlookup", string(node.detail), x) for (x,) in operands)
            return self._declare(node, [_convert(x, INT32, node.dtype) for x in found])
        if node.op == "cast":
            return self._declare(node, [_convert(x, source, node.dtype) for (x,) in operands])
        if node.op == "select":
            return self._declare(node, [_select(node.dtype, *args) for args in operands])
        text = template_for(node.op, source) or ""
        if node.op in ("min", "max") and source in dtypes.FLOATS:
            for k, arg in enumerate(node.args):
                if arg.op == "const" and arg.detail == arg.detail:
                    text = f"${'vabove' if node.op == 'max' else 'vbelow'}({{{k}}}, {{{1 - k}}})"
        return self._declare(node, [template(text, *args) for args in operands])

    def _place(self, buffer: Buffer, address: Dim, stride: Dim, copy: int) -> Expression:
        step = stride * copy * self.target.lanes
        return self.pointer(buffer, address) + (self.dim(step, literal=True) if copy else 0)

    def _read(self, node: Scalar, lanes: Lanes, copy: int) -> Expression:
        buffer, (address,) = node.detail, node.dims
        if index := gather_index(node, lanes.variable):
            places = self.vectors(index.value, lanes)[copy]
            return call("vfetch", self.pointer(buffer, address - index.expr), places)
        stride = known_stride(address, lanes.variable)
        place = self._place(buffer, address, stride, copy)
        if node.dtype in HALVES and stride != 1:
            halves = call("vgather_halves", place, self.dim(stride, literal=True))
            return call(f"vfrom_{node.dtype}", halves)
        if node.dtype != FLOAT32:
            raw = self.declare(_memory_type(node.dtype), "v", listed(_memory_type(node.dtype), 0))
            self.call("memcpy", raw.address(), place, self._bytes(node.dtype, lanes))
            source = node.dtype if node.dtype in HALVES else raw.kind[1:]
            wide = raw if node.dtype == INT32 else call(f"vfrom_{source}", raw)
            return wide.ne(0) if node.dtype == BOOL else wide
        if stride != 1:
            return call("vgather", place, self.dim(stride, literal=True))
        return call("vload_some", place, lanes.used) if lanes.used else call("vload", place)

    def _bytes(self, dtype: DType, lanes: Lanes) -> Operand:
        return (lanes.used.cast("size_t") if lanes.used else self.target.lanes) * dtype.itemsize

    def _guarded(self, node: Scalar, lanes: Lanes) -> list[Expression]:
        """A condition that varies is tested at both ends, and else lane by lane."""
        condition, results = node.dims[0], self._zeros(node, lanes)
        test = self.dim(condition).ne(0)
        uniform = lanes.variable not in symbolic.leaves(condition)
        if not uniform:
            last = self.declare("int", "t")
            with self.block():
                self._shift(lanes, (lanes.used or self.target.lanes * lanes.copies) - 1)
                self.assign(last, self.dim(condition).ne(0))
            test = test.both(last)
        with self.when(test):
            for result, value in zip(results, self.vectors(node.args[0], lanes)):
                self.assign(result, value)
        with self.otherwise():
            values = self.vectors(node.args[1], lanes) if uniform else self._by_lane(node, lanes)
            for result, value in zip(results, values):
                self.assign(result, value)
        return results

    def _shift(self, lanes: Lanes, offset: Operand) -> None:
        """Inside the open block, move the variable on. Nothing cached as a scalar depends on it."""
        self.bind(lanes.variable, self.known[lanes.variable] + offset, "i")

    @contextmanager
    def _each_lane(self, lanes: Lanes, copy: int, unroll: bool = False) -> Iterator[Variable]:
        width = self.target.lanes
        with self.range("lane", 0, lanes.used or width, unroll=unroll or None) as lane:
            self._shift(lanes, lane + copy * width)
            yield lane

    def _lend(self, node: Scalar, lanes: Lanes, element: Expression) -> None:
        """Inside `_each_lane`, take a node's scalar value from a lane of its vector."""
        if lanes.variable in node.leaves:
            self.known[node] = element & 1 if node.dtype == BOOL else element

    def _by_lane(self, node: Scalar, lanes: Lanes) -> list[Expression]:
        """For a node without a vector form. It may still take its operands from vectors."""
        results = self._zeros(node, lanes)
        lends = node.args and not node.dims and all(vector_type(a.dtype) for a in node.args)
        operands = [self.vectors(arg, lanes) for arg in node.args] if lends else []
        cheap = not (lanes.used or operands) and node.op != "guard" and node.weight < 8
        for copy, result in enumerate(results):
            with self._each_lane(lanes, copy, unroll=cheap) as lane:
                for arg, vectors in zip(node.args, operands):
                    self._lend(arg, lanes, vectors[copy][lane])
                value = self.scalar(node)
                self.assign(result[lane], -value if node.dtype == BOOL else value)
        return results

    def store_vectors(self, buffer: Buffer, address: Dim, value: Scalar, lanes: Lanes) -> None:
        dtype, stride = buffer.dtype, stride_along(address, lanes.variable)
        halves = dtype in HALVES and stride == 1
        if halves and value.op == "cast" and value.args[0].dtype == FLOAT32:
            value = value.args[0]  # storing rounds it
        if dtype in NARROW and stride == 1 and value.op == "cast" and value.args[0].dtype == INT32:
            value = value.args[0]  # storing wraps it
        for copy, vector in enumerate(self.vectors(value, lanes)):
            place = self._place(buffer, address, 0 if stride is None else stride, copy)
            if dtype == FLOAT32 and stride == 1 and lanes.used:
                self.call("vstore_some", place, vector, lanes.used)
            elif dtype == FLOAT32 and stride == 1:
                self.call("vstore", place, vector)
            elif dtype == FLOAT32 and stride is not None and not lanes.used:
                self.call("vscatter", place, vector, self.dim(stride, literal=True))
            elif halves or (stride == 1 and vector_type(dtype) == "vi"):
                kind, vector = _memory_type(dtype), vector & 1 if dtype == BOOL else vector
                narrow = f"v{dtype}" if halves else f"vto_{kind[1:]}"
                raw = self.declare(kind, "v", vector if dtype == INT32 else call(narrow, vector))
                self.call("memcpy", place, raw.address(), self._bytes(dtype, lanes))
            else:
                with self._each_lane(lanes, copy) as lane:
                    self._lend(value, lanes, vector[lane])
                    self.store(buffer, address, value)

    def _reduce_each_lane(self, node: Scalar, lanes: Lanes) -> list[Expression]:
        def inner(totals: Accumulators, start: Dim, length: Dim) -> None:
            with self.loop(node.detail.variables[-1], start, length, unroll=False):
                totals.add(self.vectors(node.args[0], lanes))

        totals = Accumulators(self, node, lanes.copies)
        totals.sweep(1, lambda: self.hoist(node.args[0], lanes), inner)
        return totals.totals

    def reduction(self, node: Scalar) -> Expression:
        """One result, by a scalar loop or across the lanes of vectors."""
        variable, body, width = node.detail.variables[-1], node.args[0], self.target.lanes

        def plain(totals: Accumulators, start: Dim, length: Dim) -> None:
            with self.loop(variable, start, length):
                totals.add([self.scalar(body)])

        if not loop_costs.reduces_across_lanes(node, width):
            totals = Accumulators(self, node, None)
            totals.sweep(1, lambda: self.hoist(body), plain)
            return totals.totals[0]

        def across(totals: Accumulators, start: Dim, length: Dim) -> None:
            for lanes in self.sweep(variable, start, length, copies):
                values = self.vectors(body, lanes)
                if lanes.used:
                    used = call("viota") < lanes.used.cast("int32_t")
                    values = [_select(node.dtype, used, values[0], totals.identity)]
                totals.add(values)

        copies = loop_costs.unroll_factor(body, Loop(variable, node.dims[-1]), self.target, True)
        totals = Accumulators(self, node, copies)
        totals.sweep(width * copies, lambda: self.hoist(body), across)
        for other in totals.totals[1:]:
            totals.add([other])
        result = call(f"{vector_type(node.dtype)}_{node.detail.op}", totals.totals[0])
        return self.declare(value_type(node.dtype), "t", result)


def _select(dtype: DType, *args: Expression) -> Expression:
    return call("vselect" if dtype in dtypes.FLOATS else "vpick", *args)


def _memory_type(dtype: DType) -> str:
    return "vuint16" if dtype in HALVES else {INT32: "vi", BOOL: "vuint8"}.get(dtype, f"v{dtype}")


def _convert(vector: Expression, source: DType, target: DType) -> Expression:
    if target == BOOL:
        return vector.ne(0)
    if source == BOOL:
        vector &= 1
    if vector_type(source) != vector_type(target):
        vector = call("vreal" if target in dtypes.FLOATS else "vtruncate", vector)
    if target in dtypes.NARROW_FLOATS:
        return call(f"vround_{target}", vector)
    if target not in NARROW:
        return vector
    spare = 32 - 8 * target.itemsize
    if target.kind == "i":
        return (vector.cast("vu") << spare).cast("vi") >> spare
    return vector & ((1 << (32 - spare)) - 1)
