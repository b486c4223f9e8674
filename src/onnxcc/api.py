"""The Python interface. Each function imports what it needs, so that a cached start stays quick."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from onnxcc import sources
from onnxcc.options import Options

if TYPE_CHECKING:
    from onnxcc.runtime.model import Model


def compile(model: object, **options: Any) -> Model:
    """Compile a path, bytes, a ModelProto or `hf://OWNER/REPO/FILE`, or load it from the cache.

    The options are the fields of `Options`.

        model = onnxcc.compile("detector.onnx", threads=2)
        outputs = model.run({"images": batch})
    """
    from onnxcc.runtime.model import Model

    settings = Options.of(**options)
    return Model(sources.resolve(model), settings)
