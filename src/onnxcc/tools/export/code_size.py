"""Measures a model's code size by compiling its C for the target."""

import struct
from pathlib import Path

from onnxcc.base.errors import UsageError
from onnxcc.compiler.codegen import Generated
from onnxcc.runtime import cache
from onnxcc.runtime.toolchain import object_code
from onnxcc.targets import Target, host

_ALLOCATED = 2  # SHF_ALLOC: the section is part of the program's image


def code_bytes(generated: Generated) -> int | None:
    """The bytes of machine code and its tables, without the weights and the C library.

    It is None if a custom operator's C needs the headers of the target's own toolchain.
    """
    target = generated.tables.schedule.target
    try:
        return _measured(generated.tables.name, generated.header, generated.source, target)
    except UsageError:
        if target.name != host().name and any("#" in text for text in generated.foreign):
            return None
        raise


def _measured(name: str, header: str, source: str, target: Target) -> int:
    def build(folder: Path) -> None:
        (folder / f"{name}.h").write_text(header, "utf-8")
        (folder / "code.c").write_text(source, "utf-8")
        (folder / "code.o").write_bytes(object_code(target, folder / "code.c"))

    key = f"{header}{source} {target} {cache.toolchain_fingerprint()}"
    with cache.entry(key, build) as folder:
        return _image_bytes((folder / "code.o").read_bytes())


def _image_bytes(elf: bytes) -> int:
    """Add up the allocated sections of a little-endian ELF file of either width."""
    word = "Q" if elf[4] == 2 else "I"
    *_, table, entry_bytes, count = struct.unpack_from(f"<24x3{word}10x2H", elf)
    sections = (
        struct.unpack_from(f"<8x4{word}", elf, table + k * entry_bytes) for k in range(count)
    )
    return sum(size for flags, _, _, size in sections if flags & _ALLOCATED)
