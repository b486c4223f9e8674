"""Seeded inputs for when the user gives none."""

from collections.abc import Sequence

import numpy as np

from onnxcc.base.arrays import Port, coerce_value, kind_of
from onnxcc.base.errors import InputError, quote


def random_feed(ports: Sequence[Port]) -> dict[str, np.ndarray]:
    """A value for each input. A symbolic size is taken as 1.

    The shape of a sequence's port is its length, and then that of its tensors.
    """
    generator = np.random.default_rng(0)
    feed = {}
    for port in ports:
        if port.shape is None:
            raise InputError(
                f"input {quote(port.name)} has no declared shape, so no value can be made up for "
                "it. Give data, or its shape with --input."
            )
        shape = tuple(size if isinstance(size, int) else 1 for size in port.shape)
        try:
            feed[port.name] = _values(port, shape, generator).astype(port.dtype, copy=False)
        except (MemoryError, ValueError) as error:
            raise InputError(
                f"input {quote(port.name)} of shape {list(shape)} does not fit in memory. "
                "Give a smaller shape with --input."
            ) from error
        if port.sequence:
            feed[port.name] = coerce_value(port._replace(shape=shape[1:]), feed[port.name])
    return feed


def _values(port: Port, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    if port.dtype.kind == "O":
        return np.full(shape, "1")
    if all(size == 1 for size in shape):  # A ratio, a count or a switch, for which 1 is neutral.
        return np.ones(shape)
    if kind_of(port.dtype) == "float":
        return generator.random(shape, np.float32)
    if port.dtype.name in ("uint8", "int8") and len(shape) >= 3:  # Pixels, or quantized values.
        limits = np.iinfo(port.dtype)
        return generator.integers(limits.min, limits.max, shape, port.dtype, endpoint=True)
    # 0 and 1 index any table of two rows or more, and a leading 1 leaves no row of a mask empty.
    values = generator.integers(0, 2, shape, np.uint8)
    values[..., :1] = 1
    return values
