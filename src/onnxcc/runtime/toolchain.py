"""The C compiler: the Clang inside the ziglang package. Nothing else calls Zig.

Zig fails on paths that hold a colon or a backslash. So it always runs in the folder of its files,
and is given their names alone.
"""

import importlib.util
import signal
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes.util import dllist
from pathlib import Path

from onnxcc.base.errors import UsageError, lack_of_memory, quote
from onnxcc.runtime.cpus import available_cpus
from onnxcc.runtime.processes import run_program
from onnxcc.targets import SEMANTICS, Target

_NATIVE = ("cc", "-target", "native-linux-gnu")
_IN_PROCESS = (
    *_NATIVE,
    "-O2",
    "-g0",
    "-w",
    "-DONNXCC_ROOMY",
    "-DONNXCC_IN_PROCESS",
    "-fPIC",
    *SEMANTICS,
)
# As arm-none-eabi-gcc has it, with whose objects the library will be linked.
_BARE = ("-fno-pic", "-fshort-enums", "-fno-unwind-tables", "-fno-asynchronous-unwind-tables")
_OUT_OF_MEMORY = ("OutOfMemory", "out of memory", "bad_alloc", "Cannot allocate memory")


class _Zig:
    """Runs Zig in a folder. `scratch` is the name of a temporary folder in it."""

    def __init__(self, folder: Path, scratch: str) -> None:
        spec = importlib.util.find_spec("ziglang")
        if spec is None or spec.origin is None:
            raise UsageError(
                "the package ziglang, which holds the C compiler, is missing. Reinstall onnxcc."
            )
        self._program = Path(spec.origin).with_name("zig")
        self._folder, self.scratch = folder, scratch

    def run(self, *arguments: str) -> str:
        """What it prints."""
        # Zig's own cache would keep a copy of everything for ever.
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), self.scratch)
        try:
            done = run_program([self._program, *arguments], self._folder, caches)
        except (PermissionError, FileNotFoundError) as error:
            raise UsageError(
                f"cannot run the C compiler {quote(self._program)}: {error.strerror}. "
                "Reinstall onnxcc."
            ) from error
        if not done.returncode:
            return done.stdout
        # SIGKILL is how the kernel ends a process when memory runs out.
        if done.returncode == -signal.SIGKILL or any(w in done.stderr for w in _OUT_OF_MEMORY):
            raise lack_of_memory("in the C compiler")
        raise UsageError(f"the C compiler failed:\n{done.stderr[:4000]}")

    def compile(self, options: Sequence[str], sources: Sequence[Path]) -> list[str]:
        """Compile the sources side by side, and give the objects' names."""

        def one(source: Path) -> str:
            result = f"{self.scratch}/{source.stem}.o"
            # Given a file for the list of headers, Zig does not try to parse their paths.
            self.run(*options, "-I.", "-MD", "-MF", f"{result}.d", "-c", source.name, "-o", result)
            return result

        with ThreadPoolExecutor(available_cpus()) as pool:
            return list(pool.map(one, sources))


@contextmanager
def _zig_in(folder: Path) -> Iterator[_Zig]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        yield _Zig(folder, Path(scratch).name)


def _options_for(target: Target) -> list[str]:
    options = [
        "cc",
        "-target",
        target.isa.triple,
        f"-mcpu={target.isa.cpu}",
        "-O2",
        "-g0",
        "-fno-stack-protector",
    ]
    return [*options, *(_BARE if target.isa.bare else ["-fPIC"]), *target.isa.semantics]


def build_library(sources: Sequence[Path], library: Path, cpu: str = "baseline") -> None:
    """Build a shared library for this process, from sources that are beside it.

    It is compiled against Zig's own headers, and linked with this process's libc and libm. Zig
    would take seconds to build stubs for those, and with none the loader would bind the oldest and
    slowest version of each function.
    """
    system = [path for path in dllist() if Path(path).name in ("libc.so.6", "libm.so.6")]
    with _zig_in(library.parent) as zig:
        objects = zig.compile([*_IN_PROCESS, f"-mcpu={cpu}"], sources)
        zig.run("ld.lld", "-shared", "--eh-frame-hdr", *objects, *system, "-o", library.name)


def preprocessed(source: Path, cpu: str) -> str:
    """A source as `build_library` would see it, with all that it includes."""
    with _zig_in(source.parent) as zig:
        return zig.run(*_IN_PROCESS, f"-mcpu={cpu}", "-I.", "-E", "-P", source.name)


def build_archive(target: Target, sources: Sequence[Path], archive: Path) -> None:
    """Build a static library for any target, from sources that are beside it."""
    with _zig_in(archive.parent) as zig:
        zig.run("ar", "rcs", archive.name, *zig.compile(_options_for(target), sources))


def object_code(target: Target, source: Path) -> bytes:
    """The ELF object that a source gives for any target."""
    with _zig_in(source.parent) as zig:
        (result,) = zig.compile(_options_for(target), [source])
        return (source.parent / result).read_bytes()
