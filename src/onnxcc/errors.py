"""The errors that users see. Each message names the place, the cause and the remedy."""

from __future__ import annotations

from collections.abc import Iterable


class Error(Exception):
    """The base of every error that onnxcc raises for its user."""


class ModelError(Error):
    """The file is not a valid ONNX model, or the model contradicts itself."""


class UnsupportedError(Error):
    """The model is valid, but uses something that onnxcc cannot compile."""


class InputError(Error):
    """The data given to a model does not fit it."""


class UsageError(Error):
    """An option is wrong, or the machine lacks something that the job needs."""


def printable(text: str) -> str:
    """Escape the characters that a terminal would act on rather than show."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quote(name: object) -> str:
    """A user's name or path as it appears in a message."""
    return f'"{printable(str(name))}"'


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the names closest to a mistyped one, or nothing."""
    import difflib

    matches = difflib.get_close_matches(name, list(names), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(quote, matches))}?" if matches else ""
