"""One build of a model, taken from the cache and ready to call."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnxcc.dtypes import Array
from onnxcc.errors import InputError
from onnxcc.options import Options
from onnxcc.runtime import cache, native
from onnxcc.runtime.explain import check_shapes, refusal
from onnxcc.runtime.manifest import Manifest, stamp
from onnxcc.runtime.native import Fault, Library, Plan, Status, Workspace
from onnxcc.sources import Source
from onnxcc.target import Target
from onnxcc.variant import Variant

_PLANS = 256  # sets of sizes whose plans are kept
_SPARE = 1 << 22  # arena for the buffers whose sizes hang on data, to begin with


class WrongAssumption(Exception):
    """The inputs call for the build that makes one choice the other way."""

    def __init__(self, choice: str, error: InputError) -> None:
        self.choice, self.error = choice, error


def load(
    source: Source, digest: str, options: Options, variant: Variant, target: Target
) -> Library | Manifest:
    """A manifest alone says what more must be known before there can be a library."""
    home = source.path.parent if source.path else Path()

    def build(folder: Path) -> None:
        from onnxcc.runtime.building import build_model

        build_model(source, options, variant, target, folder)

    def fresh(folder: Path) -> bool:
        return all(
            stamp(home / name) == old for name, old in Manifest.load(folder).external.items()
        )

    parts = (
        digest,
        options.fingerprint(),
        variant.fingerprint(),
        target,
        cache.toolchain_fingerprint(),
    )
    with cache.entry(repr(parts), build, fresh) as folder:
        manifest = Manifest.load(folder)
        return manifest if manifest.needs else Library(folder, manifest)


class Executable:
    """Several threads may call it at once: each call takes a workspace for itself."""

    def __init__(self, library: Library, threads: int) -> None:
        self.library, self.manifest, self._threads = library, library.manifest, threads
        self._call = native.glue().onnxcc_call
        self._types = [port.dtype for port in self.manifest.outputs]
        self._plans: dict[object, Plan] = {}
        self._idle: list[Workspace] = []

    def plan(self, arrays: Sequence[Array]) -> Plan:
        key: object = tuple([array.shape for array in arrays])
        if self.manifest.deciding:
            key = (key, *[arrays[k].tobytes() for k in self.manifest.deciding])
        if (plan := self._plans.get(key)) is None:
            check_shapes(self.manifest, arrays)
            outcome = self.library.plan([array.shape for array in arrays], arrays, self._threads)
            if isinstance(outcome, Fault):
                raise self._error(outcome, arrays, planning=True)
            if len(self._plans) >= _PLANS:
                self._plans.clear()
            plan = self._plans[key] = outcome
        return plan

    def run(self, arrays: list[Array], seconds: Array | None = None) -> list[Array]:
        """`seconds`, if given, has each step's time added to it."""
        plan = self.plan(arrays)
        try:
            results = [
                np.empty(shape or (), dtype) for shape, dtype in zip(plan.shapes, self._types)
            ]
        except (MemoryError, ValueError):
            raise InputError(f"outputs of the shapes {plan.shapes} do not fit in memory") from None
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
            while status := self._call(space.address, plan.address, arrays + results):
                if status != Status.SMALL_ARENA:
                    raise self._error(space.session.fault, arrays, planning=False)
                space.grow(2 * space.session.fault.values[0] - plan.arena_bytes)
            if None in plan.shapes:
                for k, port in enumerate(self.manifest.outputs):
                    if plan.shapes[k] is None:
                        results[k] = space.result(k, port.dtype, len(port.shape or ()))
            return results
        finally:
            self._idle.append(space)

    def _error(self, fault: Fault, arrays: Sequence[Array], planning: bool) -> Exception:
        choice = self.manifest.requirements[fault.check].choice if fault.check >= 0 else None
        error = refusal(self.library, fault, arrays, search=planning and not choice)
        return WrongAssumption(choice, error) if choice else error
