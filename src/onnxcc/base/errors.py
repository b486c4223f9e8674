"""The errors that users see. Each message names the place, the cause and the remedy."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of every error that onnxcc raises for its user."""


class ModelError(Error):
    """The file is not a valid ONNX model, or the model contradicts itself."""


class UnsupportedError(Error):
    """The model is valid, but uses something that onnxcc cannot compile."""

    skeleton = ""  # the plug-in template that ends the message, if there is one


class InputError(Error):
    """The data given to a model does not fit it."""


class UsageError(Error):
    """An option is wrong, or the machine lacks something that the job needs."""


def lack_of_memory(place: str) -> UsageError:
    return UsageError(
        f"ran out of memory {place}.\n"
        "  Free some, or raise the limit of the process or its container. Compiling takes a few "
        "times the size of the weights, and less if they are saved as external data."
    )


@contextmanager
def reporting_lack_of_memory(label: str | None) -> Iterator[None]:
    """Turn every form of out-of-memory failure into one error. `label` names the model."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError, ModelError) as error:
        if not _is_lack_of_memory(error):
            raise
        model = quote(label) if label else "the model"
        raise lack_of_memory(f"while compiling or loading {model}") from error


def _is_lack_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    no_stack = isinstance(error, RuntimeError) and "can't start new thread" in str(error)
    if no_stack or isinstance(error, MemoryError):
        return True
    return error.__cause__ is not None and _is_lack_of_memory(error.__cause__)


def printable(text: str) -> str:
    """Escape the characters that a terminal would act on rather than show."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class OperatorBuildError(UsageError):
    """The C of a custom operator does not compile or link for this process."""


def quote(name: object) -> str:
    """A user's name or path as it appears in a message."""
    return f'"{printable(str(name))}"'


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the names closest to a mistyped one, or nothing."""
    import difflib

    matches = difflib.get_close_matches(name, list(names), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(quote, matches))}?" if matches else ""
