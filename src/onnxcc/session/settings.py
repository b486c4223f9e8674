"""SessionOptions and RunOptions, with their enumerations."""

import dataclasses
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from onnxcc.base.errors import UsageError, quote
from onnxcc.session.environment import without_effect
from onnxcc.session.errors import also

__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel",
    "OrtExecutionProviderDevicePolicy", "RunOptions", "SessionOptions",
]  # fmt: skip


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtExecutionProviderDevicePolicy(IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


@dataclasses.dataclass
class Overrides:
    """What a SessionOptions changes in a model."""

    sizes_by_name: dict[str, int] = dataclasses.field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = dataclasses.field(default_factory=dict)
    initializers: dict[str, Any] = dataclasses.field(default_factory=dict)
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)  # of external data, by name


# onnxruntime's own SessionOptions has no attributes to hold them, and no way to read them back.
_OVERRIDES_OF_OTHERS: WeakKeyDictionary[object, Overrides] = WeakKeyDictionary()


def overrides_of(settings: object) -> Overrides:
    if isinstance(settings, SessionOptions):
        return settings._overrides
    return _OVERRIDES_OF_OTHERS.setdefault(settings, Overrides())


class Overriding:
    """The methods that record overrides. `install` adds them to onnxruntime's own class too."""

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        overrides_of(self).sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        overrides_of(self).sizes_by_denotation[denotation.lower()] = size

    def add_initializer(self, name: str, value: object, /) -> None:
        overrides_of(self).initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[object], /) -> None:
        overrides_of(self).initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[bytes], lengths: Sequence[int], /
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            overrides_of(self).files[name] = bytes(buffer)[:length]


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise also(
            UsageError(f"the options have no entry {quote(key)}. Add it first."), RuntimeError
        )
    return entries[key]


@dataclasses.dataclass
class SessionOptions(Overriding):
    """Of the fields, only the threads, the profile and the optimized file have an effect."""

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
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    profile_file_prefix: str = "onnxruntime_profile_"
    use_per_session_threads: bool = True
    _entries: dict[str, str] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _overrides: Overrides = dataclasses.field(default_factory=Overrides, init=False, repr=False)

    add_provider = add_provider_for_devices = without_effect
    set_provider_selection_policy = set_provider_selection_policy_delegate = without_effect
    set_ep_context_data_read_func = clear_ep_context_data_read_func = without_effect
    set_load_cancellation_flag = without_effect

    def has_providers(self) -> bool:
        return False

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise UsageError(
            f"{quote(path)} holds operators for onnxruntime, which onnxcc cannot call. "
            "Define them in a plug-in, and pass plugin=... to InferenceSession."
        )


@dataclasses.dataclass
class RunOptions:
    """Setting `terminate`, from any thread, ends the runs that have these options."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False
    _entries: dict[str, str] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        raise UsageError("onnxcc cannot read LoRA adapters. Give their weights as inputs to run.")
