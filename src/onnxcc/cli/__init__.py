"""The command line."""

from __future__ import annotations

import logging
import os
import signal
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from onnxcc.cli.commands import app
from onnxcc.errors import Error, printable

# Model Optimizer's short flags. `Options` cannot declare them without importing the parser.
_SHORT = {"-b": "--batch", "-s": "--scale"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and give its exit status: 1 for a refusal or a difference, 2 for bad usage."""
    notes, handler = logging.getLogger("onnxcc"), logging.StreamHandler()
    notes.setLevel(logging.INFO)
    notes.addHandler(handler)
    words = sys.argv[1:] if arguments is None else arguments
    try:
        status = app(
            [_SHORT.get(word, word) for word in words], exit_on_error=False, print_error=False
        )
        sys.stdout.flush()
    except CycloptsError as error:
        return _refuse(
            f"{error}\n  See onnxcc {' '.join([*(error.command_chain or ()), '--help'])}", 2
        )
    except Error as error:
        return _refuse(str(error), 1)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    finally:
        notes.removeHandler(handler)
    return int(status or 0)


def _refuse(message: str, status: int) -> int:
    print("error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    return status
