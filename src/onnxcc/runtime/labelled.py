"""A build whose caller gives or gets strings, or gets ZipMap's lists of maps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxcc.base.arrays import Port
from onnxcc.base.dtypes import FLOAT32, INT64, Array
from onnxcc.base.errors import InputError, quote
from onnxcc.runtime.executable import Executable, Stream
from onnxcc.runtime.native import Library

if TYPE_CHECKING:
    from onnxcc.custom import PythonCall


def _maps(keys: Sequence[int | str], values: Array) -> list[dict[int | str, float]]:
    """A map for each row. The inner loop runs along the longer axis, which is quicker."""
    if len(values) <= 2 * len(keys):
        return [dict(zip(keys, row)) for row in values.tolist()]
    maps: list[dict[int | str, float]] = [{} for _ in range(len(values))]
    for key, column in zip(keys, values.T.tolist()):
        for each, value in zip(maps, column):
            each[key] = value
    return maps


class LabelledExecutable(Executable):
    def __init__(self, library: Library, threads: int, calls: Sequence[PythonCall] = ()) -> None:
        self._labels = library.manifest.labels
        self._codes = {text: code for code, text in enumerate(self._labels.vocabulary)}
        self._texts = np.array(self._labels.vocabulary, object)
        super().__init__(library, threads, calls)

    def _as_written(self, port: Port) -> Port:
        if port.name in self._labels.maps:
            return port._replace(dtype=FLOAT32)
        return port._replace(dtype=INT64) if port.name in self._labels.strings else port

    def run(
        self, arrays: list[Array], seconds: Array | None = None, stream: Stream | None = None
    ) -> list[Any]:
        others: dict[str, int] = {}  # the strings that the model lacks, with codes for this run
        numbers = [
            self._encoded(port.name, array, others) if port.dtype.kind == "O" else array
            for port, array in zip(self.inputs, arrays)
        ]
        results: list[Any] = super().run(numbers, seconds, stream)
        texts = np.append(self._texts, np.array(list(others), object)) if others else self._texts
        for k, port in enumerate(self.manifest.outputs):
            if (keys := self._labels.maps.get(port.name)) is not None:
                results[k] = _maps(keys, results[k])
            elif port.name in self._labels.strings:
                results[k] = texts[results[k].ravel()].reshape(results[k].shape)
        return results

    def _encoded(self, name: str, array: Array, others: dict[str, int]) -> Array:
        def code_of_other(item: object) -> int:
            text = item.decode(errors="surrogateescape") if isinstance(item, bytes) else item
            if not isinstance(text, str):
                raise InputError(
                    f"input {quote(name)} holds {quote(item)}, a {type(item).__name__}, and the "
                    "model takes strings. Convert it with str."
                )
            if text in self._codes:
                return self._codes[text]
            return others.setdefault(text, len(self._codes) + len(others))

        known, items = self._codes, array.ravel().tolist()
        codes = [
            known[item] if type(item) is str and item in known else code_of_other(item)
            for item in items
        ]
        return np.array(codes, INT64).reshape(array.shape)
