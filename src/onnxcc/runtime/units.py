"""Divides a model's C into units that compile side by side."""

from __future__ import annotations

import re

_FUNCTION = re.compile(r"^KERNEL (void [^{]*) (\{\n.*?^\})$", re.MULTILINE | re.DOTALL)
_LINKED = '__attribute__((noinline, visibility("hidden"), min_vector_width(512)))'
_SMALLEST = 80_000  # characters that pay for starting another compiler
_MOST = 4


def units(kernels: str, driver: str) -> list[str]:
    """Each has the bodies of some kernels, and the first has the driver too.

    The division hangs on the text alone, so that every machine makes the same code.
    """
    functions = list(_FUNCTION.finditer(kernels))
    count = min(sum(len(each[0]) for each in functions) // _SMALLEST, _MOST)
    if count < 2:
        return [kernels + driver]
    homes, loads = {}, [len(driver), *[0] * (count - 1)]
    for each in sorted(functions, key=lambda each: -len(each[0])):
        homes[each.start()] = home = loads.index(min(loads))
        loads[home] += len(each[0])

    def unit(number: int) -> str:
        def declared(each: re.Match[str]) -> str:
            return f"{_LINKED} {each[1]} {each[2] if homes[each.start()] == number else ';'}"

        return _FUNCTION.sub(declared, kernels) + driver * (number == 0)

    return list(map(unit, range(count)))
