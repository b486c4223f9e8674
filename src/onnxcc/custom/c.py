"""Operators whose work is done by a user's C function."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxcc.base.dtypes import INT64, DType, storage_type
from onnxcc.base.errors import UsageError, quote
from onnxcc.frontend.infer import Facts
from onnxcc.loops import Routine, Tensor, require, to_size
from onnxcc.loops.control import Assign, items_of
from onnxcc.loops.routine import Argument, Invoke
from onnxcc.loops.scope import Origin, current_scope
from onnxcc.symbolic import Dim, Expr, equal


class Result(NamedTuple):
    """The shape and type of an output. For a NumPy operator, None is a data-dependent size."""

    shape: Sequence[Dim | None]
    dtype: Any


@dataclass(frozen=True)
class CCall:
    origin: Origin
    source: str
    prototype: str

    def alone(self) -> str:
        """The user's part of the generated C, as a translation unit of its own."""
        headers = "".join(f"#include <{name}.h>\n" for name in ("math", "stdint", "string"))
        return f"{headers}#line 1\n{self.source}\n{self.prototype}"


def invocations(facts: Facts) -> Iterator[Invoke]:
    for item in items_of(facts.scope.root):
        if isinstance(item, Routine):
            yield from (statement for statement in item.body if isinstance(statement, Invoke))


def c_calls(facts: Facts) -> list[CCall]:
    return [each.owner for each in invocations(facts) if isinstance(each.owner, CCall)]


def checked(result: object) -> tuple[list[Dim | None], DType]:
    if not isinstance(result, Result):
        raise UsageError(
            f"has a shape function that gave {type(result).__name__}. "
            "Give Result(shape, dtype) for each output."
        )
    shape = [int(size) if isinstance(size, Integral) else size for size in result.shape]
    if not all(isinstance(size, int | Expr | None) for size in shape):
        raise UsageError(
            f"has a shape function that gave the shape {quote(shape)}. "
            "Sizes are integers: divide with //, and read a tensor's values with ints()."
        )
    return shape, np.dtype(result.dtype)


def dense(tensor: Tensor) -> Tensor:
    """The same elements, in row-major order in a buffer of their own."""
    if tensor.is_constant and tensor.nominal_size > 1:  # a single one would become a literal
        return Tensor.constant(tensor.numpy())
    if tensor.body is None and not tensor.is_constant:
        return tensor
    copy = Tensor(tensor.shape, tensor.dtype)
    current_scope().block.items.append(Assign(copy, tensor))
    return copy


def invoke(
    function: str,
    texts: Sequence[str],
    arguments: Sequence[Argument],
    results: Sequence[tuple[Sequence[Dim], DType]],
    owner: object,
) -> list[Tensor]:
    """Call a function with the arguments and then the results, and require that it returns 0."""
    with Routine() as routine:
        tensors = [routine.tensor(shape, dtype) for shape, dtype in results]
        status = routine.tensor((), INT64)
        routine.add(Invoke(function, tuple(texts), (*arguments, *tensors), status, owner))
    code = to_size(status.item(), "status")
    require(equal(code, 0), f"failed: its function {function} returned {{}}", code)
    return tensors


def _argument(value: object) -> tuple[Argument, str]:
    """Convert an argument for a routine, and give its type in C."""
    if isinstance(value, Tensor):
        return dense(value), f"const {storage_type(value.dtype)} *"
    if isinstance(value, Integral | Expr):
        return (value if isinstance(value, Expr) else int(value)), "int64_t"
    if isinstance(value, Real):
        return float(value), "float"
    if isinstance(value, str):
        return value, "const char *"
    if isinstance(value, list | tuple):
        if all(isinstance(each, Integral | Expr) for each in value):
            return tuple(n if isinstance(n, Expr) else int(n) for n in value), "const int64_t *"
        if all(isinstance(each, Real) for each in value):
            return tuple(map(float, value)), "const float *"
    raise UsageError(
        f"passes a value of type {type(value).__name__} to C. "
        "Pass tensors, sizes, numbers, text or lists of numbers."
    )


def call_c(
    source: str | os.PathLike[str],
    function: str,
    arguments: Sequence[object],
    *results: Result,
) -> Any:
    """Have a C function fill new tensors, and give them: one, or a list of several.

    `source` is C text or a `Path`. The function takes the arguments, then a pointer for each
    result, and returns an int that is 0 unless it failed.

        call_c(source, "scale", [x, x.size, 0.5], Result(x.shape, x.dtype))
        static int scale(const float *x, int64_t count, float factor, float *y)
    """
    text = source if isinstance(source, str) else Path(source).read_text("utf-8")
    if not (function.isidentifier() and re.search(rf"\b{function}\s*\(", text)):
        raise UsageError(
            f"calls {quote(function)}, which its C source does not define. "
            "Give the source as C text, or as a pathlib.Path."
        )
    outputs = []
    for shape, dtype in map(checked, results):
        sizes = [size for size in shape if size is not None]
        if len(sizes) < len(shape):
            raise UsageError("has None in the shape of a result for C. Give the largest size.")
        outputs.append((sizes, dtype))
    given = [_argument(value) for value in arguments]
    kinds = [*(kind for _, kind in given), *(f"{storage_type(dtype)} *" for _, dtype in outputs)]
    # After the definition, this makes the C compiler refuse one that takes anything else.
    prototype = f"int {function}({', '.join(kinds) or 'void'});\n"
    owner = CCall(current_scope().origin, text, prototype)
    tensors = invoke(function, (f"{text}\n", prototype), [a for a, _ in given], outputs, owner)
    return tensors[0] if len(tensors) == 1 else tensors
