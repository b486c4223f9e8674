"""Runs other programs, such as the C compiler."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

# Runs its arguments with SIGCHLD as usual, and appends a NUL and their exit status to stderr.
_SUPERVISOR = """import signal, subprocess, sys
signal.signal(signal.SIGCHLD, signal.SIG_DFL)
sys.stderr.write(f"\\0{subprocess.call(sys.argv[1:])}")"""


def run_program(
    command: Sequence[str | Path],
    folder: Path | None = None,
    variables: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run a command in a folder, with more environment variables, and capture what it prints.

    A process that ignores or handles SIGCHLD, as servers do, may see every child end with status 0,
    and Zig fails if it inherits the ignoring. There the command runs under a supervisor.
    """
    supervised = signal.getsignal(signal.SIGCHLD) is not signal.SIG_DFL
    done = subprocess.run(
        [sys.executable, "-ISc", _SUPERVISOR, *command] if supervised else command,
        cwd=folder,
        env={**os.environ, **(variables or {})},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if supervised:
        errors, ended, status = done.stderr.rpartition("\0")
        done.args = command
        done.stderr, done.returncode = (errors, int(status)) if ended else (done.stderr, 1)
    return done
