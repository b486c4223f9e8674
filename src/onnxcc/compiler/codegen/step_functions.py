"""Builds the function of each step. Equal layers are recognised first, and built once."""

from collections.abc import Hashable

from onnxcc import symbolic
from onnxcc.compiler.ir.buffers import Buffer, Space, Store
from onnxcc.compiler.ir.builder import Library
from onnxcc.compiler.ir.nests import build_nest, is_worth_prefetching
from onnxcc.compiler.ir.routines import build_routine
from onnxcc.compiler.ir.step_builder import StepBuilder, StepFunction
from onnxcc.compiler.ir.syntax import INDEX, NULL, listed
from onnxcc.compiler.schedule import (
    BandedCalls,
    CacheUpdate,
    Call,
    KernelCall,
    LoopNest,
    RoutineCall,
    Slide,
)
from onnxcc.loops import Scalar
from onnxcc.loops.scalar import Counter, Opaque
from onnxcc.symbolic import Apply, Atom, Dim, Expr


class StepFunctions:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._built: dict[Hashable, StepFunction] = {}

    def of(self, call: Call, threads: Dim) -> StepFunction:
        if (key := (_Structure(self._library, call).key(), threads)) not in self._built:
            out = StepBuilder(self._library, call.buffers, call.written, call.private, threads)
            match body := call.body:
                case LoopNest(loops, store):
                    build_nest(out, loops, store, whole=True)
                case CacheUpdate(past, whole, new_rows):
                    with out.when(out.base(past).ne(out.base(whole.store.buffer))):
                        build_nest(out, *whole, whole=True)
                    with out.otherwise(), out.when(out.begin.eq(0).both(out.end > 0)):
                        build_nest(out, *new_rows)
                case KernelCall(kernel, shape, views, epilogue, workspace):
                    with out.unless_empty(shape):
                        kernel.build(out, views, epilogue, workspace)
                case RoutineCall():
                    build_routine(out, *body)
                case Slide(buffer, gone, kept):
                    count = out.dim(kept * buffer.dtype.itemsize).cast("size_t")
                    out.call("move_down", out.base(buffer), out.pointer(buffer, gone), count)
                case BandedCalls():
                    self._banded(out, body)
            self._built[key] = out.finish("part")
        return self._built[key]

    def _banded(self, out: StepBuilder, body: BandedCalls) -> None:
        """Each unit of work is one band, for which it does all the work of the inner calls."""
        grid, inner = body.grid, [self.of(call, 1) for call in body.calls]
        cycles = sum(each.work.cycles * symbolic.nominal(each.work.units) for each in inner)
        matrices = [whole.length for _, whole in grid.matrices]
        with out.units((*matrices, symbolic.ceil_div(grid.height, grid.most)), cycles) as unit:
            for (size, whole), place in zip(grid.matrices, unit):
                out.bind(size, out.dim(whole.start + place))
            out.bind(grid.first, out.dim(first := unit[-1] * grid.most))
            out.bind(grid.rows, out.dim(symbolic.minimum(grid.height - first, grid.most)))
            for call, (function, sizes, work) in zip(body.calls, inner):
                pointers = (out.base(buffer).cast("void *") for buffer in call.buffers)
                given = listed(f"const {INDEX}[]", *map(out.dim, sizes)) if sizes else NULL
                out.call(
                    function,
                    listed("void *const[]", *pointers),
                    given,
                    0,
                    out.dim(work.units),
                    out.scratch,
                )


class _Structure:
    """All of a call that its function depends on, with buffers and counters numbered in turn."""

    def __init__(self, library: Library, call: Call) -> None:
        self._library, self._call = library, call
        self._numbers: dict[Atom | Buffer | Scalar, int] = {
            b: k for k, b in enumerate(call.buffers)
        }

    def key(self) -> Hashable:
        call, target = self._call, self._library.target
        kinds = (
            (b.dtype, b.space is Space.SCRATCH, is_worth_prefetching(b, target))
            for b in call.buffers
        )
        return self._body(call), tuple(kinds), tuple(call.private.values())

    def _body(self, call: Call) -> Hashable:
        match call.body:
            case LoopNest() as nest:
                return self._nest(nest)
            case CacheUpdate(past, whole, new_rows):
                return self._number(past), self._nest(whole), self._nest(new_rows)
            case KernelCall(kernel, _, views, epilogue, workspace):
                places = tuple((self._number(v.buffer), v.offset, v.strides) for v in views)
                index = tuple(map(self._dim, epilogue.index))
                return kernel, places, index, self._store(epilogue.store), tuple(workspace)
            case BandedCalls(grid, calls):
                return grid, *((self._body(c), *map(self._number, c.buffers)) for c in calls)
        return call

    def _nest(self, nest: LoopNest) -> Hashable:
        return tuple((self._atom(v), extent) for v, extent in nest.loops), self._store(nest.store)

    def _number(self, thing: Atom | Buffer | Scalar) -> int:
        return self._numbers.setdefault(thing, len(self._numbers))

    def _store(self, store: Store) -> Hashable:
        return self._number(store.buffer), self._dim(store.address), self._scalar(store.value)

    def _scalar(self, node: Scalar) -> Hashable:
        if node.op == "const":
            return node
        if node in self._numbers:
            return self._numbers[node]
        self._number(node)
        detail = self._number(node.detail) if node.op == "read" else node.detail
        if node.op == "reduce":
            detail = node.detail.op, *map(self._atom, node.detail.variables)
        return (
            node.op,
            node.dtype,
            detail,
            *map(self._dim, node.dims),
            *map(self._scalar, node.args),
        )

    def _dim(self, dim: Dim) -> Hashable:
        if not isinstance(dim, Expr):
            return dim
        return tuple((factor, *map(self._atom, monomial)) for monomial, factor in dim.terms.items())

    def _atom(self, atom: Atom) -> Hashable:
        if isinstance(atom, Apply):
            return atom.op, *map(self._dim, atom.args)
        if isinstance(atom, Opaque):
            return atom.low, atom.high, self._scalar(atom.value)
        return (self._number(atom), atom.limit) if isinstance(atom, Counter) else atom
