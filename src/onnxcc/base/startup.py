"""Speeds up importing the compiler for a first compile, and cleans up after that."""

import ctypes
import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the cycle collector, which would rescan a growing heap again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def memory_returned() -> Iterator[None]:
    """Give the system back what the block leaves behind, such as a compile's copy of the weights.

    With the collector paused throughout, all of that is in its youngest generation.
    """
    with collector_paused():
        yield
        gc.collect(0)
    ctypes.CDLL(None).malloc_trim(0)


class _LazySympy(ModuleType):
    """A proxy for SymPy that imports the real module on first use."""

    # onnx_ir puts these functions in a table as it is imported.
    _TABLED = ("Max", "Min", "Mod", "floor", "sqrt")

    def __getattr__(self, name: str) -> Any:
        if name in self._TABLED:
            return lambda *arguments: getattr(self._real(), name)(*arguments)
        return getattr(self._real(), name)

    def _real(self) -> ModuleType:
        self.withdraw()
        return importlib.import_module(self.__name__)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            sys.modules.pop(self.__name__, None)


@contextmanager
def importing() -> Iterator[None]:
    """A block in which to import the compiler.

    onnx_ir imports SymPy, which takes as long as all other imports together, for symbolic shapes
    that onnxcc never uses. So onnx_ir, and no other package, gets a lazy proxy.
    """
    with collector_paused():
        if "onnx_ir" not in sys.modules:
            importlib.import_module("onnx")
            sys.modules.setdefault("sympy", lazy := _LazySympy("sympy"))
            try:
                importlib.import_module("onnx_ir")
            finally:
                lazy.withdraw()
        yield
