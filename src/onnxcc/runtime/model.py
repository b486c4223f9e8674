"""A compiled model, as users call it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxcc.data.arrays import Port, coerce
from onnxcc.dtypes import Array
from onnxcc.errors import InputError, UsageError, nearest, quote
from onnxcc.options import Options
from onnxcc.runtime.executable import Executable, WrongAssumption, load
from onnxcc.runtime.manifest import Manifest
from onnxcc.sources import Source
from onnxcc.target import find_target, runs_here
from onnxcc.variant import Variant

_BUILDS = 64  # variants that stay loaded
_FLIPS = 64  # assumptions that one run may overturn


class Model:
    """Call `run` with any sizes that the model allows, from any number of threads."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._options, self._digest = source, options, source.digest()
        self._target = find_target(options.target)
        if not runs_here(self._target):
            raise UsageError(
                f"this processor cannot run code for {self._target.name}. Leave the target as host."
            )
        self.threads = len(os.sched_getaffinity(0)) if options.threads is None else options.threads
        if self.threads < 1:
            raise UsageError(f"threads is {self.threads}. Give 1 or more.")
        self._builds: dict[Variant, Executable | Manifest] = {}
        self._first = self._build(Variant())
        self._manifest = self._first if isinstance(self._first, Manifest) else self._first.manifest

    @property
    def inputs(self) -> list[Port]:
        """The name, type and shape of each input. A size that is not fixed is a symbol's name."""
        return self._manifest.inputs

    @property
    def outputs(self) -> list[Port]:
        """Likewise, with expressions for sizes. Empty if they depend on an input's rank or value."""
        return self._manifest.outputs

    def __reduce__(self) -> tuple[type[Model], tuple[Source, Options]]:
        return Model, (self._source, self._options)

    def _build(self, variant: Variant) -> Executable | Manifest:
        if (build := self._builds.get(variant)) is None:
            loaded = load(self._source, self._digest, self._options, variant, self._target)
            if len(self._builds) >= _BUILDS:
                self._builds.clear()
            build = loaded if isinstance(loaded, Manifest) else Executable(loaded, self.threads)
            self._builds[variant] = build
        return build

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, in the graph's order. They are the caller's to keep."""
        executable, results = self.execute(feed)
        return {port[0]: result for port, result in zip(executable.manifest.outputs, results)}

    def execute(self, feed: Mapping[str, Any]) -> tuple[Executable, list[Array]]:
        """The build that suits the inputs, and its results by position."""
        arrays = self.arrays(feed)
        build, variant, flips = self._first, _PLAIN, 0
        while True:
            if isinstance(build, Manifest):
                names = (port.name for port in self.inputs)
                variant = variant.knowing(build.needs, dict(zip(names, arrays)))
            else:
                try:
                    return build, build.run(arrays)
                except WrongAssumption as wrong:
                    if (flips := flips + 1) > _FLIPS:
                        raise wrong.error from None
                    variant = variant.flip(wrong.choice)
            build = self._build(variant)

    def arrays(self, feed: Mapping[str, Any]) -> list[Array]:
        """The inputs in the graph's order, in the form that the generated code reads."""
        ports, arrays = self._manifest.inputs, []
        try:
            for port in ports:
                value = feed[port[0]]
                ready = type(value) is np.ndarray and value.dtype == port[1]
                if not (ready and (flags := value.flags).c_contiguous and flags.aligned):
                    value = coerce(port, value)
                arrays.append(value)
        except (KeyError, TypeError, IndexError):
            raise self._misnamed(feed) from None
        if len(feed) != len(ports):
            raise self._misnamed(feed)
        return arrays

    def _misnamed(self, feed: object) -> InputError:
        names = [port.name for port in self.inputs]
        listed = f"The inputs are {', '.join(map(quote, names))}." if names else "It has no inputs."
        if not isinstance(feed, Mapping):
            return InputError(
                f"run takes a dict of arrays by name, not {type(feed).__name__}. {listed}"
            )
        for name in feed:
            if name not in names:
                return InputError(
                    f"the model has no input {quote(name)}.{nearest(str(name), names) or f' {listed}'}"
                )
        missing = [name for name in names if name not in feed]
        return InputError(f"no value is given for {', '.join(map(quote, missing))}. {listed}")


_PLAIN = Variant()
