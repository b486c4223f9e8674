"""One build of a model, ready to call."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from onnxcc.base.arrays import Port
from onnxcc.base.containers import Absent, assemble, flatten
from onnxcc.base.dtypes import Array
from onnxcc.base.errors import InputError
from onnxcc.runtime import native
from onnxcc.runtime.diagnostics import check_shapes, refusal
from onnxcc.runtime.native import Fault, Library, Plan, Workspace

if TYPE_CHECKING:
    from onnxcc.custom import PythonCall

_PLANS = 256  # the most plans cached, one for each set of input shapes
_SPARE = 1 << 22  # the arena's initial room for buffers of data-dependent size


class Stream(NamedTuple):
    """The state of the random number generator for one run."""

    seed: int
    runs: int  # the number of earlier runs


class WrongAssumption(Exception):
    """The inputs violate a compile-time assumption, and need the variant with it flipped."""

    def __init__(self, choice: str, fault: Fault) -> None:
        self.choice, self.fault = choice, fault


class Executable:
    """A loaded build. It is thread-safe: each call takes a workspace of its own."""

    def __init__(self, library: Library, threads: int, calls: Sequence[PythonCall] = ()) -> None:
        self.library, self.manifest, self._threads = library, library.manifest, threads
        self.inputs = self.manifest.seen_inputs[: -len(calls) or None]
        self._containers = self.manifest.containers or None
        self._python_calls = calls  # each has an input of its own, after the model's
        self._call = native.glue().onnxcc_call
        self._outputs = list(map(self._as_written, self.manifest.outputs))
        self._types = [port.dtype for port in self._outputs]
        self._plans: dict[object, Plan | Fault] = {}
        self._idle: list[Workspace] = []

    @property
    def takes_caches(self) -> bool:
        """Whether it has key-value caches, and its ports are just those of the generated code."""
        wrapped = self._containers or self._python_calls or self.manifest.labels
        return bool(self.manifest.caches) and not wrapped

    def _as_written(self, port: Port) -> Port:
        """An output as the generated code writes it."""
        return port

    def plan(self, arrays: Sequence[Array]) -> Plan:
        key: object = tuple([array.shape for array in arrays])
        if self.manifest.deciding:
            key = (key, *[arrays[k].tobytes() for k in self.manifest.deciding])
        if (outcome := self._plans.get(key)) is None:
            check_shapes(self.manifest.inputs, self.manifest.fixed, arrays)
            outcome = self.library.plan([array.shape for array in arrays], arrays, self._threads)
            if len(self._plans) >= _PLANS:
                self._plans.clear()
            self._plans[key] = outcome
        if isinstance(outcome, Fault):
            raise self._error(outcome, arrays)
        return outcome

    def run(
        self, arrays: list[Array], seconds: Array | None = None, stream: Stream | None = None
    ) -> list[Array]:
        """Run the model, adding the time of each step to `seconds` if that is given."""
        if (containers := self._containers) is None:
            return self.run_tensors(arrays, seconds, stream)
        tensors = flatten(self.manifest.inputs, containers.inputs, arrays)
        results = self.run_tensors(tensors, seconds, stream)
        return assemble(self.manifest.outputs, containers.outputs, results)

    def run_tensors(
        self,
        arrays: list[Array],
        seconds: Array | None = None,
        stream: Stream | None = None,
        into: Mapping[int, Array] | None = None,
    ) -> list[Array]:
        """Like `run`, with the inputs and outputs as the generated code has them.

        `into` has arrays for some outputs, by position, which must have the planned shapes.
        """
        if not self._python_calls:
            return self._run(arrays, seconds, stream, into)
        callbacks = [call.callback() for call in self._python_calls]
        try:
            addresses = [callback.address for callback in callbacks]
            return self._run(arrays + addresses, seconds, stream, into)
        except InputError:
            if not (raised := [each.raised for each in callbacks if each.raised]):
                raise
        raise raised.pop()

    def _run(
        self,
        arrays: list[Array],
        seconds: Array | None,
        stream: Stream | None,
        into: Mapping[int, Array] | None,
    ) -> list[Array]:
        plan = self.plan(arrays)
        try:
            results = [
                into[k] if into and k in into else np.empty(shape or (), dtype)
                for k, (shape, dtype) in enumerate(zip(plan.shapes, self._types))
            ]
        except MemoryError, ValueError:
            raise InputError(f"outputs of the shapes {plan.shapes} do not fit in memory") from None
        assert not into or all(array.shape == plan.shapes[k] for k, array in into.items())
        try:
            space = self._idle.pop()
        except IndexError:
            space = Workspace(self.library)
        try:
            if space.arena_bytes < plan.arena_bytes:
                space.grow(min(plan.words[0], plan.arena_bytes + _SPARE))
            if self._threads > 1 and space.process != os.getpid():
                space.session.pool, space.process = native.pool(self._threads), os.getpid()
            space.session.seconds = None if seconds is None else seconds.ctypes.data
            if stream:
                space.session.stream[:] = stream

            def extend(needed: int) -> None:
                space.grow(2 * needed - plan.arena_bytes, keep=True)

            passed: list[Any] = arrays + results
            if self._containers:
                passed = [None if isinstance(each, Absent) else each for each in passed]
            if self._call(space.address, plan.address, passed, extend):
                raise self._error(Fault.from_buffer_copy(space.session.fault), arrays)
            if None in plan.shapes:
                for k, port in enumerate(self._outputs):
                    if plan.shapes[k] is None:
                        results[k] = space.result(k, port.dtype, len(port.shape or ()))
            return results
        finally:
            self._idle.append(space)

    def _error(self, fault: Fault, arrays: Sequence[Array]) -> Exception:
        choice = self.manifest.requirements[fault.check].choice if fault.check >= 0 else None
        return WrongAssumption(choice, fault) if choice else refusal(self.library, fault, arrays)
