"""InferenceSession: a compiled model behind onnxruntime's calls."""

import copy
import dataclasses
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxcc import api
from onnxcc.base import sources
from onnxcc.base.errors import (
    Error,
    InputError,
    ModelError,
    UnsupportedError,
    UsageError,
    nearest,
    quote,
)
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.session.environment import CPU, ENVIRONMENT, without_effect
from onnxcc.session.errors import Kind, also
from onnxcc.session.profile import Profile
from onnxcc.session.settings import Overrides, SessionOptions, overrides_of
from onnxcc.session.values import IOBinding, OrtMemoryInfo, OrtValue, unwrapped, wrapped

if TYPE_CHECKING:
    from onnxcc.runtime.manifest import Declared

__all__ = ["InferenceSession", "ModelMetadata", "NodeArg"]

type Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

_OWN_KEYWORDS = {field.name for field in dataclasses.fields(Options)}
_THEIR_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


@dataclasses.dataclass(frozen=True)
class NodeArg:
    """An input or an output. A dynamic size is its name in the file, or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _argument(declared: Declared) -> NodeArg:
    kind = declared.type if "(" in declared.type else f"tensor({declared.type})"
    return NodeArg(declared.name, kind, list(declared.shape or ()))


def _compile_options(settings: Any, keywords: Mapping[str, Any]) -> Options:
    """Like onnxruntime, a session goes on after a keyword that it does not know."""
    for name in keywords.keys() - _OWN_KEYWORDS - _THEIR_KEYWORDS:
        remedy = nearest(name, [*_OWN_KEYWORDS, "providers", "sess_options"])
        warnings.warn(f"InferenceSession ignores the keyword {quote(name)}.{remedy}", stacklevel=3)
    shared = not getattr(settings, "use_per_session_threads", True)
    threads = ENVIRONMENT.shared_threads if shared else settings.intra_op_num_threads
    own = {name: value for name, value in keywords.items() if name in _OWN_KEYWORDS}
    return Options.of(**ENVIRONMENT.options | ({"threads": threads} if threads > 0 else {}) | own)


def _as_configured(source: Source, settings: Any) -> Source:
    if source.path is None:
        with suppress(RuntimeError):  # there is no such entry
            folder = Path(settings.get_session_config_entry(_WEIGHTS_FOLDER)).absolute()
            source = Source(source.label, folder / "model.onnx", source.data)
    if (overrides := overrides_of(settings)) == Overrides():
        return source
    from onnxcc.session.overriding import overridden

    return overridden(source, overrides)


def _kinds_on_loading(error: Error, given: object) -> tuple[Kind, ...]:
    """The types that onnxruntime raises for the same fault. It has several for a bad graph."""
    if isinstance(error, UnsupportedError):
        return "Fail", "InvalidGraph", "NotImplemented"
    if not isinstance(error, ModelError):
        return ("Fail", "InvalidArgument")
    from onnxcc.frontend.graph.parser import parse

    if isinstance(given, str | os.PathLike) and not os.path.exists(given):
        return ("NoSuchFile",)
    try:
        parse(sources.resolve(given).encoded()[:])
    except Error:
        return ("InvalidProtobuf",)
    return "Fail", "InvalidArgument", "InvalidGraph"


def _raise_if_terminated(run_options: Any) -> None:
    if run_options.terminate:
        message = "the run was ended, as its options have the terminate flag set to true."
        raise also(UsageError(message), "Fail")


class InferenceSession:
    """Further keywords are those of `compile`.

    The attributes with onnxruntime's private names are here because libraries read them.
    """

    def __init__(
        self,
        path_or_bytes: object,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **keywords: Any,
    ) -> None:
        from onnxcc.runtime.model import Model

        settings = self._sess_options = SessionOptions() if sess_options is None else sess_options
        if not hasattr(settings, "intra_op_num_threads"):
            problem = f"sess_options is a {type(settings).__name__}."
            remedy = "Give a SessionOptions, and pass providers by keyword."
            raise also(UsageError(f"{problem} {remedy}"), TypeError)
        self._profile = Profile(settings.profile_file_prefix) if settings.enable_profiling else None
        self._providers = [CPU]
        InferenceSession.set_providers(self, providers, provider_options)
        self._compile_options = _compile_options(settings, keywords)
        source = None
        try:
            source = sources.resolve(path_or_bytes)
            self._source = _as_configured(source, settings)
            self.model = self._compiled = Model(self._source, self._compile_options)
        except Error as error:
            wrong_type = source is None and isinstance(error, UsageError)
            kinds = (TypeError,) if wrong_type else _kinds_on_loading(error, path_or_bytes)
            raise also(error, *kinds) from error.__cause__
        is_path = isinstance(path_or_bytes, str | os.PathLike) and os.path.exists(source.label)
        self._model_path = source.label if is_path else source.path and str(source.path)
        self._model_bytes = source.data
        manifest = self._compiled.manifest
        self._inputs_meta = list(map(_argument, manifest.declared_inputs))
        self._outputs_meta = list(map(_argument, manifest.declared_outputs))
        self._model_meta = InferenceSession.get_modelmeta(self)
        self._positions = {output.name: k for k, output in enumerate(self._outputs_meta)}
        if settings.optimized_model_filepath:
            api.simplify(self._source, settings.optimized_model_filepath)
        if self._profile:
            self._profile.add("session_initialization", self._profile.start_ns)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs in that order; or all of them, for None or an empty list."""
        positions = self._positions_of(output_names) if output_names else None
        try:
            if run_options is None and self._profile is None:
                results = self._compiled.execute(input_feed)[1]
            else:
                results = self._watched_run(input_feed, run_options)
        except InputError as error:
            raise also(error, *self._kinds_on_running(input_feed)) from error.__cause__
        return results if positions is None else [results[k] for k in positions]

    def _positions_of(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            message = f"run takes a list of output names. Write [{quote(names)}]."
            raise also(InputError(message), TypeError)
        try:
            return [self._positions[name] for name in names]
        except KeyError as error:
            name, listed = str(error.args[0]), ", ".join(map(quote, self._positions))
            remedy = nearest(name, self._positions) or f" The outputs are {listed}."
            message = f"the model has no output {quote(name)}.{remedy}"
            raise also(InputError(message), "InvalidArgument") from None

    def _watched_run(self, feed: Mapping[str, Any], run_options: Any) -> list[Any]:
        from onnxcc.runtime.native import watcher

        watch = (
            without_effect if run_options is None else partial(_raise_if_terminated, run_options)
        )
        watch()
        begun = time.time_ns()
        with watcher.set(watch):
            results = self._compiled.execute(feed)[1]
        if self._profile:
            self._profile.add("model_run", begun)
        return results

    def _kinds_on_running(self, feed: Mapping[str, Any]) -> tuple[Kind, ...]:
        """The types that onnxruntime raises. It has several for a fault inside a node."""
        if not isinstance(feed, Mapping):
            return (TypeError,)
        needed = [each for each in self._inputs_meta if not each.type.startswith("optional")]
        if any(each.name not in feed for each in needed):
            return (ValueError,)
        return "InvalidArgument", "Fail", "RuntimeException"

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        feed = {name: unwrapped(value) for name, value in input_dict_ort_values.items()}
        return list(map(wrapped, InferenceSession.run(self, output_names, feed, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, which calls back with the results, `user_data` and any error."""

        def work(feed: Mapping[str, Any]) -> None:
            try:
                results, problem = InferenceSession.run(self, output_names, feed, run_options), ""
            except Error as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if iobinding.session is not self:
            message = "this IOBinding belongs to another session. Make one with io_binding."
            raise also(UsageError(message), ValueError)
        if not iobinding.outputs:
            raise also(UsageError("no output is bound. Call bind_output first."), RuntimeError)
        feed = {name: unwrapped(value) for name, value in iobinding.inputs.items()}
        try:
            results = InferenceSession.run(self, list(iobinding.outputs), feed, run_options)
        except Error as error:
            raise also(error, RuntimeError) from error.__cause__
        iobinding.deliver(results)

    def create_ortvalue_from_shape_and_type(self, *arguments: Any, **keywords: Any) -> Any:
        return wrapped(OrtValue.ortvalue_from_shape_and_type(*arguments, **keywords).numpy())

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default. `run` takes values for them too."""
        if not self._compiled.optional:
            return []
        from onnxcc.compiler import pipeline
        from onnxcc.runtime.manifest_builder import declaration

        defaults = pipeline.prepare(self._source, self._compile_options).defaults
        return [_argument(declaration(v)) for v in defaults if v.name in self._compiled.optional]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**copy.deepcopy(self._compiled.manifest.metadata))

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self._inputs_meta]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self._outputs_meta]

    def get_input_epdevices(self) -> list[None]:
        return [None for _ in self._inputs_meta]

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Warn of any provider other than the CPU, as onnxruntime does of one that it lacks."""
        for provider in [providers] if isinstance(providers, str) else providers or ():
            if (name := provider if isinstance(provider, str) else provider[0]) != CPU:
                warnings.warn(f"onnxcc has no {quote(name)}, and runs on the CPU", stacklevel=3)

    def end_profiling(self) -> str:
        """Write the profile, and return the file's name. Without a profile the name is empty."""
        profile, self._profile = self._profile, None
        return profile.save() if profile else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.start_ns if self._profile else 0

    def get_tuning_results(self) -> list[object]:
        return []

    # These concern other providers, and the way back from them to the CPU's.
    disable_fallback = enable_fallback = set_ep_dynamic_options = without_effect
    release_captured_graph = set_tuning_results = without_effect
