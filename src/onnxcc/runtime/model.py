"""A compiled model, as users call it."""

import dataclasses
import itertools
import os
from collections.abc import Container, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxcc.base import wire
from onnxcc.base.arrays import Port, coerce, coerce_value
from onnxcc.base.containers import OtherShapes
from onnxcc.base.dtypes import Array
from onnxcc.base.errors import InputError, ModelError, UnsupportedError, UsageError, quote
from onnxcc.base.options import NATIVE, Options
from onnxcc.base.sources import Source
from onnxcc.base.variant import ResultTypeMismatch, Variant
from onnxcc.runtime import diagnostics
from onnxcc.runtime.caches import Caches, dense
from onnxcc.runtime.cpus import available_cpus
from onnxcc.runtime.executable import Executable, Stream, WrongAssumption
from onnxcc.runtime.file_hashes import changed, with_hash
from onnxcc.runtime.loader import load
from onnxcc.runtime.manifest import Manifest
from onnxcc.runtime.state import Stateful
from onnxcc.targets import find_target, runs_here

if TYPE_CHECKING:
    from onnxcc.runtime.partitioned import PartitionedModel

_BUILDS = 64  # the most variants that stay loaded
_ATTEMPTS = 256  # the most variants that one run may try


def suggesting_backends(error: UnsupportedError) -> str:
    """An error's text with a hint about --backends, placed before any plug-in template."""
    remedy = "Or let onnxruntime run what onnxcc cannot, with --backends native,onnxruntime."
    return f"{str(error).removesuffix(error.skeleton)}\n  {remedy}{error.skeleton}"


class _RandomStreams:
    """Gives each run of a model with random operators its seed and its number."""

    def __init__(self, seed: int | None) -> None:
        self.start(seed)

    def start(self, seed: int | None) -> None:
        self._seed, self._runs = seed, itertools.count()

    def next_run(self) -> Stream:
        """Without a seed from the caller each run gets a new one, so forked processes differ."""
        seed = int.from_bytes(os.urandom(8)) if self._seed is None else self._seed
        return Stream(seed, next(self._runs))


