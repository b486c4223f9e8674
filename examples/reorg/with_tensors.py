"""Reshape as a function from an index to an element. It fuses, folds and exports."""

from onnxcc.custom import Operators, Tensor, require
from onnxcc.loops import flatten_index, unflatten_index
from onnxcc.symbolic import equal, product

operators = Operators()


@operators.op("Reshape")
def reshape(data, shape):
    sizes = shape.ints()  # numbers, or expressions in the model's input sizes
    require(equal(product(sizes), data.size), "cannot arrange {} elements that way", data.size)

    def element(index):
        return data[unflatten_index(flatten_index(index, sizes), data.shape)]

    return Tensor(sizes, data.dtype, element)
