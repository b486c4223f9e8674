"""Reshape as a shape function and C source. It exports."""

from pathlib import Path

from onnxcc.custom import Operators, Result, call_c, require
from onnxcc.symbolic import equal, product

operators = Operators()


@operators.op("Reshape")
def reshape(data, shape):
    sizes = shape.ints()  # numbers, or expressions in the model's input sizes
    require(equal(product(sizes), data.size), "cannot arrange {} elements that way", data.size)
    source = Path(__file__).with_name("reshape.c")
    return call_c(source, "user_reshape", [data, data.size], Result(sizes, data.dtype))
