"""The command line."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from onnxcc.base.errors import Error, UsageError, printable, quote
from onnxcc.cli.commands import app

# Model Optimizer's short flags. `Options` cannot declare them without importing the parser.
_SHORT = {"-b": "--batch", "-s": "--scale"}
# The values that Model Optimizer takes for a switch.
_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True)
_TRUTH |= dict.fromkeys(("false", "f", "no", "n", "off", "0"), False)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and give its exit status: 1 for a refusal or a difference, 2 for bad usage."""
    notes, handler = logging.getLogger("onnxcc"), logging.StreamHandler()
    notes.setLevel(logging.INFO)
    notes.addHandler(handler)
    words = [_SHORT.get(word, word) for word in (sys.argv[1:] if arguments is None else arguments)]
    try:
        status = app(_with_switches_joined(words), exit_on_error=False, print_error=False)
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


def _with_switches_joined(words: list[str]) -> list[str]:
    """Write `--switch False` as `--switch=False`. The parser would take the value for DATA."""
    joined: list[str] = []
    for word in words:
        flag, _, value = word.partition("=")
        apart = not word.startswith("-") and bool(joined) and "=" not in joined[-1]
        if apart:
            flag, value = joined[-1], word
        truth = _TRUTH.get(value.lower()) if flag.startswith("--") and "--" not in joined else None
        if truth is None or not (switch := _switch(words[0], flag)):
            joined.append(word)
            continue
        if apart and os.path.exists(word):
            raise UsageError(
                f"{quote(word)} may be the value of {flag} or a path. "
                f"Write {flag}={word} or ./{word}."
            )
        joined[len(joined) - apart :] = [f"{switch[0]}={truth == switch[1]}"]
    return joined


def _switch(command: str, flag: str) -> tuple[str, bool] | None:
    """For a boolean flag, the option's name and the value that the flag sets. Else None."""
    flag = flag.replace("_", "-")
    for option in app[command].assemble_argument_collection() if command in app else ():
        if option.hint is bool and flag in option.names:
            return option.name, flag not in option.negatives
    return None


def _refuse(message: str, status: int) -> int:
    print("error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    return status
