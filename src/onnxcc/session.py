"""onnxruntime's Python interface on onnxcc, for programs that change nothing but the import.

import onnxcc.session as onnxruntime
"""

import copy
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from onnxcc.base import sources
from onnxcc.base.errors import InputError, UsageError, nearest, quote
from onnxcc.base.options import Options

if TYPE_CHECKING:
    from onnxcc.base.dtypes import Array
    from onnxcc.runtime.manifest import Declared

_CPU = "CPUExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclasses.dataclass
class SessionOptions:
    """Only `intra_op_num_threads` has an effect. The others exist for compatibility."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    _entries: dict[str, str] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise UsageError(f"the session options have no entry {quote(key)}. Add it first.")
        return self._entries[key]

    def register_custom_ops_library(self, path: str) -> None:
        raise UsageError(
            f"{quote(path)} holds operators for onnxruntime, which onnxcc cannot call. "
            "Define them in a plug-in, and pass plugin=... to InferenceSession."
        )


@dataclasses.dataclass
class RunOptions:
    """These set onnxruntime's logging, and have no effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""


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


def get_available_providers() -> list[str]:
    return [_CPU]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(level: int) -> None:
    """onnxcc keeps no log, so this has no effect."""


def _argument(declared: Declared) -> NodeArg:
    kind = declared.type if "(" in declared.type else f"tensor({declared.type})"
    return NodeArg(declared.name, kind, list(declared.shape or ()))


class InferenceSession:
    """A compiled model behind onnxruntime's calls. Further keywords are those of `compile`."""

    def __init__(
        self,
        path_or_bytes: object,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        disabled_optimizers: object = None,
        enable_fallback: object = None,
        **options: Any,
    ) -> None:
        from onnxcc.runtime.model import Model

        self._settings = SessionOptions() if sess_options is None else sess_options
        if not hasattr(self._settings, "intra_op_num_threads"):
            raise UsageError(
                f"sess_options is a {type(sess_options).__name__}. "
                "Give a SessionOptions, and pass providers by keyword."
            )
        options.setdefault("threads", max(self._settings.intra_op_num_threads, 0) or None)
        self.set_providers(providers, provider_options)
        self._source, self._options = sources.resolve(path_or_bytes), Options.of(**options)
        self.model = Model(self._source, self._options)
        names = [output.name for output in self.model.manifest.declared_outputs]
        self._positions = {name: position for position, name in enumerate(names)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Array]:
        """The named outputs in that order; or all of them, for None or an empty list."""
        if not output_names:
            return self.model.execute(input_feed)[1]
        if isinstance(output_names, str):
            raise InputError(f"run takes a list of output names. Write [{quote(output_names)}].")
        for name in output_names:
            if name not in self._positions:
                listed = f" The outputs are {', '.join(map(quote, self._positions))}."
                remedy = nearest(str(name), self._positions) or listed
                raise InputError(f"the model has no output {quote(name)}.{remedy}")
        results = self.model.execute(input_feed)[1]
        return [results[self._positions[name]] for name in output_names]

    def get_inputs(self) -> list[NodeArg]:
        return [_argument(each) for each in self.model.manifest.declared_inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_argument(each) for each in self.model.manifest.declared_outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default. `run` takes values for them too."""
        if not self.model.optional:
            return []
        from onnxcc.compiler import pipeline
        from onnxcc.runtime.manifest_builder import declaration

        defaults = pipeline.prepare(self._source, self._options).defaults
        return [_argument(declaration(v)) for v in defaults if v.name in self.model.optional]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**copy.deepcopy(self.model.manifest.metadata))

    def get_session_options(self) -> Any:
        return self._settings

    def get_providers(self) -> list[str]:
        return [_CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_CPU: {}}

    def set_providers(
        self,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Warn of any provider other than the CPU, as onnxruntime does of one that it lacks."""
        for provider in [providers] if isinstance(providers, str) else providers or ():
            if (name := provider if isinstance(provider, str) else provider[0]) != _CPU:
                warnings.warn(f"onnxcc has no {quote(name)}, and runs on the CPU", stacklevel=3)
