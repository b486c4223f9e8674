"""Spelling in C: types, literals, comments and identifiers."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable

import numpy as np

from onnxcc.base import dtypes
from onnxcc.base.dtypes import DType, computed_as

_NAMES = {dtypes.FLOAT32: "float", dtypes.FLOAT64: "double", dtypes.BOOL: "uint8_t"}


def value_type(dtype: DType) -> str:
    """The type of a variable that holds such an element."""
    return _NAMES.get(computed_as(dtype)) or f"{computed_as(dtype)}_t"


def storage_type(dtype: DType) -> str:
    """The type of such an element in memory."""
    return "uint16_t" if dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) else value_type(dtype)


def literal(value: float, dtype: DType) -> str:
    if dtype not in dtypes.FLOATS:
        if value == -(2**63):
            return "INT64_MIN"
        wide = f"{int(value)}{'u' * (dtype in dtypes.UNSIGNED)}ll"
        text = str(int(value)) if abs(value) < 2**31 else wide
    elif not math.isfinite(value):
        text = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    else:
        text = repr(float(value)) if dtype == dtypes.FLOAT64 else f"{np.float32(value)!s}f"
    return f"({text})" if text[0] == "-" else text


def comment(text: str) -> str:
    """A comment that no text can end, splice or nest."""
    plain = re.sub(r"[^ -~]|[?\\]|(?<=/)\*|\*(?=/)", "_", text)
    return f"/* {plain} */"


def string(text: str) -> str:
    plain = re.compile(rb"[\w .,:;/()\[\]{}<>=+-]")
    return (
        '"'
        + "".join(chr(b) if plain.match(bytes([b])) else f"\\{b:03o}" for b in text.encode())
        + '"'
    )


def block(header: str, lines: Iterable[str]) -> list[str]:
    return [f"{header} {{".lstrip(), *(f"    {line}" for line in lines), "}"]


def loop(header: str, lines: Iterable[str]) -> list[str]:
    """A loop that the compiler is to leave as it is."""
    return ["NO_UNROLL", *block(f"for ({header})", lines)]


def function(header: str, lines: Iterable[str]) -> str:
    return "\n".join(block(f"KERNEL {header}", lines)) + "\n"


def either(macro: str, quick: str, portable: str) -> str:
    return f"#ifdef {macro}\n{quick}\n#else\n{portable}\n#endif"


def table(entries: bytes) -> str:
    return '"' + "".join(f"\\{entry:o}" for entry in entries) + '"'


def identifier(text: str) -> str:
    """Letters, digits and underscores only; the caller adds a prefix that makes it unique."""
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[-40:].lstrip("_")


def digest(text: str) -> str:
    """A suffix that names a function after its text."""
    return hashlib.sha256(text.encode()).hexdigest()[:8]
