"""Spelling in C: literals, comments and identifiers."""

import math
import re
from string import ascii_letters, digits

import numpy as np

from onnxcc.base import dtypes
from onnxcc.base.dtypes import DType

_PLAIN = frozenset(f"{ascii_letters}{digits}_ .,:;/()[]{{}}<>=+-".encode())
_SPELLINGS = [chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in range(256)]
_SPELLINGS[ord('"')] = '\\"'


def literal(value: float, dtype: DType = dtypes.INT64) -> str:
    if dtype not in dtypes.FLOATS:
        if value == -(2**63):
            return "INT64_MIN"
        wide = f"{int(value)}{'u' if dtype in dtypes.UNSIGNED else ''}ll"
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


def string(text: str | bytes) -> str:
    data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    spelled = "".join(_SPELLINGS[byte] for byte in data)
    # MISRA C wants a literal to end after a number's escape, unless another escape follows.
    return '"' + re.sub(r"(\\[0-7]{3})(?=[^\\])", r'\1" "', spelled) + '"'


def indented(body: str) -> str:
    """The lines of a function's body, indented by their braces."""
    text, depth = "", 1
    for line in filter(None, map(str.strip, body.splitlines())):
        depth -= line == "}"
        text += f"{line}\n" if line[0] == "#" else f"{'    ' * depth}{line}\n"
        depth += line.endswith("{")
    return text


def identifier(text: str) -> str:
    """Letters, digits and underscores only; the caller adds a prefix that makes it unique."""
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[-40:].lstrip("_")
