"""The C for an expression at several consecutive values of one loop variable at once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnxcc import symbolic
from onnxcc.base import dtypes
from onnxcc.base.dtypes import BOOL, FLOAT32, INT32, DType
from onnxcc.emit import reductions
from onnxcc.emit.buffers import Buffer
from onnxcc.emit.ctext import table
from onnxcc.loops import Scalar
from onnxcc.loops.primitives import PRIMITIVES
from onnxcc.loops.scalar import Opaque
from onnxcc.symbolic import Apply, Atom, Dim, Expr

if TYPE_CHECKING:
    from onnxcc.emit.writer import Writer

_NARROW = (dtypes.INT8, dtypes.UINT8, dtypes.INT16, dtypes.UINT16)


@dataclass(frozen=True)
class Lanes:
    """`copies` whole vectors along `variable`, or one with only `count` lanes in use."""

    variable: Atom
    copies: int = 1
    count: str | None = None


def vector_type(dtype: DType) -> str | None:
    """Narrow integers ride in 32-bit lanes, and bools as lanes of all ones or all zeros."""
    if dtypes.computed_as(dtype) == FLOAT32:
        return "vf"
    return "vi" if dtype in (BOOL, INT32, *_NARROW) else None


def stride_along(dim: Dim, variable: Atom) -> Dim | None:
    line = symbolic.split_linear(dim, variable)
    return None if line is None else line[0]


def known_stride(dim: Dim, variable: Atom) -> Dim:
    stride = stride_along(dim, variable)
    assert stride is not None
    return stride


def _is_interval(condition: Dim, variable: Atom) -> bool:
    """Whether a condition that holds at two values of the variable holds between them."""
    if not isinstance(condition, Expr) or variable not in symbolic.leaves(condition):
        return True

    def convex(atom: Atom) -> bool:
        if variable not in atom.leaves:
            return True
        if isinstance(atom, Apply) and atom.op == "min":
            return all(_is_interval(arg, variable) for arg in atom.args)
        linear = isinstance(atom, Apply) and stride_along(atom.args[0], variable) is not None
        return linear and isinstance(atom, Apply) and atom.op == "not_negative"

    return list(condition.terms.values()) == [1] and all(map(convex, condition.atoms()))


def lookup(read: Scalar, variable: Atom) -> Opaque | None:
    """The 32-bit index from data by which alone a read of floats moves along a variable."""
    address = read.dims[0]
    moving = [a for a in symbolic.leaves(address) if isinstance(a, Opaque) and variable in a.leaves]
    if len(moving) != 1 or (read.dtype, moving[0].value.dtype) != (FLOAT32, INT32):
        return None
    return None if variable in symbolic.leaves(address - moving[0].expr) else moving[0]


def is_native(node: Scalar, variable: Atom) -> bool:
    """Whether a node that varies has a vector form, rather than being worked out lane by lane."""
    kind = vector_type(node.dtype)
    if kind is None:
        return False
    if node.op == "read":
        if lookup(node, variable):
            return True
        stride = stride_along(node.dims[0], variable)
        return stride is not None and (node.dtype == FLOAT32 or (stride == 1 and kind == "vi"))
    if (ramp := _ramp(node)) is not None:
        return stride_along(ramp, variable) is not None
    if not all(vector_type(arg.dtype) for arg in node.args):
        return False
    match node.op:
        case "guard":
            return _is_interval(node.dims[0], variable)
        case "reduce":
            varies = any(variable in symbolic.leaves(extent) for extent in node.dims)
            return not varies and reductions.has_vector_form(node)
        case "select" | "lookup":
            return True
        case "cast":
            return node.dtype == FLOAT32 or kind == "vi"
        case op if op in PRIMITIVES:
            return template_for(op, node.args[0].dtype) is not None
    return False


def template_for(op: str, dtype: DType) -> str | None:
    primitive = PRIMITIVES[op]
    if dtype in dtypes.FLOATS:
        return primitive.vector if vector_type(dtype) else None
    exact = op in ("and", "or", "xor", "eq") or (dtype != BOOL and op not in ("add", "sub", "mul"))
    return primitive.vector_integer if dtype == INT32 or (exact and vector_type(dtype)) else None


def _ramp(node: Scalar) -> Dim | None:
    """The index that a node turns into a number, if 32 bits hold it."""
    inner = node.args[0] if node.op == "cast" else node
    if inner.op == "index" and node.dtype in (FLOAT32, INT32):
        return inner.dims[0] if max(map(abs, symbolic.bounds(inner.dims[0]))) < 2**31 else None
    return None


class VectorWriter:
    def __init__(self, writer: Writer) -> None:
        self._out, self._width = writer, writer.target.lanes

    def can_hold(self, node: Scalar) -> bool:
        return vector_type(node.dtype) is not None

    def value(self, node: Scalar, lanes: Lanes) -> list[str]:
        """Emit an expression, and return a name for each copy's vector."""
        out = self._out
        if lanes.variable not in node.leaves:
            text = out.scalar(node)
            splat = "vsplat" if vector_type(node.dtype) == "vf" else "visplat"
            return [f"{splat}({'-' * (node.dtype == BOOL)}{text})"] * lanes.copies
        if (node, lanes) not in out.names:
            native = is_native(node, lanes.variable) and not self._is_ragged(node, lanes)
            out.names[node, lanes] = (self._native if native else self._by_lane)(node, lanes)
        names: list[str] = out.names[node, lanes]
        return names

    def _is_ragged(self, node: Scalar, lanes: Lanes) -> bool:
        strided = node.op == "read" and stride_along(node.dims[0], lanes.variable) != 1
        return strided and lanes.count is not None

    def _declare(self, node: Scalar, texts: list[str]) -> list[str]:
        return [self._out.assign(vector_type(node.dtype) or "", text, "v") for text in texts]

    def _native(self, node: Scalar, lanes: Lanes) -> list[str]:
        out = self._out
        if node.op == "reduce":
            return reductions.lanewise_reduction(out, node, lanes)
        if node.op == "guard":
            return self._guarded(node, lanes)
        if node.op == "read":
            return [self._read(node, lanes, copy) for copy in range(lanes.copies)]
        if (ramp := _ramp(node)) is not None:
            stride = known_stride(ramp, lanes.variable)
            firsts = (out.dim(ramp + stride * k * self._width) for k in range(lanes.copies))
            texts = [
                f"(vi)((vu)viota() * (uint32_t)({out.dim(stride)}) + (uint32_t)({x}))"
                for x in firsts
            ]
            return self._declare(node, [_convert(text, INT32, node.dtype) for text in texts])
        source = node.args[0].dtype
        if node.op == "cast" and (node.args[0].op, source, node.dtype) == ("round", FLOAT32, INT32):
            exact = self.value(node.args[0].args[0], lanes)
            return self._declare(node, [f"vnearest({x})" for x in exact])
        operands = list(zip(*(self.value(arg, lanes) for arg in node.args)))
        if node.op == "lookup":
            found = (f"vlookup({table(node.detail)}, {x})" for (x,) in operands)
            return self._declare(node, [_convert(x, INT32, node.dtype) for x in found])
        if node.op == "cast":
            return self._declare(node, [_convert(x, source, node.dtype) for (x,) in operands])
        if node.op == "select":
            template = ("vselect" if node.dtype in dtypes.FLOATS else "vpick") + "({0}, {1}, {2})"
        else:
            template = template_for(node.op, source) or ""
        if node.op in ("min", "max") and source in dtypes.FLOATS:
            for k, arg in enumerate(node.args):
                if arg.op == "const" and arg.detail == arg.detail:
                    template = f"{'vabove' if node.op == 'max' else 'vbelow'}({{{k}}}, {{{1 - k}}})"
        return self._declare(node, [template.format(*args) for args in operands])

    def _read(self, node: Scalar, lanes: Lanes, copy: int) -> str:
        out = self._out
        if index := lookup(node, lanes.variable):
            places = self.value(index.value, lanes)[copy]
            start = out.pointer(node.detail, node.dims[0] - index.expr)
            return self._declare(node, [f"vfetch({start}, {places})"])[0]
        stride = known_stride(node.dims[0], lanes.variable)
        pointer = out.pointer(node.detail, node.dims[0] + stride * copy * self._width)
        if node.dtype == FLOAT32:
            text = f"vload_some({pointer}, {lanes.count})" if lanes.count else f"vload({pointer})"
            text = text if stride == 1 else f"vgather({pointer}, {out.dim(stride)})"
        else:
            raw = out.assign(_memory_type(node.dtype), "{0}", "v")
            out.line(f"memcpy(&{raw}, {pointer}, {self._bytes(node.dtype, lanes)});")
            text = _resized("from", node.dtype, raw) + " != 0" * (node.dtype == BOOL)
        return self._declare(node, [text])[0]

    def _bytes(self, dtype: DType, lanes: Lanes) -> str:
        return (
            f"(size_t){lanes.count} * {dtype.itemsize}"
            if lanes.count
            else str(self._width * dtype.itemsize)
        )

    def _guarded(self, node: Scalar, lanes: Lanes) -> list[str]:
        out, condition = self._out, node.dims[0]
        names, test = self._declare(node, ["{0}"] * lanes.copies), f"({out.dim(condition)}) != 0"
        uniform = lanes.variable not in symbolic.leaves(condition)
        if not uniform:
            last = out.fresh("t")
            out.line(f"int {last};")
            with out.block():
                self._shift(lanes, f"{lanes.count or self._width * lanes.copies} - 1")
                out.line(f"{last} = ({out.dim(condition)}) != 0;")
            test += f" && {last}"
        for header, arm in zip((f"if ({test})", "else"), node.args):
            with out.block(header):
                whole = uniform or header != "else"
                for name, text in zip(
                    names, self.value(arm, lanes) if whole else self._by_lane(node, lanes)
                ):
                    out.line(f"{name} = {text};")
        return names

    def _shift(self, lanes: Lanes, offset: str) -> None:
        """Inside the open block, move the variable on. Nothing cached as a scalar depends on it."""
        out = self._out
        out.names[lanes.variable] = out.assign(
            "const int64_t", f"{out.names[lanes.variable]} + {offset}", "i"
        )

    @contextmanager
    def _each_lane(self, lanes: Lanes, copy: int) -> Iterator[str]:
        out, lane = self._out, self._out.fresh("l")
        with out.block(f"for (int {lane} = 0; {lane} < {lanes.count or self._width}; {lane}++)"):
            self._shift(lanes, f"{lane} + {copy * self._width}" if copy else lane)
            yield lane

    def _by_lane(self, node: Scalar, lanes: Lanes) -> list[str]:
        out, names = self._out, self._declare(node, ["{0}"] * lanes.copies)
        operands = [self.value(arg, lanes) for arg in node.args] if self._lends(node) else None
        for copy, name in enumerate(names):
            if not lanes.count and operands is None and node.op != "guard" and node.weight < 8:
                out.line("UNROLL")
            with self._each_lane(lanes, copy) as lane:
                for arg, vectors in zip(node.args, operands or ()):
                    if lanes.variable in arg.leaves:
                        out.names[arg] = f"({vectors[copy]}[{lane}]{' & 1' * (arg.dtype == BOOL)})"
                out.line(f"{name}[{lane}] = {'-' * (node.dtype == BOOL)}{out.scalar(node)};")
        return names

    def _lends(self, node: Scalar) -> bool:
        """Whether a node without a vector form can still take its operands from vectors."""
        return bool(node.args) and not node.dims and all(map(self.can_hold, node.args))

    def store(self, buffer: Buffer, address: Dim, value: Scalar, lanes: Lanes) -> None:
        out, stride = self._out, stride_along(address, lanes.variable)
        halves = buffer.dtype == dtypes.BFLOAT16 and stride == 1
        if halves and value.op == "cast" and value.args[0].dtype == FLOAT32:
            value = value.args[0]  # storing rounds it
        for copy, name in enumerate(self.value(value, lanes)):
            pointer = out.pointer(
                buffer, address + (0 if stride is None else stride * copy * self._width), write=True
            )
            if buffer.dtype == FLOAT32 and stride == 1:
                out.line(
                    f"vstore_some({pointer}, {name}, {lanes.count});"
                    if lanes.count
                    else f"vstore({pointer}, {name});"
                )
            elif buffer.dtype == FLOAT32 and stride is not None and not lanes.count:
                out.line(f"vscatter({pointer}, {name}, {out.dim(stride)});")
            elif halves:
                raw = out.assign("vuint16", f"vbfloat16({name})", "v")
                out.line(f"memcpy({pointer}, &{raw}, {self._bytes(buffer.dtype, lanes)});")
            elif stride == 1 and vector_type(buffer.dtype) == "vi":
                kind, bit = _memory_type(buffer.dtype), " & 1" * (buffer.dtype == BOOL)
                raw = out.assign(kind, _resized("to", buffer.dtype, name + bit), "v")
                out.line(f"memcpy({pointer}, &{raw}, {self._bytes(buffer.dtype, lanes)});")
            else:
                with self._each_lane(lanes, copy) as lane:
                    if lanes.variable in value.leaves:
                        out.names[value] = f"({name}[{lane}]{' & 1' * (value.dtype == BOOL)})"
                    out.store(buffer, address, value)

    def sweep(self, variable: Atom, start: Dim, length: Dim, copies: int) -> Iterator[Lanes]:
        """Yield inside a loop over whole vectors, and again for what is left over."""
        out, width = self._out, self._width
        done: Dim = 0
        for count in dict.fromkeys((copies, 1)):
            reach = length - length % (width * count)
            if reach != done:
                with out.loop(variable, start + done, start + reach, width * count):
                    yield Lanes(variable, count)
            done = reach
        if (rest := length % width) != 0:
            text = out.dim(out.let(rest))
            with out.block(f"if ({text})" if isinstance(rest, Expr) else ""):
                out.names[variable] = out.assign("const int64_t", out.dim(start + done), "i")
                yield Lanes(variable, 1, text)


def _memory_type(dtype: DType) -> str:
    return "vi" if dtype == INT32 else "vuint8" if dtype == BOOL else f"v{dtype}"


def _resized(way: str, dtype: DType, text: str) -> str:
    """Between 32-bit lanes and the integers that are in memory: see `widths`."""
    return text if dtype == INT32 else f"v{way}_{_memory_type(dtype)[1:]}({text})"


def _convert(text: str, source: DType, target: DType) -> str:
    if target == BOOL:
        return f"{text} != 0"
    if source == BOOL:
        text = f"({text} & 1)"
    if vector_type(source) != vector_type(target):
        text = f"__builtin_convertvector({text}, {vector_type(target)})"
    if target in _NARROW:
        spare = 32 - 8 * target.itemsize
        wrapped = f"((vi)((vu)({text}) << {spare}) >> {spare})"
        text = wrapped if target.kind == "i" else f"(({text}) & {2 ** (32 - spare) - 1})"
    return text
