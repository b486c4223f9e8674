"""Reshape in NumPy, with no shape function: the graph goes on from the size that it returns."""

from onnxcc.custom import Operators

operators = Operators()


@operators.numpy("Reshape")
def reshape(data, shape):
    return data.reshape(shape)
