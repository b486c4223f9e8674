"""The first steps that every command shares: from a source to a prepared model."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from onnxcc import graph
from onnxcc.dtypes import DType
from onnxcc.errors import ModelError, quote
from onnxcc.infer import infer
from onnxcc.options import Options
from onnxcc.sources import Source


@contextmanager
def compiling() -> Iterator[None]:
    """Pause the cycle collector, which would rescan the growing graph again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def prepare(source: Source, options: Options) -> graph.Prepared:
    return graph.prepare(source, options, _describe)


def _describe(model: ir.Model, name: str) -> tuple[DType, list[int | None]]:
    facts = infer(graph.Prepared(model, {}, ()), dead_too=True)
    if (tensor := facts.tensors.get(name)) is None:
        raise facts.error or ModelError(f"the type and shape of {quote(name)} are not known")
    return tensor.dtype, [size if isinstance(size, int) else None for size in tensor.shape]
