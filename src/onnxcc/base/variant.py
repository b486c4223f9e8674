"""Build variants: the specializations of a model beyond what the file and the options fix.

Nearly every model needs one build. Another is compiled when a run disproves an assumption about a
rank, supplies the value of an input that names axes, or shows what a NumPy operator returns.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from onnxcc.base.dtypes import Array, DType

type Aspect = Literal["rank", "shape", "value"]
type Kinds = tuple[tuple[str, int], ...]  # the type's name and the rank of each result


class ResultTypeMismatch(Exception):
    """A NumPy operator returned other types or ranks than the build expects."""

    def __init__(self, node: str, kinds: Kinds) -> None:
        super().__init__(f"{node} returns arrays whose type or rank changes within one run")
        self.node, self.kinds = node, kinds


@dataclass(frozen=True)
class Variant:
    flipped: frozenset[str] = frozenset()  # the assumptions to invert
    shapes: tuple[tuple[str, tuple[int | None, ...]], ...] = ()
    values: tuple[tuple[str, bytes], ...] = ()
    results: tuple[tuple[str, Kinds], ...] = ()  # of NumPy operators, by node
    sequences: tuple[tuple[str, tuple[int, ...]], ...] = ()  # the ranks in each such input

    def flip(self, choice: str) -> Variant:
        return replace(self, flipped=self.flipped ^ {choice})

    def with_results(self, node: str, kinds: Kinds) -> Variant:
        return replace(self, results=tuple((dict(self.results) | {node: kinds}).items()))

    def specialized(self, needs: Mapping[str, Aspect], feed: Mapping[str, Any]) -> Variant:
        """This variant, specialized on the rank, shape or value of some inputs."""
        shapes, values = dict(self.shapes), dict(self.values)
        sequences = dict(self.sequences)
        for name, aspect in needs.items():
            if not isinstance(feed[name], np.ndarray):  # a list, or None
                sequences[name] = tuple(sorted({x.ndim for x in feed[name] or ()}))
                continue
            shapes[name] = (None,) * feed[name].ndim if aspect == "rank" else feed[name].shape
            if aspect == "value":
                values[name] = feed[name].tobytes()
        return replace(
            self,
            shapes=tuple(shapes.items()),
            values=tuple(values.items()),
            sequences=tuple(sequences.items()),
        )

    def value_of(self, name: str, dtype: DType) -> Array | None:
        if (data := dict(self.values).get(name)) is None:
            return None
        return np.frombuffer(data, dtype).reshape([size or 0 for size in dict(self.shapes)[name]])

    def fingerprint(self) -> str:
        return repr((sorted(self.flipped), self.shapes, self.values, self.results, self.sequences))
