"""Atomic writes, which never overwrite a file that the command reads."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from onnxcc.base.errors import UsageError, quote

AnyPath = str | os.PathLike[str]

_inputs: ContextVar[Callable[[], Iterable[AnyPath]]] = ContextVar("inputs", default=tuple)


@contextmanager
def protecting(inputs: Callable[[], Iterable[AnyPath]]) -> Iterator[None]:
    """Within the block, refuse to overwrite the files that `inputs` lists. It is called lazily."""
    outer = _inputs.get()
    token = _inputs.set(lambda: [*outer(), *inputs()])
    try:
        yield
    finally:
        _inputs.reset(token)


def _same_file(first: AnyPath, second: AnyPath) -> bool:
    """Whether two paths lead to one file that exists, through any kind of link."""
    with suppress(OSError, ValueError):
        return os.path.samefile(first, second)
    return False


def refuse_input(path: AnyPath) -> None:
    """Raise if this file is protected. Call it before replacing or removing a user's file."""
    target = os.path.realpath(path)
    for each in _inputs.get()() if os.path.isfile(target) else ():
        if _same_file(each, target):
            alias = "" if os.path.abspath(each) == os.path.abspath(path) else f", as {quote(each)}"
            raise UsageError(
                f"{quote(path)} is an input of this command{alias}. Write to another file."
            )


@contextmanager
def atomic_write(path: AnyPath) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only if the block ends without an error."""
    refuse_input(path)
    target = Path(os.path.realpath(path))
    draft = target.parent / f".onnxcc-{os.urandom(8).hex()}.part"
    try:
        if target.exists() and not target.is_file():
            raise UsageError(
                f"cannot write {quote(path)}: it is a folder or a device. Name a file."
            )
        with draft.open("xb") as file:
            yield file
        with suppress(FileNotFoundError):
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise UsageError(
            f"cannot write {quote(path)}: {error.strerror or error}. "
            "Choose a folder that exists, is writable and has room."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()
