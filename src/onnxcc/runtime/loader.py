"""Loads one build of a model from the cache, compiling it first on a miss."""

import errno
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from onnxcc.base import startup
from onnxcc.base.errors import (
    OperatorBuildError,
    UsageError,
    printable,
    quote,
    reporting_lack_of_memory,
)
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.base.variant import Variant
from onnxcc.runtime import cache
from onnxcc.runtime.executable import Executable
from onnxcc.runtime.file_hashes import file_version
from onnxcc.runtime.labelled import LabelledExecutable
from onnxcc.runtime.manifest import Manifest
from onnxcc.runtime.native import Library, glue
from onnxcc.targets import Target

if TYPE_CHECKING:
    from onnxcc.custom import PythonCall


def load(
    source: Source, options: Options, variant: Variant, target: Target, threads: int
) -> Executable | Manifest:
    """Gives only a manifest if the build needs the rank, shape or value of an input."""
    home = source.path.parent if source.path else Path()

    def build(folder: Path) -> None:
        with startup.importing():
            from concurrent.futures import ThreadPoolExecutor

            from onnxcc.runtime import builder

        with startup.memory_returned(), ThreadPoolExecutor(1) as beside:
            beside.submit(glue)  # on a core that Python leaves idle; `Library` reports any failure
            builder.draft(source, options, variant).write(folder)

    def fresh(folder: Path) -> bool:
        versions = Manifest.load(folder).external
        return all(file_version(home / name) == old for name, old in versions.items())

    write: Callable[[Path], None] = build
    calls: Sequence[PythonCall] = ()
    if options.plugin:
        # A plug-in can depend on anything, so the cache key is the generated code itself.
        with startup.importing():
            from onnxcc.runtime import builder

        made = builder.draft(source, options, variant)
        key, write, calls = made.fingerprint(), made.write, made.python_calls
    else:
        key = f"{source.digest()} {options.fingerprint()} {variant.fingerprint()}"
    with (
        reporting_lack_of_memory(source.label),
        cache.entry(f"{key} {target} {cache.toolchain_fingerprint()}", write, fresh) as folder,
    ):
        manifest = Manifest.load(folder)
        if manifest.needs:
            return manifest
        try:
            kind = LabelledExecutable if manifest.labels else Executable
            return kind(Library(folder, manifest), threads, calls)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise
            problem = f"cannot load the code for {quote(source.label)}: {printable(str(error))}."
            if "undefined symbol" in problem:
                raise OperatorBuildError(
                    f"{problem} In process, a custom operator's C may call libc and libm only. "
                    "Put other calls under #ifndef ONNXCC_IN_PROCESS, or export with --no-check."
                ) from error
            raise UsageError(
                f"{problem} Set XDG_CACHE_HOME to a folder from which programs may be run."
            ) from error
