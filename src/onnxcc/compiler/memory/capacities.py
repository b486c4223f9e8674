"""Capacities: a user's bounds on the sizes that depend on data, such as a count of detections."""

import re
from collections.abc import Iterable, Sequence

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.errors import UsageError, nearest, quote
from onnxcc.compiler.ir.buffers import Buffer
from onnxcc.compiler.schedule import Schedule, buffers_read, walk
from onnxcc.loops.scope import Define, Size
from onnxcc.symbolic import Dim


def sizes_behind(dims: Iterable[Dim]) -> set[Size]:
    """The sizes in some expressions, and those in their bounds."""
    found: set[Size] = set()
    pending = list(dims)
    while pending:
        for leaf in symbolic.leaves(pending.pop()) - found:
            if isinstance(leaf, Size):
                found.add(leaf)
                pending.append(0 if leaf.limit is None else leaf.limit)
    return found


def counts(schedule: Schedule, dynamic: Iterable[Buffer]) -> list[Size]:
    """The run-time sizes that decide how large the `dynamic` buffers are."""
    deciding = sizes_behind(dim for buffer in dynamic for dim in buffer.shape)
    defined = (step.size for step in walk(schedule.steps) if isinstance(step, Define))
    return [size for size in dict.fromkeys(defined) if size in deciding]


def planned_counts(schedule: Schedule, buffers: Iterable[Buffer]) -> list[Size]:
    """The sizes that the plan reads from a small input, and that decide how large a buffer is."""
    deciding = sizes_behind(dim for buffer in buffers for dim in buffer.shape)
    reading = (d for d in schedule.planning if isinstance(d, Define) and buffers_read(d.value))
    return [item.size for item in reading if item.size in deciding]


def read_capacities(text: str, sizes: list[Size], planned: Sequence[Size] = ()) -> dict[Size, int]:
    """Read `100`, for every one of the sizes, or `count=100,count_2=20`.

    A `planned` size with no natural bound may be a setting, such as an image's size. A lone number
    bounds it only if there is nothing else to bound.
    """
    by_name = {size.name: size for size in (*sizes, *planned)}
    sizes = [*sizes, *(s for s in planned if s.high < limits.MAX_SIZE)] or [*planned]
    if not sizes:
        raise UsageError(
            "--capacity has no use: no size in this model depends on data. Leave it out."
        )
    result: dict[Size, int] = {}
    for entry in text.split(","):
        match = re.fullmatch(r"\s*(?:(\w+)\s*=\s*)?([0-9]{1,10})\s*", entry)
        if not match or int(match[2]) > limits.MAX_SIZE:
            raise UsageError(
                f"--capacity {quote(text)} cannot be read. "
                f"Give a number up to {limits.MAX_SIZE:,}, or NAME=NUMBER,..."
            )
        if match[1] and match[1] not in by_name:
            remedy = nearest(match[1], by_name) or f" They are {', '.join(by_name)}."
            raise UsageError(
                f"--capacity names {quote(match[1])}, which is no data-dependent size.{remedy}"
            )
        result |= dict.fromkeys([by_name[match[1]]] if match[1] else sizes, int(match[2]))
    return result
