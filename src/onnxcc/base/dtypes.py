"""Element types. They are NumPy dtypes, with those that NumPy lacks taken from ml_dtypes."""

from typing import Any

import ml_dtypes
import numpy as np

type DType = np.dtype[Any]
type Array = np.ndarray[Any, np.dtype[Any]]

BOOL: DType = np.dtype(np.bool_)
INT4: DType = np.dtype(ml_dtypes.int4)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT4: DType = np.dtype(ml_dtypes.uint4)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

# The floats of eight bits or fewer. Each takes a byte in memory.
MINIFLOATS: tuple[DType, ...] = tuple(
    np.dtype(getattr(ml_dtypes, f"float{name}"))
    for name in ("8_e4m3fn", "8_e4m3fnuz", "8_e5m2", "8_e5m2fnuz", "4_e2m1fn")
)
NARROW_FLOATS = (BFLOAT16, FLOAT16, *MINIFLOATS)  # computed as float32
FLOATS = frozenset((*NARROW_FLOATS, FLOAT32, FLOAT64))
SIGNED = frozenset((INT4, INT8, INT16, INT32, INT64))
UNSIGNED = frozenset((UINT4, UINT8, UINT16, UINT32, UINT64))
INTEGERS = SIGNED | UNSIGNED
SUPPORTED = FLOATS | INTEGERS | {BOOL}

_COMPUTED_AS = {**dict.fromkeys(NARROW_FLOATS, FLOAT32), INT4: INT8, UINT4: UINT8}
_C_TYPES = {FLOAT32: "float", FLOAT64: "double", BOOL: "uint8_t"}


def computed_as(dtype: DType) -> DType:
    """The type in which arithmetic is done. A narrower one is rounded when cast to or stored."""
    return _COMPUTED_AS.get(dtype, dtype)


def value_type(dtype: DType) -> str:
    """The C type of a variable that holds such an element."""
    return _C_TYPES.get(computed_as(dtype)) or f"{computed_as(dtype)}_t"


def storage_type(dtype: DType) -> str:
    """The C type of such an element in memory."""
    return f"uint{8 * dtype.itemsize}_t" if dtype in NARROW_FLOATS else value_type(dtype)


def float_info(dtype: DType) -> Any:
    """`numpy.finfo`, for the types that NumPy lacks too."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type, or of bool."""
    if dtype == BOOL:
        return 0, 1
    count = 1 << (4 if dtype in (INT4, UINT4) else 8 * dtype.itemsize)
    return (-count // 2, count // 2 - 1) if dtype in SIGNED else (0, count - 1)


def has_few_bits(weights: Array) -> bool:
    """Whether weights are integers, or small multiples of one power of two.

    Hand-made filters are, and trained ones are not. Float sums of such weights by masks, counts or
    pixels are exact, which a graph may rely on, so they must not be scaled or transformed.
    """

    def test(values: Array) -> bool:
        with np.errstate(all="ignore"):
            steps = np.ldexp(values, max(12 - np.frexp(np.abs(values).max(initial=0))[1], 0))
            return bool((steps == np.rint(steps)).all())

    # A sample nearly always tells. It is spread out: quantized weights share a scale locally.
    return test(weights.flat[:: weights.size // 256 + 1]) and test(weights)
