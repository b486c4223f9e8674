"""Recurrent state: outputs of one run that are inputs of the next."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from onnxcc.base.arrays import Port, coerce, coerce_value, kind_of
from onnxcc.base.dtypes import Array
from onnxcc.base.errors import UsageError, nearest, quote
from onnxcc.runtime.caches import Caches
from onnxcc.runtime.diagnostics import misnamed
from onnxcc.runtime.manifest import Manifest


class Runnable(Protocol):
    """The part of `Model` that `Stateful` uses."""

    manifest: Manifest

    @property
    def inputs(self) -> list[Port]: ...

    @property
    def outputs(self) -> list[Port]: ...

    @property
    def optional(self) -> frozenset[str]: ...

    def run_with(self, feed: Mapping[str, Any], caches: Caches) -> dict[str, Array]: ...


def _expect(name: str, names: Sequence[str], kind: str) -> None:
    if name not in names:
        remedy = nearest(str(name), names) or f" The {kind}s are {', '.join(map(quote, names))}."
        raise UsageError(f"the state names {quote(name)}, which is no {kind}.{remedy}")


class Stateful:
    """Runs a model with recurrent state. Make one for each stream: they share the compiled code."""

    def __init__(
        self, model: Runnable, links: Mapping[str, str], initial: Mapping[str, Any]
    ) -> None:
        if not isinstance(links, Mapping):
            raise UsageError('the state is a dict of outputs by input, such as {"h_in": "h_out"}.')
        self.model, self._links = model, dict(links)
        self._ports = {port.name: port for port in model.inputs}
        types = {port.name: port.dtype for port in model.outputs}
        for name, output in links.items():
            _expect(output, [each.name for each in model.manifest.declared_outputs], "output")
            if name not in self._ports and name in model.optional:
                continue
            _expect(name, list(self._ports), "input")
            wanted = self._ports[name].dtype
            if kind_of(types.get(output, wanted)) != kind_of(wanted):
                raise UsageError(
                    f"output {quote(output)} is {types[output]}, and cannot feed input "
                    f"{quote(name)}, which is {wanted}. Check which output belongs to it."
                )
        self._initial: dict[str, Array] = {}
        for name, value in initial.items():
            _expect(name, list(links), "state input")
            port = self._ports.get(name)
            self._initial[name] = copy.deepcopy(coerce_value(port, value) if port else value)
        for name in self._links.keys() & self._ports.keys():
            port = self._ports[name]
            if name not in initial and port.shape is None and not (port.sequence or port.optional):
                raise UsageError(f"input {quote(name)} has no rank. Give it an initial value.")
        self._caches = Caches(self._links)
        self.reset()

    @property
    def state(self) -> dict[str, Array]:
        """The state by input. Later runs do not change the arrays in it."""
        self._caches.release()
        return self._state

    @state.setter
    def state(self, state: dict[str, Array]) -> None:
        self._caches.release()
        self._state = state

    def reset(self) -> None:
        """Go back to the initial state."""
        self.state = copy.deepcopy(self._initial)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs that are not state. A value fed for a state input overrides the state.

        A run that fails leaves the state as it was.
        """
        if not isinstance(feed, Mapping):
            raise misnamed([name for name in self._ports if name not in self._links], feed)
        whole = {**self._state, **feed}
        for name in self._links:
            if name not in whole and name in self._ports:  # Any other has a default.
                whole[name] = self._zeros(self._ports[name], whole)
        outputs = self.model.run_with(whole, self._caches)
        self._state = {name: outputs[output] for name, output in self._links.items()}
        for output in self._links.values():
            outputs.pop(output, None)
        return outputs

    def _zeros(self, port: Port, feed: Mapping[str, Any]) -> Any:
        """A zero state. A dynamic size is 1, unless another input has the same symbol."""
        if port.optional or port.sequence:
            return None if port.optional else []
        sizes: dict[int | str, int] = {}
        for other in self._ports.values():
            if feed.get(other.name) is not None and not other.sequence:
                sizes.update(zip(other.shape or (), coerce(other, feed[other.name]).shape))
        sizes.pop("?", None)
        shape = [n if isinstance(n, int) else sizes.get(n, 1) for n in port.shape or ()]
        return np.zeros(shape, port.dtype)
