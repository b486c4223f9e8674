"""The table of operator definitions, and the binding of a node's arguments to one."""

import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import NoneType
from typing import Any, Protocol, get_args

import numpy as np

from onnxcc.base.errors import ModelError, UnsupportedError, quote
from onnxcc.loops import Tensor


class Subgraph(Protocol):
    """A graph attribute: call it with values for its inputs to get those of its outputs."""

    input_count: int

    def __call__(self, *inputs: Any) -> list[Any]: ...


class Decorator(Protocol):
    def __call__[F: Callable[..., Any]](self, function: F, /) -> F: ...


@dataclass(frozen=True)
class Definition:
    domain: str
    name: str
    since: int
    function: Callable[..., Any]

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def call(self, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int) -> list[Any]:
        parameters = self._parameters
        slots = [p for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
        # onnxruntime adds inputs and attributes to its operators without giving them a new version.
        unknown = UnsupportedError if self.domain == "com.microsoft" else ModelError
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        if len(given) > len(slots) and not variadic:
            raise unknown(f"takes at most {len(slots)} inputs and gets {len(given)}")
        given += [None] * (len(slots) - len(given))
        keywords = dict(attributes)
        for position, slot in enumerate(slots):
            if slot.name in keywords:  # an attribute that later opsets made an input
                given[position] = _as_tensor(keywords.pop(slot.name))
            skippable = slot.default is not slot.empty or NoneType in get_args(slot.annotation)
            if given[position] is None and not skippable:
                raise ModelError(f"lacks its input {quote(slot.name)}")
        if None in given[len(slots) :]:
            raise ModelError("has an input without a name")
        if "outputs" in parameters:
            keywords["outputs"] = outputs
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            for name in sorted(keywords.keys() - parameters.keys()):
                raise unknown(f"has the attribute {quote(name)}, which this operator lacks")
        for name, p in parameters.items():
            if p.kind is p.KEYWORD_ONLY and p.default is p.empty and name not in keywords:
                raise ModelError(f"lacks its attribute {quote(name)}")
        results = self.function(*given, **keywords)
        return list(results) if isinstance(results, tuple | list) else [results]


def _as_tensor(value: Any) -> Tensor:
    array = np.asarray(value)
    real = array.dtype.kind == "f" and array.size > 0
    return Tensor.constant(array.astype(np.float32 if real else np.int64))


class Registry:
    """Definitions by operator and by the opset from which each applies."""

    def __init__(self) -> None:
        self._definitions: dict[tuple[str, str], dict[int, Definition]] = {}
        self._deferred: list[str] = []
        self._complete: set[tuple[str, str]] = set()  # operators that no deferred module defines

    def defer(self, modules: Iterable[str]) -> None:
        """Import these modules when an operator that is not yet registered is first looked up."""
        self._deferred, self._complete = list(modules), set(self._definitions)

    def _import_deferred(self) -> None:
        for module in self._deferred:
            importlib.import_module(module)  # this waits if another thread is importing it
        self._deferred = []

    def op(self, *names: str, since: int = 1, domain: str = "") -> Decorator:
        """Register a definition.

        Positional parameters are the node's inputs in order, of which those that default to or
        allow `None` may be skipped. Keyword-only parameters are its attributes, except that
        `outputs` is the number of its outputs. An attribute with the name of a positional
        parameter arrives there as a constant tensor.
        """

        def register[F: Callable[..., Any]](function: F) -> F:
            for name in names:
                assert (domain, name) not in self._complete, f"{name} must not be deferred"
                versions = self._definitions.setdefault((domain, name), {})
                versions[since] = Definition(domain, name, since, function)
            return function

        return register

    def find(self, domain: str, name: str, opset: int, node: str = "") -> Definition | None:
        """The definition in force at an opset. Custom operators may match on the `node` name."""
        if (domain, name) not in self._complete:
            self._import_deferred()
        versions = self._definitions.get((domain, name), {})
        since = max((version for version in versions if version <= opset), default=None)
        return None if since is None else versions[since]

    def __iter__(self) -> Iterator[Definition]:
        self._import_deferred()
        for versions in self._definitions.values():
            yield from versions.values()


BUILT_IN = Registry()
op = BUILT_IN.op
