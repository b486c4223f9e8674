"""The ctypes bindings: a model's loaded library, its C structures and its thread pool."""

import _ctypes
import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from ctypes import c_char_p, c_double, c_int, c_int64, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxcc.base import limits
from onnxcc.base.dtypes import Array
from onnxcc.base.errors import InputError
from onnxcc.runtime import cache as disk
from onnxcc.runtime.manifest import FAULT_VALUES, LIBRARY, WEIGHTS, Manifest

_HUGE_PAGE = 2 << 20


class CTensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("shape", c_int64 * limits.MAX_RANK))


class Fault(ctypes.Structure):
    _fields_ = (("message", c_char_p), ("check", c_int64), ("values", c_int64 * FAULT_VALUES))

    def text(self) -> str:
        first, *rest = self.message.decode().split("{}")
        return str(first + "".join(f"{value}{part}" for value, part in zip(self.values, rest)))


class Session(ctypes.Structure):
    """`session` of glue/python.c, which starts with the model's context."""

    _fields_ = (
        *(("weights", c_void_p), ("arena", c_void_p), ("arena_bytes", c_int64)),
        *((name, c_void_p) for name in ("parallel", "pool", "interrupted", "finished", "user")),
        *(("random", c_void_p), ("grow", c_void_p), ("uneven", c_void_p)),
        ("stream", c_uint64 * 2),
        *(("fault", Fault), ("run", c_void_p), ("tensors", c_void_p)),
        *((name, c_int64) for name in ("inputs", "arrays", "data_offset")),
        *(("seconds", c_void_p), ("clock", c_double), ("next_poll", c_double)),
        *(("thread", c_void_p), ("extend", c_void_p)),
    )


# A function that a long run calls now and then on its own thread. It raises to end the run.
watcher: ContextVar[Callable[[], None] | None] = ContextVar("watcher", default=None)


def _watch() -> None:
    if watch := watcher.get():
        watch()


@cache
def glue() -> ctypes.PyDLL:
    def build(folder: Path) -> None:
        from onnxcc.runtime.builder import build_glue

        build_glue(folder)

    with disk.entry(f"glue {os.uname().machine} {disk.toolchain_fingerprint()}", build) as folder:
        library = ctypes.PyDLL(str(folder / LIBRARY))
    library.onnxcc_call.argtypes = (c_void_p, c_void_p, ctypes.py_object, ctypes.py_object)
    c_void_p.in_dll(library, "onnxcc_watch").value = id(_watch)  # its address
    return library


_POOLS: dict[int, Array] = {}  # by thread count; all models share them, and they never stop
os.register_at_fork(after_in_child=_POOLS.clear)  # a child has none of their threads


def pool(threads: int) -> int:
    if (memory := _POOLS.get(threads)) is None:
        memory = allocate(ctypes.c_size_t.in_dll(glue(), "onnxcc_pool_bytes").value)
        glue().onnxcc_pool_start(c_void_p(memory.ctypes.data), threads)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))  # its threads outlive the interpreter
        memory = _POOLS.setdefault(threads, memory)
    return memory.ctypes.data


def allocate(size: int) -> Array:
    """Map zeroed memory, which is committed on first use. Large blocks get huge pages."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else 1
    size = -(-max(size, 1) // alignment) * alignment
    try:
        pages = mmap.mmap(-1, size + alignment, mmap.MAP_PRIVATE)
    except OSError, OverflowError:
        raise InputError(f"the run needs {size:,} bytes of memory, which cannot be had") from None
    if alignment > 1:
        with suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size]


class Plan(NamedTuple):
    """The memory plan for some input shapes. A data-dependent output's shape is None."""

    words: ctypes.Array[c_int64]
    address: int
    arena_bytes: int
    shapes: list[tuple[int, ...] | None]


class Library:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.manifest = manifest
        glue()
        library = ctypes.CDLL(str(folder / LIBRARY))
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False
        self._make_plan = library.model_make_plan
        self._make_plan.argtypes = (c_void_p, c_int, c_void_p, c_void_p, c_void_p)
        self.run = ctypes.cast(library.model_run, c_void_p).value
        with (folder / WEIGHTS).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if size else bytes(1)
        self.weights = np.frombuffer(pages, np.uint8)

    def plan(
        self, shapes: Sequence[Sequence[int]], arrays: Sequence[Array], threads: int
    ) -> Plan | Fault:
        """Call the model's plan function. It reads `arrays` only for values that decide sizes."""
        manifest, fault = self.manifest, Fault()
        inputs, outputs = (CTensor * len(shapes))(), (CTensor * len(manifest.outputs))()
        for tensor, shape, array in zip(inputs, shapes, arrays):
            tensor.data, tensor.shape[: len(shape)] = array.ctypes.data, shape
        words = (c_int64 * manifest.plan_words)()
        if self._make_plan(words, threads, inputs, outputs, ctypes.byref(fault)):
            return fault
        found = [
            tuple(t.shape[: len(port.shape or ())]) for t, port in zip(outputs, manifest.outputs)
        ]
        return Plan(
            words, ctypes.addressof(words), words[1], [None if -1 in s else s for s in found]
        )


class Workspace:
    """An arena and the structures for one call at a time."""

    def __init__(self, library: Library) -> None:
        inputs, outputs = len(library.manifest.inputs), len(library.manifest.outputs)
        self.tensors = (CTensor * (inputs + outputs))()
        self.session = Session(
            weights=library.weights.ctypes.data,
            run=library.run,
            tensors=ctypes.addressof(self.tensors),
            inputs=inputs,
            arrays=inputs + outputs,
            data_offset=object.__basicsize__,
        )
        self.address = ctypes.addressof(self.session)
        self.arena: Array = np.empty(0, np.uint8)
        self.arena_bytes = -1
        self.process = 0

    def grow(self, size: int, keep: bool = False) -> None:
        """Replace the arena. With `keep`, the new one starts with the old one's contents."""
        arena = allocate(size)
        if keep:
            arena[: self.arena.size] = self.arena
        self.arena, self.session.arena = arena, arena.ctypes.data
        self.session.arena_bytes = self.arena_bytes = arena.size

    def result(self, position: int, dtype: np.dtype[np.generic], rank: int) -> Array:
        """A copy of an output that the run left in the arena."""
        tensor = self.tensors[self.session.inputs + position]
        shape = tensor.shape[:rank]
        if 0 in shape:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, self.arena, tensor.data - self.session.arena).copy()
