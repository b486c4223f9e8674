"""The functions of onnxruntime's module, and the settings that they keep for the process."""

import dataclasses
from types import ModuleType
from typing import Any, NoReturn

from onnxcc.base.errors import UsageError

__all__ = [
    "__version__", "create_and_register_allocator", "create_and_register_allocator_v2",
    "disable_telemetry_events", "enable_telemetry_events", "get_all_providers",
    "get_available_providers", "get_build_info", "get_device", "get_ep_devices",
    "get_version_string", "has_collective_ops", "preload_dlls", "print_debug_info",
    "register_execution_provider_library", "set_default_logger_callback",
    "set_default_logger_severity", "set_default_logger_verbosity", "set_global_thread_pool_sizes",
    "set_seed", "unregister_execution_provider_library",
]  # fmt: skip

__version__ = "1.32.0"  # of onnxruntime's interface, which is what programs compare with
CPU = "CPUExecutionProvider"


@dataclasses.dataclass
class Environment:
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # for every new session
    shared_threads: int = 0  # for sessions without `use_per_session_threads`
    real: ModuleType | None = None  # onnxruntime as it was, once `install` has changed it


ENVIRONMENT = Environment()


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def get_ep_devices() -> list[object]:
    """The devices of providers that can be added to a session. There are none."""
    return []


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"onnxcc, with the interface of onnxruntime {__version__}"


def print_debug_info() -> None:
    print(get_build_info())


def has_collective_ops() -> bool:
    return False


def set_seed(seed: int) -> None:
    """Seed the random operators of the sessions that are made from now on."""
    ENVIRONMENT.options["seed"] = seed % 2**64


def set_global_thread_pool_sizes(intra_op_num_threads: int, inter_op_num_threads: int) -> None:
    ENVIRONMENT.shared_threads = intra_op_num_threads


def register_execution_provider_library(*arguments: object) -> NoReturn:
    raise UsageError("onnxcc runs on the CPU, and has no other providers. Leave this call out.")


def without_effect(*arguments: object, **keywords: object) -> None:
    """Accept a setting for what onnxcc lacks: a log, telemetry, allocators or GPU libraries."""


create_and_register_allocator = create_and_register_allocator_v2 = without_effect
disable_telemetry_events = enable_telemetry_events = without_effect
preload_dlls = unregister_execution_provider_library = without_effect
set_default_logger_callback = without_effect
set_default_logger_severity = set_default_logger_verbosity = without_effect
