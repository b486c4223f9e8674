"""Storing float32 weights as float16, each followed by a Cast."""

import numpy as np
import onnx_ir as ir

from onnxcc.frontend.graph.editor import Editor, prepend, store

_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN"}
# Their constants are scales and variances, where a small change is a large error.
_SENSITIVE = {"BatchNormalization", "QuantizeLinear", "DequantizeLinear", "QLinearConv"}
# Smaller constants of other operators are thresholds, epsilons and resize factors.
_FEWEST_ELEMENTS = 64
_LARGEST_RELATIVE_ERROR = 2.0**-10


def compress_weights(editor: Editor, most_error: float = _LARGEST_RELATIVE_ERROR) -> None:
    """Convert the weights of every graph. Each weight's name passes to the result of its Cast.

    Those stay float32 that would change by more than `most_error` of their largest element.
    """
    for graph in list(editor.model.graphs()):
        constants = [node for node in graph if node.op_identifier() == ("", "Constant", "")]
        casts = []
        for value in (*graph.initializers.values(), *(v for n in constants for v in n.outputs)):
            half = _halved(value, most_error)
            if half is None:
                continue
            name = str(value.name)
            stored = ir.Value(name=editor.names.fresh(f"{name}/float16"))
            store(graph, stored, half)
            cast = editor.node("Cast", [stored], name, to=int(ir.DataType.FLOAT))
            value.replace_all_uses_with(cast.outputs[0])
            if producer := value.producer():
                graph.remove(producer, safe=True)
            else:
                del graph.initializers[name]
            cast.outputs[0].name = name
            casts.append(cast)
        prepend(graph, casts)


def _halved(value: ir.Value, most_error: float) -> np.ndarray | None:
    """A constant as float16, if it is a weight and float16 has the range for it."""
    tensor = ir.convenience.get_const_tensor(value)
    readers = {node.op_type for node in value.consumers()}
    if (
        tensor is None
        or tensor.dtype != ir.DataType.FLOAT
        or value.is_graph_output()
        or value.is_graph_input()
        or not readers
        or readers & _SENSITIVE
        or (tensor.size < _FEWEST_ELEMENTS and not readers <= _LAYERS)
    ):
        return None
    array = tensor.numpy()
    with np.errstate(over="ignore", invalid="ignore"):
        half = array.astype(np.float16)
        error = np.abs(half - array).max(initial=0)
    fits = np.isfinite(error) and error <= most_error * np.abs(array).max(initial=0)
    return half if fits else None
