"""Indented C text with scoped names, and the C for indices and scalar expressions."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from onnxcc import symbolic
from onnxcc.base import dtypes
from onnxcc.base.dtypes import DType, computed_as
from onnxcc.emit import reductions
from onnxcc.emit.buffers import Buffer
from onnxcc.emit.ctext import literal, table, value_type
from onnxcc.emit.vectors import Lanes, VectorWriter
from onnxcc.loops import Scalar
from onnxcc.loops.primitives import PRIMITIVES
from onnxcc.loops.rewrite import children
from onnxcc.loops.scalar import Opaque
from onnxcc.loops.scope import Size
from onnxcc.symbolic import Apply, Atom, Dim, Expr, Symbol
from onnxcc.target import Target

_PACKED = (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.INT4, dtypes.UINT4)  # stored unlike their values


class Writer:
    """Subclasses say how buffers and sizes are reached."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lines: list[str] = []
        self.names: ChainMap[Hashable, Any] = ChainMap()  # what the open blocks have computed
        self.vectors = VectorWriter(self)
        self._count = 0

    def base(self, buffer: Buffer, write: bool = False) -> str:
        """A typed pointer to the buffer's first element."""
        raise NotImplementedError

    def size(self, atom: Atom) -> str | None:
        """The C for an atom that depends on sizes alone, or None to have it written out."""
        raise NotImplementedError

    def line(self, text: str) -> None:
        self.lines.append("    " * len(self.names.maps) + text)

    def fresh(self, prefix: str) -> str:
        assert prefix not in ("p", "s"), "a function numbers its pointers and sizes so"
        self._count += 1
        return f"{prefix}{self._count}"

    def assign(self, kind: str, text: str, prefix: str = "t") -> str:
        name = self.fresh(prefix)
        self.line(f"{kind} {name} = {text};")
        return name

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents
        self.line("}")

    @contextmanager
    def loop(self, variable: Atom, start: Dim, end: Dim, step: int = 1) -> Iterator[None]:
        first, last = self.dim(start), self.dim(end)
        name = self.fresh(variable.name if isinstance(variable, Symbol) else "i")
        if not last.isalnum():
            last = self.assign("const int64_t", last, "end")
        advance = f"{name}++" if step == 1 else f"{name} += {step}"
        with self.block(f"for (int64_t {name} = {first}; {name} < {last}; {advance})"):
            self.names[variable] = name
            yield

    def let(self, value: Dim, name: str = "n") -> Dim:
        """Compute an integer here, once, and return a symbol for it."""
        if not isinstance(value, Expr) or isinstance(value.atom, Symbol):
            return value
        low, high = symbolic.bounds(value)
        if low < 0 and symbolic.proved(value >= 0):
            low = 0
        symbol = Symbol(name, low, high if isinstance(high, int) else None, symbolic.nominal(value))
        self.names[symbol] = self.assign("const int64_t", self.dim(value), name)
        return symbol.expr

    def pointer(self, buffer: Buffer, address: Dim = 0, write: bool = False) -> str:
        base = self.base(buffer, write)
        if address == 0:
            return base
        offset = self.dim(address)
        return f"{base} + {offset if offset.isalnum() else f'({offset})'}"

    def dim(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return literal(dim, dtypes.INT64)
        return symbolic.polynomial_text(dim, self._atom, " ")

    def _atom(self, atom: Atom) -> str:
        if atom in self.names:
            return str(self.names[atom])
        if isinstance(atom, Opaque):
            return f"(int64_t){self.scalar(atom.value)}"
        given = all(isinstance(leaf, Size) and leaf not in self.names for leaf in atom.leaves)
        if given and (text := self.size(atom)):
            return text
        assert isinstance(atom, Apply), f"{atom.expr} is used outside its loop"
        args = [self.dim(arg) for arg in atom.args]
        match atom.op:
            case "div" | "mod":
                name = "quotient" if atom.op == "div" else "modulo"
                return f"{'' if self.is_plain(atom) else 'floor_'}{name}({args[0]}, {args[1]})"
            case "not_negative" | "zero":
                return f"(int64_t)({args[0]} {'==' if atom.op == 'zero' else '>='} 0)"
            case "select":
                return f"(int64_t)(({args[0]}) != 0 ? {args[1]} : {args[2]})"
        function = "either" if atom.op == "broadcast" else f"{atom.op}64"
        return "".join(f"{function}({arg}, " for arg in args[:-1]) + args[-1] + ")" * len(args[1:])

    def is_plain(self, division: Apply) -> bool:
        """Whether a division has no negative dividend and no zero divisor to allow for."""
        return symbolic.proved(division.args[0] >= 0) and symbolic.proved(division.args[1] > 0)

    @contextmanager
    def unless_empty(self, extents: Sequence[Dim]) -> Iterator[None]:
        """Skip the code inside if an extent is zero: what it hoists may not be there to read."""
        doubtful = [
            extent
            for extent in dict.fromkeys(extents)
            if ("filled", extent) not in self.names and not symbolic.proved(extent > 0)
        ]
        tests = " && ".join(f"{self.dim(extent)} > 0" for extent in doubtful)
        with self.block(f"if ({tests})") if doubtful else nullcontext():
            self.names.update((("filled", extent), "") for extent in doubtful)
            yield

    def is_bound(self, leaves: frozenset[Atom]) -> bool:
        return all(isinstance(leaf, Size | Opaque) or leaf in self.names for leaf in leaves)

    def hoist(self, node: Scalar, lanes: Lanes | None = None) -> None:
        """Compute here every part of an expression whose variables already have values."""
        seen, pending = set(), [node]
        while pending:
            if (part := pending.pop()) in seen or part.op == "const":
                continue
            seen.add(part)
            if self.is_bound(part.leaves):
                if lanes and lanes.variable in part.leaves:
                    if self.vectors.can_hold(part):
                        self.vectors.value(part, lanes)
                elif part.op != "index":
                    self.scalar(part)
                continue
            for dim in part.dims:
                self.hoist_index(dim, lanes)
            if part.op != "guard":
                pending.extend(children(part))

    def hoist_index(self, dim: Dim, lanes: Lanes | None = None) -> None:
        for atom in dim.atoms() if isinstance(dim, Expr) else ():
            if not isinstance(atom, Apply) or atom in self.names:
                continue
            if all(isinstance(leaf, Size) for leaf in atom.leaves):
                continue
            if self.is_bound(atom.leaves) and not (lanes and lanes.variable in atom.leaves):
                self.names[atom] = self.assign("const int64_t", self._atom(atom), "n")
            else:
                for arg in atom.args:
                    self.hoist_index(arg, lanes)

    def scalar(self, node: Scalar) -> str:
        """Emit what an expression needs, and return a name or literal for its value."""
        if node.op == "const":
            return literal(node.detail, node.dtype)
        if node not in self.names:
            self.names[node] = self._compute(node)
        return str(self.names[node])

    def _compute(self, node: Scalar) -> str:
        kind = value_type(node.dtype)
        match node.op:
            case "local":
                return str(self.names[node.detail])
            case "reduce":
                return reductions.scalar_reduction(self, node)
            case "guard":
                condition, name = self.dim(node.dims[0]), self.assign(kind, "0")
                for header, arm in zip((f"if (({condition}) != 0)", "else"), node.args):
                    with self.block(header):
                        self.line(f"{name} = {self.scalar(arm)};")
                return name
            case "index":
                text = f"({kind})({self.dim(node.dims[0])})"
            case "read":
                text = f"{self.base(node.detail)}[{self.dim(node.dims[0])}]"
                text = f"{node.dtype}_of({text})" if node.dtype in _PACKED else text
                text += " != 0" * (node.dtype == dtypes.BOOL)
            case _:
                text = self.operation(node, [self.scalar(arg) for arg in node.args])
        return self.assign(f"const {kind}", text)

    def operation(self, node: Scalar, args: Sequence[str]) -> str:
        source = node.args[0].dtype
        match node.op:
            case "select":
                return f"{args[0]} ? {args[1]} : {args[2]}"
            case "lookup":
                return f"({value_type(node.dtype)}){table(node.detail)}[(uint8_t){args[0]}]"
            case "cast":
                return _cast(args[0], source, node.dtype)
            case "bitcast":
                bits = f"{source}_bits({args[0]})" if source in dtypes.FLOATS else args[0]
                target = (
                    f"{node.dtype}_of"
                    if node.dtype in dtypes.FLOATS
                    else f"({value_type(node.dtype)})"
                )
                return f"{target}((uint{8 * source.itemsize}_t){bits})"
        return primitive_text(node.op, source, args)

    def store(self, buffer: Buffer, address: Dim, value: Scalar) -> None:
        text = self.scalar(value)
        text = f"{buffer.dtype}_bits({text})" if buffer.dtype in _PACKED else text
        self.line(f"{self.base(buffer, write=True)}[{self.dim(address)}] = {text};")


def primitive_text(op: str, dtype: DType, args: Sequence[str]) -> str:
    primitive, bits = PRIMITIVES[op], 8 * dtype.itemsize
    if dtype in dtypes.FLOATS:
        template = primitive.real
    else:
        template = (dtype not in dtypes.SIGNED and primitive.unsigned) or primitive.integer
    assert template is not None
    suffix = "f" * (computed_as(dtype) == dtypes.FLOAT32)
    return template.format(
        *args, f=suffix, T=value_type(dtype), U=f"uint{max(bits, 32)}_t", bits=bits
    )


def _cast(text: str, source: DType, target: DType) -> str:
    if target == dtypes.BOOL:
        return f"{text} != 0"
    if source in dtypes.FLOATS and target in dtypes.INTEGERS:
        wide = {dtypes.UINT64: "uint64", dtypes.INT64: "int64", dtypes.UINT32: "int64"}
        text = f"to_{wide.get(target, 'int32')}({text})"
    text = f"({value_type(target)}){text}"
    return f"{target}_of({target}_bits({text}))" if target in _PACKED else text
