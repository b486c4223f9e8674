"""Makes the sessions of every library that imports onnxruntime onnxcc's."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxcc.base.options import Options
from onnxcc.extras import ORIGINAL, import_onnxruntime
from onnxcc.session import environment, errors, inference, settings, values
from onnxcc.session.environment import ENVIRONMENT
from onnxcc.session.inference import InferenceSession

__all__ = ["capi", "install"]

_NAME = "onnxruntime"
_INTERFACE = {
    name: getattr(module, name)
    for module in (environment, inference, settings, values)
    for name in module.__all__
}
# What replaces the real package's own. Its options, values and errors serve as they are.
_REPLACED = ("InferenceSession", "IOBinding", "get_available_providers", "get_device", "set_seed")
_PARTS_OF_CAPI = {
    "onnxruntime_pybind11_state": _INTERFACE | errors.TYPES,
    "_pybind_state": _INTERFACE | errors.TYPES,
    "onnxruntime_inference_collection": _INTERFACE,
}


def _module(name: str, members: dict[str, Any]) -> ModuleType:
    module = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members)
    return module


capi = _module(
    f"{_NAME}.capi",
    {name: _module(f"{_NAME}.capi.{name}", members) for name, members in _PARTS_OF_CAPI.items()},
)


def install(**options: Any) -> None:
    """From now on, `onnxruntime.InferenceSession` is onnxcc's, in whatever module it is used.

    Call it before or after the imports of onnxruntime. If that package is absent, a stand-in takes
    its place. The keywords are those of `compile`, and apply to every new session.
    """
    Options.of(**options)
    ENVIRONMENT.options.update(options)
    if getattr(sys.modules.get(_NAME), "InferenceSession", None) is InferenceSession:
        return
    if importlib.util.find_spec(_NAME):
        _take_over(import_onnxruntime())
    else:
        _stand_in()


def _take_over(package: Any) -> None:
    real = package.InferenceSession
    subclasses = real.__subclasses__()
    original = _module(
        _NAME, vars(package) | {"InferenceSession": type(real.__name__, (real,), {})}
    )
    ENVIRONMENT.real = original
    setattr(package, ORIGINAL, original)

    # Names that were imported earlier. Inside the real package they stay, for its own sessions.
    replacements = {id(getattr(package, name)): _INTERFACE[name] for name in _REPLACED}
    for module_name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and module is not original and not _is_part(module_name):
            members = object.__getattribute__(module, "__dict__")  # which wakes no lazy module
            for name, member in list(members.items()):
                if id(member) in replacements:
                    members[name] = replacements[id(member)]
    for subclass in subclasses:
        if not _is_part(subclass.__module__):
            subclass.__bases__ = tuple(replacements.get(id(b), b) for b in subclass.__bases__)

    def dispatch(cls: type, *arguments: Any, **keywords: Any) -> object:
        """Make a session of whichever class the caller should get, through either name.

        onnxruntime's own tools, such as its optimizer, keep its sessions.
        """
        if arguments or keywords:
            inside = _is_part(sys._getframe(1).f_globals.get("__name__", ""))
            if cls is (InferenceSession if inside else real):
                return (original.InferenceSession if inside else InferenceSession)(
                    *arguments, **keywords
                )
        return object.__new__(cls)

    real.__new__ = InferenceSession.__new__ = staticmethod(dispatch)  # type: ignore[assignment]
    for name, record in vars(settings.Overriding).items():
        if name.startswith("add_") and hasattr(package.SessionOptions, name):
            setattr(
                package.SessionOptions, name, _both(getattr(package.SessionOptions, name), record)
            )


def _is_part(module_name: str) -> bool:
    """Whether a module is one of those inside onnxruntime's package."""
    return module_name.startswith(f"{_NAME}.")


def _both(first: Callable[..., None], second: Callable[..., None]) -> Callable[..., None]:
    def method(*arguments: object) -> None:
        first(*arguments)
        second(*arguments)

    return method


def _stand_in() -> None:
    """Supply the package, and its record of installation, which some libraries look for."""
    from importlib.metadata import Distribution, DistributionFinder

    class Installed(Distribution):
        def read_text(self, filename: str) -> str | None:
            about = f"Name: {_NAME}\nVersion: {environment.__version__}\n"
            return {"METADATA": about, "top_level.txt": _NAME}.get(filename)

        def locate_file(self, path: Any) -> Path:
            return Path(path)

    class Finder(DistributionFinder):
        def find_spec(self, *arguments: object) -> None:
            return None

        def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
            if getattr(context, "name", None) in (None, _NAME):
                yield Installed()

    sys.meta_path.append(Finder())
    helper = _module(f"{_NAME}.transformers.io_binding_helper", {"TypeHelper": _TypeHelper})
    transformers = _module(f"{_NAME}.transformers", {"io_binding_helper": helper})
    parts = [getattr(capi, name) for name in _PARTS_OF_CAPI]
    package = _module(
        _NAME, _INTERFACE | {"capi": capi, "transformers": transformers, ORIGINAL: None}
    )
    sys.modules.update(
        {each.__name__: each for each in (package, capi, *parts, transformers, helper)}
    )


class _TypeHelper:
    """From a NodeArg's type to NumPy's or PyTorch's, for libraries that bind memory."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        import onnx

        code = onnx.TensorProto.DataType.Value(ort_type.removeprefix("tensor(")[:-1].upper())
        return onnx.helper.tensor_dtype_to_np_dtype(code).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> object:
        name = _TypeHelper.ort_type_to_numpy_type(ort_type).__name__
        return getattr(importlib.import_module("torch"), name)
