"""The C for a routine's statements."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxcc.base import limits
from onnxcc.base.dtypes import FLOAT32
from onnxcc.emit.ctext import literal, string, value_type
from onnxcc.emit.function import Function
from onnxcc.loops import Routine, Scalar, Tensor
from onnxcc.loops.routine import Argument, For, Invoke, Set, Statement, Store, When
from onnxcc.loops.scalar import Counter


def emit_routine(out: Function, routine: Routine, lowered: Callable[[Scalar], Scalar]) -> None:
    """`lowered` turns an expression's loads into reads of buffers."""

    def evaluated(kind: str, value: Scalar) -> str:
        # A block of its own ends the life of what was cached, which the next statement may change.
        name = out.assign(kind, "0")
        with out.block():
            out.line(f"{name} = {out.scalar(lowered(value))};")
        return name

    def passed(argument: Argument) -> str:
        match argument:
            case Tensor():  # any element shows the buffer, but a constant's first is a literal
                anywhere = [Counter(limits.MAX_SIZE).expr] * argument.rank
                return out.base(lowered(argument[anywhere]).detail)
            case tuple() if not argument:
                return "NULL"
            case tuple():
                kind = "float" if isinstance(argument[0], float) else "int64_t"
                return f"(const {kind}[]){{{', '.join(map(passed, argument))}}}"
            case str():
                return string(argument)
            case float():
                return literal(argument, FLOAT32)
        return out.dim(argument)

    def emit(statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Set(local, value):
                    with out.block():
                        out.line(f"{out.names[local]} = {out.scalar(lowered(value))};")
                case Store(tensor, index, value):
                    place = lowered(tensor[index])
                    with out.block():
                        out.store(place.detail, place.dims[0], lowered(value))
                case For(counter, value, body):
                    end, name = evaluated("int64_t", value), out.fresh("i")
                    with out.block(f"for (int64_t {name} = 0; {name} < {end}; {name}++)"):
                        out.names[counter] = name
                        emit(body)
                case When(value, True, body):
                    with out.block("for (;;)"):
                        out.line(f"if (!{evaluated('int', value)}) break;")
                        emit(body)
                case When(value, _, body):
                    with out.block(f"if ({evaluated('int', value)})"):
                        emit(body)
                case Invoke(function, texts, arguments, status):
                    for text in texts:
                        out.share(text, text.__str__)
                    listed = ", ".join(map(passed, arguments))
                    out.line(f"*{passed(status)} = {function}({listed});")

    for local in routine.locals:
        out.names[local] = out.assign(value_type(local.dtype), "0", "x")
    emit(routine.body)
