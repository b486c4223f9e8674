"""Runs the Python files that `--plugin` names, and collects their operators."""

import dataclasses
import os
import runpy
from collections.abc import Iterable
from typing import Any, cast

from onnxcc.base.errors import Error, UsageError, quote
from onnxcc.base.options import Options
from onnxcc.custom.operators import Operators
from onnxcc.custom.validation import exception_text


def load_plugins(plugins: Iterable[object]) -> list[Operators]:
    loaded = []
    for plugin in plugins:
        if isinstance(plugin, Operators):
            loaded.append(plugin)
        elif isinstance(plugin, str):
            loaded += _run(plugin)
        else:
            raise UsageError(
                f"a plug-in cannot be a value of type {type(plugin).__name__}. "
                "Give the path of a Python file, or an onnxcc.custom.Operators."
            )
    return loaded


def with_plugins_loaded(options: Options) -> Options:
    """Options with a snapshot of the plug-ins' rules, shared by all builds of one model."""
    frozen = Operators()
    frozen.rules = [rule for each in load_plugins(options.plugin) for rule in each.rules]
    return dataclasses.replace(options, plugin=cast(Any, frozen))


def run_file(path: str) -> dict[str, Any]:
    """The top-level names of a user's Python file."""
    file = os.path.abspath(os.path.expanduser(path))
    if not os.path.isfile(file):
        raise UsageError(f"the plug-in {quote(path)} is not a file. Check the path.")
    try:
        return runpy.run_path(file, run_name="onnxcc_plugin")
    except Error as error:
        raise UsageError(f"in the plug-in {quote(path)}, {error}") from error
    except (Exception, SystemExit) as error:
        raise UsageError(f"the plug-in {quote(path)} raised {exception_text(error)}") from error


def _run(path: str) -> list[Operators]:
    found = dict.fromkeys(x for x in run_file(path).values() if isinstance(x, Operators))
    if not found:
        raise UsageError(
            f"the plug-in {quote(path)} defines no operators. Put "
            "operators = onnxcc.custom.Operators() at its top level, and register them on that."
        )
    return list(found)
