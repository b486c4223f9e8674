"""Fills a cache entry: the library, the weights and the manifest. A cached start skips this."""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnxcc import custom
from onnxcc.base import limits
from onnxcc.base.errors import OperatorBuildError, UsageError, printable
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.base.variant import Variant
from onnxcc.compiler import pipeline
from onnxcc.compiler.codegen import Generated, support
from onnxcc.compiler.codegen.tables import weight_pieces
from onnxcc.compiler.schedule import Chooser
from onnxcc.frontend.infer import Specialize
from onnxcc.runtime import manifest_builder
from onnxcc.runtime.cpus import available_cpus
from onnxcc.runtime.file_hashes import file_version
from onnxcc.runtime.manifest import FAULT_VALUES, LIBRARY, MANIFEST, WEIGHTS, Manifest
from onnxcc.runtime.toolchain import build_library, preprocessed

_GLUE = Path(__file__).with_name("glue")


def build_glue(folder: Path) -> None:
    counts = dict.fromkeys(("inputs", "outputs", "sizes", "offsets"), 1)
    header = support.header("model", "", rank=limits.MAX_RANK, values=FAULT_VALUES, **counts)
    (folder / "model.h").write_text(header)
    for file in ("python.c", "pool.c", "pool.h"):
        shutil.copyfile(_GLUE / file, folder / file)
    build_library([folder / "python.c", folder / "pool.c"], folder / LIBRARY)


@contextmanager
def progress(doing: str, source: Source) -> Iterator[None]:
    """Show a spinner during the block, if stderr is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots", Text(f"{doing} {printable(source.label)}"))
    with Live(spinner, console=Console(stderr=True), transient=True, redirect_stdout=False):
        yield


@dataclass
class Draft:
    """A model's generated C and weights, before the C compiler has run."""

    source: Source
    manifest: Manifest
    generated: Generated | None = None
    c_calls: Sequence[custom.CCall] = ()
    python_calls: Sequence[custom.PythonCall] = ()

    def fingerprint(self) -> str:
        """A hash of all that `write` would write, and of the headers that users' C includes."""
        total = hashlib.sha256(self.manifest.text().encode())
        if self.generated:
            total.update((self.generated.header + self.generated.source).encode())
            for buffer in self.generated.tables.weights:
                for piece in weight_pieces(buffer):
                    total.update(piece)
            if any("#" in call.source for call in self.c_calls):
                total.update(self._preprocessed(self.generated).encode())
        return total.hexdigest()

    def _preprocessed(self, generated: Generated) -> str:
        with tempfile.TemporaryDirectory() as name:
            folder, cpu = Path(name), generated.tables.schedule.target.isa.cpu
            (source,) = self._write_sources(generated, folder)
            try:
                return preprocessed(source, cpu)
            except UsageError:
                self._blame(folder / "operator.c", cpu)
                raise

    def write(self, folder: Path) -> None:
        if self.generated:
            with progress("Building", self.source), pipeline.compiling(self.source):
                self._build(self.generated, folder)
        (folder / MANIFEST).write_text(self.manifest.text())

    def _write_sources(self, generated: Generated, folder: Path) -> list[Path]:
        (folder / "model.h").write_text(generated.header, "utf-8")
        # A user's C may define what two units cannot both have.
        texts = generated.units(1 if self.c_calls else available_cpus())
        sources = [folder / f"model{k or ''}.c" for k in range(len(texts))]
        for path, text in zip(sources, texts):
            path.write_text(text, "utf-8")
        return sources

    def _build(self, generated: Generated, folder: Path) -> None:
        cpu, sources = (
            generated.tables.schedule.target.isa.cpu,
            self._write_sources(generated, folder),
        )
        with ThreadPoolExecutor(1) as beside:
            compiled = beside.submit(build_library, sources, folder / LIBRARY, cpu)
            generated.tables.write_weights(folder / WEIGHTS, available_cpus())
            if compiled.exception():
                self._blame(folder / "operator.c", cpu)
            compiled.result()

    def _blame(self, code: Path, cpu: str) -> None:
        """Raise for the first custom operator whose C does not compile by itself."""
        for call in self.c_calls:
            code.write_text(call.alone(), "utf-8")
            try:
                build_library([code], code.with_suffix(".so"), cpu)
            except UsageError as error:
                raise OperatorBuildError(f"{call.origin} has C source on which {error}") from None


def draft(
    source: Source, options: Options, variant: Variant, choose: Chooser | None = None
) -> Draft:
    """`choose` overrules the choice of kernels, for tests and benchmarks."""
    with progress("Compiling", source), pipeline.compiling(source):
        prepared = pipeline.prepare(source, options)
        # Taken before the weights are read, so that a change during the read makes the entry stale.
        home = source.path.parent if source.path else Path()
        external = {os.path.relpath(p, home): file_version(p) for p in prepared.external_files}
        facts = pipeline.trace(prepared, options, variant)
        if isinstance(facts.error, Specialize):
            result = Draft(source, manifest_builder.unfinished(prepared, facts.error))
        else:
            c_calls, python_calls = custom.c_calls(facts), custom.connect(facts)
            generated = pipeline.translate(
                facts, options, "model", limits.MAX_RANK, FAULT_VALUES, choose
            )
            manifest = manifest_builder.finished(prepared, facts, generated)
            result = Draft(source, manifest, generated, c_calls, python_calls)
        result.manifest.external = external
    return result
