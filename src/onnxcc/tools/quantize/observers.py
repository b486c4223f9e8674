"""Reports tensors inside If, Loop and Scan, which cannot be made outputs, to a Python function."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxcc.base.dtypes import Array
from onnxcc.custom import Operators, Result, Tensor
from onnxcc.frontend.graph.editor import Editor, prepend
from onnxcc.tools.quantize.layers import all_tensors

_DOMAIN = "onnxcc.calibration"


class Observers:
    """Collects the values that these tensors take, in a model that is compiled with `plugin`."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._seen: dict[str, list[Array]] = {name: [] for name in names}
        self.plugin = Operators()
        self.plugin.numpy("Observe", domain=_DOMAIN, shape=_same_shape)(self._observe)

    def _observe(self, x: Array, *, number: int) -> Array:
        self._seen[self._names[number]].append(x)
        return x

    def attach(self, model: ir.Model) -> None:
        """Pass each tensor through a node that reports it."""
        values, fresh = all_tensors(model.graph), Editor(model).names.fresh
        model.opset_imports[_DOMAIN] = 1
        for number, name in enumerate(self._names):
            value, copy = values[name], ir.Value(name=fresh(f"{name}/observed"))
            copy.type, graph = value.type, value.graph
            assert isinstance(graph, ir.Graph)
            value.replace_all_uses_with(copy, replace_graph_outputs=True)
            node = ir.node("Observe", [value], {"number": number}, domain=_DOMAIN, outputs=[copy])
            if maker := value.producer():
                graph.insert_after(maker, node)
            else:
                prepend(graph, [node])

    def take(self) -> dict[str, list[Array]]:
        """The values since the last call: one for each time that a tensor was computed."""
        seen, self._seen = self._seen, {name: [] for name in self._names}
        return seen


def _same_shape(x: Tensor, *, number: int) -> Result:
    return Result(x.shape, x.dtype)
