"""Compiled models on disk, shared by a user's processes.

Each build gets a folder of its own, KEY-RANDOM, whose files never change. A rebuild therefore
disturbs no process that has the old files mapped, and dlopen never mistakes a new library for
one that it has loaded. The record of a folder's files is written last, so a folder without one
is unfinished. Whoever builds or uses a folder holds a shared lock on it, and removal needs the
exclusive one. The kernel drops the locks of a process that dies.
"""

import errno
import fcntl
import hashlib
import importlib.util
import json
import os
import platform
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import platformdirs

from onnxcc.base.errors import UsageError, quote
from onnxcc.base.files import atomic_write
from onnxcc.runtime.cpus import available_cpus

MAX_BYTES = 8 * 2**30
MAX_ENTRIES = 500

_ENTRY_NAME = re.compile(r"[0-9a-f]{32}-\w+")
_PACKAGES = ("ml_dtypes", "numpy", "onnxcc", "onnx-", "onnx_ir", "onnxscript", "ziglang")
_RECORD = ".record"
_LOCK = ".lock"  # Its modification time is that of the entry's last use.
_BLOCK_BYTES, _READ_BYTES = 2**24, 2**18
_ALWAYS_SUMMED_BYTES = 2**20
_NO_ROOM = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "NoSpaceLeft", "DiskQuota")


class Stamp(NamedTuple):
    """Changes when a file is written or replaced. The times are in nanoseconds."""

    size: int
    modified: int
    changed: int
    inode: int


def stamp(path: Path) -> Stamp | None:
    """None for a file that cannot be reached."""
    try:
        status = path.stat()
    except OSError:
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def cache_folder() -> Path:
    """Where the entries are."""
    return platformdirs.user_cache_path("onnxcc", appauthor=False).absolute() / "models"


@cache  # a process keeps running the code that it started with
def toolchain_fingerprint() -> str:
    """A hash that changes with any install or edit of onnxcc, its dependencies or libc."""
    package = Path(__file__).parents[1]
    facts: list[object] = [platform.libc_ver()]
    for folder, children, names in os.walk(package):
        children[:] = sorted(set(children) - {"__pycache__"})
        for name in sorted(names):
            with suppress(FileNotFoundError):  # An editor's temporary file.
                status = os.stat(os.path.join(folder, name))
                facts.append((folder, name, status.st_size, status.st_mtime_ns))
    # These folders' names hold the versions, and importlib.metadata is slow to import.
    zig = importlib.util.find_spec("ziglang")
    for site in [package.parent, *([Path(zig.origin).parents[1]] if zig and zig.origin else [])]:
        facts += sorted(name for name in os.listdir(site) if name.startswith(_PACKAGES))
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


@contextmanager
def entry(
    key: str,
    build: Callable[[Path], None],
    fresh: Callable[[Path], bool] = lambda folder: True,
) -> Iterator[Path]:
    """Yield the folder that `build` filled for a key, calling `build` only on a cache miss.

    `fresh` may reject a cached entry as stale. Open or map the files inside the block: the folder
    may be removed after it.
    """
    name = hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
    with ExitStack() as held:
        try:
            root = _private_folder()
            folder = _find(root, name, fresh, held) or _add(root, name, build, fresh, held)
        except Exception as error:
            if isinstance(error, OSError) and error.errno == errno.ENOMEM:
                raise  # another folder would not help
            # A C compiler reports a full disk only in words.
            if not isinstance(error, OSError) and not any(text in str(error) for text in _NO_ROOM):
                raise
            folder = _build_uncached(build, held)
        yield folder


def _private_folder() -> Path:
    """The cache's folder, which holds code that will be run and so must be the user's alone."""
    root = cache_folder()
    root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, "the cache belongs to another user")
    if status.st_mode & 0o022:  # Others could have put entries here.
        root.chmod(0o700)
        for folder in _entries(root):
            _discard(folder)
    elif status.st_mode & 0o077:
        root.chmod(status.st_mode & 0o700)
    return root


def _build_uncached(build: Callable[[Path], None], held: ExitStack) -> Path:
    try:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="onnxcc-")))
        build(folder)
    except OSError as error:
        raise UsageError(
            f"cannot build in {quote(cache_folder())} or in a temporary folder: {error}. "
            "Free some space, or set XDG_CACHE_HOME to a writable folder."
        ) from error
    return folder


@contextmanager
def _locked(path: Path, flags: int, operation: int) -> Iterator[None]:
    """Lock the file at a path, retrying if the previous holder removed it meanwhile."""
    while True:
        descriptor = os.open(path, flags, 0o600)
        try:
            fcntl.flock(descriptor, operation)
            if os.fstat(descriptor).st_nlink:
                yield
                return
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile would keep it
            os.close(descriptor)


