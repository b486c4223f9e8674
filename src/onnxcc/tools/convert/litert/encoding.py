"""How ONNX quantizes a tensor, and the nearest that LiteRT has."""

from typing import NamedTuple

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType, integer_range
from onnxcc.tools.convert.litert import arrays
from onnxcc.tools.convert.litert.arithmetic import apply
from onnxcc.tools.convert.litert.int8 import Format, dequantized, qparams_of, quantized
from onnxcc.tools.convert.litert.network import Node, QParams, constant


class Encoding(NamedTuple):
    """How ONNX stores a tensor: real = scale * (integer - zero)."""

    qparams: QParams
    dtype: DType

    def equals(self, other: Encoding) -> bool:
        return self.dtype == other.dtype and self.qparams.equals(other.qparams)

    @property
    def format(self) -> Format:
        """The nearest that LiteRT has: int8, or int16 with a zero point of 0."""
        scale, zero = self.qparams
        if self.dtype.itemsize == 1:
            return Format(qparams_of(scale, zero - 128 * (self.dtype == UINT8)), INT8)
        low, high = (end - int(zero) for end in integer_range(self.dtype))
        return Format(qparams_of(scale * max(-low / 2**15, high / (2**15 - 1)), 0), INT16)

    @property
    def is_exact(self) -> bool:
        """Whether `format` has the same steps."""
        return bool(np.array_equal(self.format.qparams.scale, self.qparams.scale))

    def real(self, integers: object) -> Node:
        values = (np.asarray(integers, INT32) - self.qparams.zero) * self.qparams.scale
        return constant(values, FLOAT32)

    def rounded(self, x: Node) -> Node:
        """A float tensor after quantizing and dequantizing."""
        x, (low, high) = arrays.cast(x, FLOAT32), integer_range(self.dtype)
        if high - low < 255 or not self.is_exact:  # LiteRT's type has a wider range.
            x = apply("min", apply("max", x, self.real(low)), self.real(high))
        return arrays.each(lambda part: dequantized(quantized(part, self.format)), x)
