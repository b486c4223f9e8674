"""Lowers a routine, the definition of a sequential operator, to statements."""

from collections.abc import Mapping, Sequence

from onnxcc.base.dtypes import value_type
from onnxcc.compiler.ir.buffers import Buffer
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import INDEX, NULL, Expression, call, expression, listed, string
from onnxcc.loops import Routine, Scalar, Tensor
from onnxcc.loops.routine import Argument, For, Invoke, Set, Statement, Store, When


def build_routine(
    out: StepBuilder,
    routine: Routine,
    reads: Mapping[Scalar, Scalar],
    passed: Mapping[Tensor, Buffer],
) -> None:
    """`reads` has each expression with its loads lowered, and `passed` each pointer argument."""

    def evaluated(kind: str, value: Scalar) -> Expression:
        # A block of its own ends the life of what was cached, which the next statement may change.
        result = out.declare(kind, "t", 0)
        with out.block():
            out.assign(result, out.scalar(reads[value]))
        return result

    def argument(value: Argument) -> Expression:
        match value:
            case Tensor():
                return out.base(passed[value])
            case tuple() if not value:
                return NULL
            case tuple():
                kind = "float" if isinstance(value[0], float) else "int64_t"
                return listed(f"const {kind}[]", *map(argument, value))
            case str():
                return string(value)
            case float():
                return expression(value)
        return out.dim(value)

    def build(statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Set(local, value):
                    with out.block():
                        out.assign(out.known[local], out.scalar(reads[value]))
                case Store(tensor, index, value):
                    place = reads[tensor[index]]
                    with out.block():
                        out.store(place.detail, place.dims[0], reads[value])
                case For(counter, value, body, cycles) if cycles:
                    with out.units([reads[value].index()], cycles) as (trip,):
                        out.bind(counter, out.dim(trip))
                        build(body)
                case For(counter, value, body):
                    with out.range("i", 0, evaluated(INDEX, value), unroll=None) as variable:
                        out.known[counter] = variable
                        build(body)
                case When(value, True, body):
                    with out.repeat_while(1):
                        with out.when(evaluated("int", value).negated()):
                            out.jump("break")
                        build(body)
                case When(value, _, body):
                    with out.when(evaluated("int", value)):
                        build(body)
                case Invoke(function, texts, arguments, status):
                    out.library.sources.update(dict.fromkeys(texts))
                    out.assign(argument(status)[0], call(function, *map(argument, arguments)))

    for local in routine.locals:
        out.known[local] = out.declare(value_type(local.dtype), "x", 0)
    with out.inner_loops():
        build(routine.body)