def _entries(root: Path, name: str = "") -> list[Path]:
    names = (each for each in os.listdir(root) if each.startswith(name))
    return [root / each for each in names if _ENTRY_NAME.fullmatch(each)]


def _find(root: Path, name: str, fresh: Callable[[Path], bool], held: ExitStack) -> Path | None:
    for folder in _entries(root, name):
        with ExitStack() as attempt, suppress(OSError):
            attempt.enter_context(_locked(folder / _LOCK, os.O_RDONLY, fcntl.LOCK_SH))
            if _is_intact(folder) and fresh(folder):
                with suppress(OSError):  # A read-only cache still serves what it has.
                    os.utime(folder / _LOCK)
                held.push(attempt.pop_all())
                return folder
    return None


def _add(
    root: Path,
    name: str,
    build: Callable[[Path], None],
    fresh: Callable[[Path], bool],
    held: ExitStack,
) -> Path:
    turn = root / f"{name}.building"
    with _locked(turn, os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX), ExitStack() as cleanup:
        cleanup.callback(turn.unlink, missing_ok=True)
        if found := _find(root, name, fresh, held):  # Built while this process waited.
            return found
        for stale in _entries(root, name):
            _discard(stale)
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=root))
        try:
            held.enter_context(_locked(folder / _LOCK, os.O_RDWR | os.O_CREAT, fcntl.LOCK_SH))
            build(folder)
            _seal(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    _evict(root)
    return folder


def _checksum(path: Path) -> list[int]:
    """A CRC of each block of a file. Those of a large file are taken side by side."""

    def of_block(start: int) -> int:
        total = 0
        with path.open("rb") as file:
            file.seek(start)
            for _ in range(_BLOCK_BYTES // _READ_BYTES):
                total = zlib.crc32(file.read(_READ_BYTES), total)
        return total

    if len(starts := range(0, path.stat().st_size, _BLOCK_BYTES)) < 2:
        return list(map(of_block, starts))
    from concurrent.futures import ThreadPoolExecutor  # a cached start does not come here

    with ThreadPoolExecutor(available_cpus()) as pool:
        return list(pool.map(of_block, starts))


def _seal(folder: Path) -> None:
    """Record the stamp and the checksum of each file, once it is safely on disk."""
    record = {}
    for path in folder.rglob("*"):
        if path.is_file() and path != folder / _LOCK:
            with path.open("rb") as file:
                os.fsync(file.fileno())
            # Backdated, so that even a write in the same tick of the clock changes the stamp.
            earlier = path.stat().st_mtime - 10
            os.utime(path, (earlier, earlier))
            record[str(path.relative_to(folder))] = [stamp(path), _checksum(path)]
    _write_record(folder, record)


def _write_record(folder: Path, record: object) -> None:
    with atomic_write(folder / _RECORD) as file:
        file.write(json.dumps(record).encode())


def _is_intact(folder: Path) -> bool:
    """Whether the files are as recorded. A large one is read only if its stamp has changed."""
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        current = {}
        for name, (recorded, checksum) in record.items():
            now = list(stamp(folder / name) or ())
            trusted = now == recorded and now[0] > _ALWAYS_SUMMED_BYTES
            if now[0] != recorded[0] or not (trusted or _checksum(folder / name) == checksum):
                return False
            current[name] = [now, checksum]
    except ValueError, TypeError, AttributeError, LookupError:
        return False
    if current != record:  # Copied or restored: spare the next start the checksums.
        with suppress(UsageError):
            _write_record(folder, current)
    return True


def _discard(folder: Path) -> bool:
    """Remove an entry unless it is in use, and say whether it was removed."""
    try:
        with _locked(folder / _LOCK, os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX | fcntl.LOCK_NB):
            (folder / _RECORD).unlink(missing_ok=True)
            shutil.rmtree(folder)
    except OSError:
        return False
    return True


def _evict(root: Path) -> None:
    """Remove what killed builds left, then the least recently used entries past the limits."""
    finished = []
    for folder in _entries(root):
        with suppress(OSError):  # Another process may be removing it.
            if not (folder / _RECORD).exists():
                _discard(folder)
                continue
            paths = (os.path.join(top, name) for top, _, names in os.walk(folder) for name in names)
            finished.append(
                ((folder / _LOCK).stat().st_mtime_ns, sum(map(os.path.getsize, paths)), folder)
            )
    count, total = len(finished), sum(size for _, size, _ in finished)
    for _, size, folder in sorted(finished):
        if (count > MAX_ENTRIES or total > MAX_BYTES) and _discard(folder):
            count, total = count - 1, total - size
