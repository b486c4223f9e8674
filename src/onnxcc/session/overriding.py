"""Edits a model as a SessionOptions asks. Few sessions need this, or its import of onnx."""

from pathlib import Path

import numpy as np
import onnx

from onnxcc.base.errors import UsageError, quote
from onnxcc.base.sources import Source, resolve
from onnxcc.frontend.graph.parser import parse
from onnxcc.frontend.graph.protos import all_graphs
from onnxcc.session.settings import Overrides


def overridden(source: Source, overrides: Overrides) -> Source:
    """A copy in memory, whose external data stays where the original's is."""
    model = parse(source.encoded()[:])
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            size = overrides.sizes_by_denotation.get(dim.denotation.lower())
            size = overrides.sizes_by_name.get(dim.dim_param, size)
            if size is None:
                continue
            if size < 0 or (dim.HasField("dim_value") and dim.dim_value not in (size, -1)):
                raise UsageError(
                    f"an axis of input {quote(value.name)} cannot be overridden with {size}. "
                    "Override only free sizes, with 0 or more."
                )
            dim.dim_value = size
    for tensor in (each for graph in all_graphs(model.graph) for each in graph.initializer):
        _replace_data(tensor, overrides)
    return Source(source.label, source.path, resolve(model).data)


def _replace_data(tensor: onnx.TensorProto, overrides: Overrides) -> None:
    place = {entry.key: entry.value for entry in tensor.external_data}
    files = {Path(name): content for name, content in overrides.files.items()}
    if tensor.name in overrides.initializers:
        array = np.asarray(overrides.initializers[tensor.name])
        given = onnx.numpy_helper.from_array(array, tensor.name)
        if (given.data_type, given.dims) != (tensor.data_type, tensor.dims):
            raise UsageError(
                f"initializer {quote(tensor.name)} is given {array.dtype}{list(array.shape)}. "
                f"Give it the model's type, and the shape {list(tensor.dims)}."
            )
        tensor.CopyFrom(given)
    elif content := files.get(Path(place.get("location", ""))):
        start = int(place.get("offset", 0))
        tensor.raw_data = content[start : start + int(place.get("length", len(content)))]
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