class Model:
    """Call `run` with any sizes that the model allows, from any number of threads."""

    def __init__(self, source: Source, options: Options) -> None:
        self._target = find_target(options.target)
        if not runs_here(self._target):
            raise UsageError(
                f"this processor cannot run code for {self._target.name}. Leave the target as host."
            )
        self._source, self._given_options, self._options = with_hash(source), options, options
        if options.plugin:
            from onnxcc.custom import with_plugins_loaded

            self._options = with_plugins_loaded(options)
        self.threads = options.threads or available_cpus()
        first = self._native() if options.backends == NATIVE else self._partitioned()
        self._builds = {Variant(): first}
        self._start = Variant(), first
        self.manifest = first if isinstance(first, Manifest) else first.manifest
        self._inputs = first.seen_inputs if isinstance(first, Manifest) else first.inputs
        self._plain = not self.manifest.containers.inputs
        self._names = {port.name for port in self._inputs}
        self._overriding: dict[frozenset[str], Model] = {}
        self._streams = _RandomStreams(options.seed)

    def _native(self) -> Executable | Manifest | PartitionedModel:
        try:
            return load(self._source, self._options, Variant(), self._target, self.threads)
        except UnsupportedError as error:
            # A chained error comes from loading the file, where another backend cannot help.
            if not isinstance(error.__cause__, UnsupportedError):
                error.args = (suggesting_backends(error),)
            raise

    def _partitioned(self) -> Executable | Manifest | PartitionedModel:
        from onnxcc import backends
        from onnxcc.runtime.partitioned import PartitionedModel

        choices = backends.choose(self._options.backends)
        self._options = dataclasses.replace(self._options, backends=NATIVE)
        if choices[0] == backends.NATIVE:
            with suppress(UnsupportedError):
                whole = self._native()
                # If the inputs' ranks are unknown, its operators have not been checked yet.
                if not (isinstance(whole, Manifest) and "rank" in whole.needs.values()):
                    return whole
        return PartitionedModel(
            self._source, self._options, choices, self.threads, lambda *a: Model(*a).run
        )

    @property
    def inputs(self) -> list[Port]:
        """The name, type and shape of each input. A size that is not fixed is a symbol's name."""
        return list(self._inputs)

    @property
    def outputs(self) -> list[Port]:
        """Like `inputs`, with expressions for sizes. Empty if it is compiled per rank or value."""
        return self.manifest.seen_outputs

    @cached_property
    def optional(self) -> frozenset[str]:
        """The names of the inputs that have defaults. `run` takes values for these too."""
        names = frozenset(wire.inputs_with_defaults(self._source.encoded()))
        return names - self._names - set(self._options.override)

    def __repr__(self) -> str:
        return f"<onnxcc model {quote(self._source.label)}>"

    def __reduce__(self) -> tuple[type[Model], tuple[Source, Options]]:
        return Model, (self._source, self._given_options)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, in the graph's order. They are the caller's to keep."""
        return self.run_with(feed, None)

    def run_with(self, feed: Mapping[str, Any], caches: Caches | None) -> dict[str, Array]:
        """Like `run`, for a stream whose key-value caches may be updated in place."""
        executable, results = self.execute(feed, caches)
        return {port[0]: result for port, result in zip(executable.manifest.outputs, results)}

    def with_state(
        self, links: Mapping[str, str], initial: Mapping[str, Any] | None = None
    ) -> Stateful:
        """A runner that feeds outputs back into inputs: `links` names each such input's output.

        A state that `initial` leaves out starts as zeros, or as None or an empty list.
        """
        return Stateful(self, links, initial or {})

    def execute(
        self, feed: Mapping[str, Any], caches: Caches | None = None
    ) -> tuple[Executable | PartitionedModel, list[Array]]:
        """Run the build variant that suits the inputs. Returns it, and its results by position."""
        extra = isinstance(feed, Mapping) and not self._names.issuperset(feed)
        if extra and (given := self.optional.intersection(feed)):
            return self._with_overrides(given).execute(feed, caches)
        arrays = self.arrays(feed, caches.owned(feed) if caches else ())
        variant, build = self._start
        tried: list[Variant] = []
        stream = None  # shared by all attempts, since random values may select the variant
        while True:
            tried.append(variant)
            if isinstance(build, Manifest):
                variant = self._specialised(variant, build, arrays)
                reason = "no build suits them"
            else:
                try:
                    if build.manifest.draws_random and isinstance(build, Executable):
                        stream = stream or self._streams.next_run()
                    if caches:
                        if isinstance(build, Executable) and build.takes_caches:
                            return build, caches.run(build, arrays, stream)
                        arrays = dense(arrays)
                    if stream and isinstance(build, Executable):
                        return build, build.run(arrays, stream=stream)
                    return build, build.run(arrays)
                except WrongAssumption as wrong:
                    flipped = frozenset(build.manifest.flipped) ^ {wrong.choice}
                    variant = dataclasses.replace(variant, flipped=flipped)
                    reason = wrong.fault.text()
                except OtherShapes as misfit:  # which onnxruntime does not hold against a sequence
                    variant = variant.specialized(
                        {misfit.name: "rank"}, {misfit.name: misfit.tensors}
                    )
                    reason = str(misfit)
                except ResultTypeMismatch as other:
                    variant, reason = variant.with_results(other.node, other.kinds), str(other)
            if variant in tried or len(tried) > _ATTEMPTS:
                raise InputError(f"the model cannot take these inputs\n  {reason}.")
            build = self._build(variant)
            if variant == Variant(results=variant.results):  # likely to hold for the next run too
                self._start = variant, build

    def reseed(self, seed: int | None) -> None:
        """Start the random operators' series again, as if just loaded with this `seed`."""
        self._streams.start(Options(seed=seed).seed)

    def _with_overrides(self, names: frozenset[str]) -> Model:
        """A model that takes these defaults as inputs. This one has them folded in, for speed."""
        if (model := self._overriding.get(names)) is None:
            override, backends = (*self._options.override, *names), self._given_options.backends
            options = dataclasses.replace(self._options, override=override, backends=backends)
            if len(self._overriding) >= _BUILDS:
                self._overriding.clear()
            model = Model(self._source, options)
            self._refuse_other_weights(model.manifest)
            model._streams = self._streams
            self._overriding[names] = model
        return model

    def _refuse_other_weights(self, manifest: Manifest) -> None:
        for name, version in manifest.external.items():
            if version != self.manifest.external.get(name, version):
                raise changed(name)

    def _specialised(self, variant: Variant, manifest: Manifest, arrays: list[Array]) -> Variant:
        # A build for the given shape would accept any.
        diagnostics.check_declared(self._inputs, arrays)
        feed = {port.name: array for port, array in zip(self._inputs, arrays)}
        return variant.specialized(manifest.needs, feed)

    def _build(self, variant: Variant) -> Executable | Manifest | PartitionedModel:
        if (build := self._builds.get(variant)) is None:
            try:
                build = load(self._source, self._options, variant, self._target, self.threads)
            except ModelError as error:  # it compiled before these inputs were seen
                raise InputError(f"the model cannot take these inputs\n  {error}") from error
            self._refuse_other_weights(build if isinstance(build, Manifest) else build.manifest)
            if len(self._builds) >= _BUILDS:
                self._builds.clear()
            self._builds[variant] = build
        return build

    def arrays(self, feed: Mapping[str, Any], as_given: Container[str] = ()) -> list[Array]:
        """The inputs in the graph's order, in the form that the generated code reads."""
        ports, arrays = self._inputs, []
        if not self._plain:
            return self._values(feed)
        try:
            for port in ports:
                value = feed[port[0]]
                ready = type(value) is np.ndarray and value.dtype == port[1]
                if not (ready and (flags := value.flags).c_contiguous and flags.aligned):
                    value = value if port[0] in as_given else coerce(port, value)
                arrays.append(value)
            if len(feed) == len(ports):
                return arrays
        except KeyError, TypeError, IndexError:
            pass
        raise diagnostics.misnamed([port.name for port in ports], feed)

    def _values(self, feed: Mapping[str, Any]) -> list[Any]:
        """Like `arrays`, with a list for a sequence, and None for an optional input left out."""
        if isinstance(feed, Mapping):
            feed = {**{port.name: None for port in self._inputs if port.optional}, **feed}
            if feed.keys() == self._names:
                return [coerce_value(port, feed[port.name]) for port in self._inputs]
        raise diagnostics.misnamed([port.name for port in self._inputs], feed)
