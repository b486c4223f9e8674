"""A bound on the stack of the generated C, which has no recursion and no array of varying length.

Each variable is given a place for as long as it is in scope, though a C compiler keeps many in
registers. What the compiler adds on its own is covered by allowances, which the tests compare with
what GCC and Clang really use.
"""

import math
import re

from onnxcc.compiler.ir.syntax import INDEX, OFFSET
from onnxcc.targets import Target

_CALL_WORDS = 24  # saved registers, the return address, padding, and arguments that are passed on
_LIBRARY_BYTES = 512  # the C library's memmove and mathematics, and soft floating point


def word_bytes(target: Target) -> int:
    return 4 if target.isa.bare else 8


def value_bytes(target: Target, kind: str, *lengths: int) -> int:
    """The room for a variable of a C type, or for an array of that type."""
    if kind.startswith("static "):
        return 0
    if "*" in kind or "uintptr_t" in kind or OFFSET in kind or INDEX in kind:
        size = word_bytes(target)
    elif width := re.fullmatch(r"(?:const )?u?int(\d+)_t(?:\[\])?", kind):
        size = int(width[1]) // 8
    elif re.fullmatch(r"(const )?(float|int|char)(\[\])?", kind):
        size = 4
    else:
        size = max(target.isa.vector_bytes, 8)
    size = max(size, 8) if "int64_t" in kind or INDEX in kind else size
    return max(size * math.prod(lengths), 4)


def call_bytes(target: Target) -> int:
    """The allowance for each function that is entered. Any vector register may be spilled."""
    isa = target.isa
    return _CALL_WORDS * word_bytes(target) + isa.registers * isa.vector_bytes // 2


def bound(target: Target, driver: int, steps: int, state: int) -> int:
    """For a call of the model, given what its generated parts need and the bytes of its state."""
    fixed_calls = 3 if target.isa.bare else 6  # the run function, its caller, and any dispatch
    total = fixed_calls * call_bytes(target) + state + driver + steps + _LIBRARY_BYTES
    if target.lanes > 1:  # a compiler keeps many more vectors once it has unrolled and inlined
        total *= 2
    return -(-total // 64) * 64
