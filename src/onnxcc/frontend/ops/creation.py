"""Operators that make tensors from attributes and from sizes."""

from typing import Any

import numpy as np

from onnxcc.base.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, Array, computed_as
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops import strings
from onnxcc.frontend.ops.arguments import dtype_of, expect_rank
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import Tensor, apply, cast, const, require, to_size, where
from onnxcc.symbolic import Dim, ceil_div, equal, maximum


@op("Constant")
def constant(**attributes: Any) -> Tensor | strings.Strings:
    if len(attributes) != 1:
        raise ModelError(f"needs one attribute and has {len(attributes)}")
    ((name, value),) = attributes.items()
    kind = FLOAT32 if "float" in name else INT64 if "int" in name else None
    return strings.constant(np.asarray(value, object if "string" in name else kind))


@op("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    filler = np.zeros(1, FLOAT32) if value is None else value
    if filler.size != 1:
        raise ModelError(f"needs one value to fill with and has {filler.size}")
    return Tensor(shape.ints(), filler.dtype, lambda _: const(filler.flat[0], filler.dtype))


@op("Shape")
def shape(data: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return Tensor.of(data.shape[start:end])


@op("Size")
def size(data: Tensor) -> Tensor:
    return Tensor((), INT64, lambda _: data.size)


@op("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    working = computed_as(start.dtype)
    first, last, step = (value.item().cast(working) for value in (start, limit, delta))
    require(to_size(~step.eq(0)), "needs a step other than zero")
    count: Dim
    if start.dtype in FLOATS:
        span = last.cast(FLOAT64) - first.cast(FLOAT64)
        count = to_size(apply("ceil", span / step.cast(FLOAT64)))
    else:
        span, stride = last.cast(INT64) - first.cast(INT64), step.cast(INT64)
        span, stride = where(stride < 0, -span, span), abs(stride)
        if stride.op == "const" and span.op in ("const", "index"):
            count = ceil_div(to_size(span), stride.detail)
        else:
            count = to_size(where(span > 0, (span - 1) / stride + 1, 0))
    return Tensor([maximum(count, 0)], start.dtype, lambda i: first + cast(i[0], working) * step)


@op("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    expect_rank(x, "an input", 2)
    kind = x.dtype if dtype is None else dtype_of(dtype)
    return Tensor(x.shape, kind, lambda i: equal(i[0] + k, i[1]))
