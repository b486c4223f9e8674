"""Calls and validates users' definitions. The tracer prefixes each error with the node's name."""

import inspect
import traceback
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from onnxcc import symbolic
from onnxcc.base.errors import Error, UsageError, printable, quote
from onnxcc.frontend.ops import Definition
from onnxcc.loops import Scalar, Tensor, holds, require
from onnxcc.loops.scope import Size, current_scope

_LIBRARIES = (Path(__file__).parents[1], Path(np.__file__).parent)


def exception_text(error: BaseException) -> str:
    """An exception, with the last line of the user's own code that it went through."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))
        and not frame.filename.startswith("<frozen")
    ]
    place = f" at line {frames[-1].lineno} of {quote(frames[-1].filename)}" if frames else ""
    return f"{type(error).__name__}{place}: {printable(str(error))}".removesuffix(": ")


@contextmanager
def users_code() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise UsageError(f"has a custom definition that raised {exception_text(error)}") from error


def bind(
    function: Callable[..., Any], inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int
) -> tuple[list[Any], dict[str, Any]]:
    """Bind a node's inputs and attributes to a function, as for a built-in definition."""
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    defaults = [None if p.default is p.empty else p.default for p in signature.parameters.values()]

    def collect(*given: Any, **keywords: Any) -> list[Any]:
        filled = [defaults[k] if value is None else value for k, value in enumerate(given)]
        return [filled, keywords]

    collect.__signature__ = signature  # type: ignore[attr-defined]
    given, keywords = Definition("", "", 1, collect).call(inputs, attributes, outputs)
    return given, keywords


def call(
    function: Callable[..., Any], inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int
) -> list[Any]:
    """Call a definition or a shape function for a node, and return its results as a list."""
    given, keywords = bind(function, inputs, attributes, outputs)
    with users_code():
        results = function(*given, **keywords)
    return list(results) if type(results) in (tuple, list) else [results]


def define(
    function: Callable[..., Any], inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int
) -> list[Any]:
    """Call a definition over lazy tensors, and validate the tensors that it returns."""
    items = current_scope().block.items
    start = len(items)
    results = call(function, inputs, attributes, outputs)
    made = [item for item in items[start:] if isinstance(item, Tensor)]
    for result in results:
        if not isinstance(result, Tensor):
            raise UsageError(
                f"has a custom definition that returned {type(result).__name__}. "
                "Return a Tensor for each output, or register it as a NumPy operator."
            )
        unwritten = result.body is None and not result.is_constant and result in made
        if unwritten and len(made) == len(items) - start:  # no routine or loop fills it
            raise UsageError(
                "has a custom definition that returned a Tensor without elements. "
                "Give it a function from an index to an element."
            )
    for tensor in made:
        _check_reads(tensor)
    return results


def _unconditional_loads(body: Scalar) -> Iterator[Scalar]:
    seen, pending = set(), [body]
    while pending:
        if (node := pending.pop()) not in seen and node.op not in ("guard", "reduce"):
            seen.add(node)
            pending += node.args
            if node.op == "load":
                yield node


def _check_reads(tensor: Tensor) -> None:
    """Bounds-check the loads of the first and last element, which catches most wrong shapes."""
    if tensor.body is None:
        return
    empty = symbolic.any_of(*(symbolic.equal(size, 0) for size in tensor.shape))
    for corner in ([0] * tensor.rank, [size - 1 for size in tensor.shape]):
        for load in _unconditional_loads(tensor.body):
            for axis, (index, size) in enumerate(zip(load.dims, load.detail.shape)):
                place = symbolic.substitute(index, tensor.bindings(corner))
                if not all(isinstance(leaf, Size) for leaf in symbolic.leaves(place)):
                    continue
                inside = symbolic.all_of(index >= 0, index < size)
                if not holds(inside):
                    require(
                        symbolic.any_of(empty, symbolic.all_of(place >= 0, place < size)),
                        f"has a custom definition that reads index {{}} on axis {axis}, "
                        "whose size is {}",
                        place,
                        size,
                    )
