"""What a build of a model assumes beyond the file and the options.

Nearly every model needs one build. Others are made when a run shows that an assumption about a rank
was wrong, or gives the value of an input that names axes.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from onnxcc.dtypes import Array, DType

Aspect: TypeAlias = Literal["rank", "shape", "value"]


@dataclass(frozen=True)
class Variant:
    flipped: frozenset[str] = frozenset()
    shapes: tuple[tuple[str, tuple[int | None, ...]], ...] = ()
    values: tuple[tuple[str, bytes], ...] = ()

    def flip(self, choice: str) -> Variant:
        return replace(self, flipped=self.flipped ^ {choice})

    def knowing(self, needs: Mapping[str, Aspect], feed: Mapping[str, Array]) -> Variant:
        """This variant, specialised on some aspects of the given inputs."""
        shapes, values = dict(self.shapes), dict(self.values)
        for name, aspect in needs.items():
            shapes[name] = (None,) * feed[name].ndim if aspect == "rank" else feed[name].shape
            if aspect == "value":
                values[name] = feed[name].tobytes()
        return Variant(self.flipped, tuple(shapes.items()), tuple(values.items()))

    def value_of(self, name: str, dtype: DType) -> Array | None:
        if (data := dict(self.values).get(name)) is None:
            return None
        return np.frombuffer(data, dtype).reshape([size or 0 for size in dict(self.shapes)[name]])

    def fingerprint(self) -> str:
        return repr((sorted(self.flipped), self.shapes, self.values))
