"""What a model's strings and maps are to its generated code, which knows only numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from onnxcc.base.arrays import Port
from onnxcc.base.dtypes import FLOAT32, INT64, Array
from onnxcc.base.errors import InputError, quote

type Others = dict[str, int]  # the codes that one run gives to strings which the model lacks


@dataclass
class Labels:
    """A string is its position in `vocabulary`, and a list of maps is the matrix of its values."""

    vocabulary: list[str] = field(default_factory=list)
    strings: list[str] = field(default_factory=list)  # the inputs and outputs that hold strings
    maps: dict[str, list[int] | list[str]] = field(default_factory=dict)  # the keys, by output

    def __bool__(self) -> bool:
        return bool(self.strings or self.maps)

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {text: code for code, text in enumerate(self.vocabulary)}

    @cached_property
    def _texts(self) -> Array:
        return np.array(self.vocabulary, object)

    def in_python(self, port: Port) -> Port:
        """A port of the generated code, as callers see it."""
        holds_objects = port.name in self.strings or port.name in self.maps
        return port._replace(dtype=np.dtype(object)) if holds_objects else port

    def in_c(self, port: Port) -> Port:
        if port.name in self.maps:
            return port._replace(dtype=FLOAT32)
        return port._replace(dtype=INT64) if port.name in self.strings else port

    def encode(self, name: str, value: Any, others: Others) -> Any:
        """The value of an input or an output as numbers. New strings are added to `others`."""
        if name in self.maps:
            return as_matrix(value, self.maps[name])
        if name not in self.strings:
            return value
        known = self._codes

        def code_of(item: object) -> int:
            text = item.decode(errors="surrogateescape") if isinstance(item, bytes) else item
            if not isinstance(text, str):
                raise InputError(
                    f"input {quote(name)} holds {quote(item)}, a {type(item).__name__}, and the "
                    "model takes strings. Convert it with str."
                )
            return (
                known[text] if text in known else others.setdefault(text, len(known) + len(others))
            )

        items = value.ravel().tolist()
        codes = [known[x] if type(x) is str and x in known else code_of(x) for x in items]
        return np.array(codes, INT64).reshape(value.shape)

    def decode(self, name: str, numbers: Array, others: Others) -> Any:
        """An output as callers see it."""
        if name in self.maps:
            return _as_maps(numbers, self.maps[name])
        if name not in self.strings:
            return numbers
        texts = np.append(self._texts, np.array(list(others), object)) if others else self._texts
        return texts[numbers.ravel()].reshape(numbers.shape)


def _as_maps(values: Array, keys: Sequence[int | str]) -> list[dict[int | str, float]]:
    """A map for each row. The inner loop runs along the longer axis, which is quicker."""
    if len(values) <= 2 * len(keys):
        return [dict(zip(keys, row)) for row in values.tolist()]
    maps: list[dict[int | str, float]] = [{} for _ in range(len(values))]
    for key, column in zip(keys, values.T.tolist()):
        for each, value in zip(maps, column):
            each[key] = value
    return maps


def as_matrix(maps: Sequence[dict[Any, float]], keys: Sequence[int | str]) -> Array:
    """A row for each map, and a column for each key."""
    return np.array([[each[key] for key in keys] for each in maps], FLOAT32).reshape(-1, len(keys))


def without_maps(value: Any) -> Any:
    """An output as it is, or a list of maps as a matrix with its columns in order of key."""
    is_maps = isinstance(value, list) and value and isinstance(value[0], dict)
    return as_matrix(value, sorted(value[0])) if is_maps else value
