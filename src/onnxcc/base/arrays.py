"""Converts what a caller passes into the arrays that generated code can read."""

from typing import Any, NamedTuple

import numpy as np

from onnxcc.base.errors import InputError, printable, quote


class Port(NamedTuple):
    """An input or output of a model. A str in the shape is a symbol; None is an unknown rank."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None

    @property
    def sequence(self) -> bool:
        """Whether its value is a list of arrays, each of which has that type and shape."""
        return isinstance(self, SequencePort)

    @property
    def optional(self) -> bool:
        """Whether its value may be None."""
        return isinstance(self, OptionalPort | OptionalSequencePort)


class SequencePort(Port):
    __slots__ = ()


class OptionalPort(Port):
    __slots__ = ()


class OptionalSequencePort(SequencePort):
    __slots__ = ()


def container_port(port: Port, sequence: bool, optional: bool) -> Port:
    kinds = (Port, SequencePort), (OptionalPort, OptionalSequencePort)
    return kinds[optional][sequence](*port)


def kind_of(dtype: np.dtype[Any]) -> str:
    """ "bool", "int" or "float". This uses the name, as NumPy calls bfloat16 and int4 "void"."""
    return next((kind for kind in ("bool", "int", "float") if kind in dtype.name), dtype.name)


def coerce_value(port: Port, value: Any) -> Any:
    """Like `coerce`, for a port that may take None or a list of arrays."""
    if value is None and port.optional:
        return None
    if not port.sequence:
        return coerce(port, value)
    stacked = port.shape is not None and getattr(value, "ndim", None) == len(port.shape) + 1
    if not (stacked or isinstance(value, list | tuple)):
        raise InputError(
            f"input {quote(port.name)} is a sequence, and gets {type(value).__name__}. Pass a list "
            "of arrays, or one array that has them along an extra first axis."
        )
    return [coerce(port, item) for item in value]


def coerce(port: Port, value: object) -> np.ndarray:
    """An aligned, C-contiguous, native array of the port's type, copied only if it must be.

    Arrays convert within their kind, as long as no range is lost. Python's integers have no
    type of their own, so they also serve for floats, and 0 and 1 for booleans.
    """
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"input {quote(port.name)} cannot be made an array ({printable(str(error))}). "
            "Pass a NumPy array, or lists of equal lengths."
        ) from error
    if array.dtype != port.dtype:
        array = _convert(port, array, untyped=type(value) in (list, tuple, range, int, bool))
    if array.flags.c_contiguous and array.flags.aligned:
        return array
    return array.copy(order="C")


def _convert(port: Port, array: np.ndarray, untyped: bool) -> np.ndarray:
    if port.dtype.kind == "O" and array.dtype.kind in "UST":  # strings
        return array.astype(object)
    given, wanted = kind_of(array.dtype), kind_of(port.dtype)
    if given != wanted and not (untyped and (given in ("int", "bool") or not array.size)):
        raise InputError(
            f"input {quote(port.name)} is {array.dtype.name}, and the model takes "
            f"{port.dtype.name}. If the values are right as they are, convert them with "
            f'astype("{port.dtype.name}").'
        )
    if array.dtype.kind == "V":  # Not every pair of ml_dtypes' types has a cast.
        array = array.astype(np.float32 if given == "float" else np.int8)
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(port.dtype, order="C")
        if wanted == "float":
            lost = np.isfinite(array) & ~np.isfinite(result)
        else:
            lost = array != (result.astype(np.int8) if result.dtype.kind == "V" else result)
    if lost.any():
        raise InputError(
            f"input {quote(port.name)} holds {array[lost].flat[0]}, which is outside the range of "
            f"the model's {port.dtype.name}. Scale or clip the values."
        )
    return result
