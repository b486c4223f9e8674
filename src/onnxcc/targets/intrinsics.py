"""Intrinsics: an instruction set's faster bodies for the portable C helpers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple


class Intrinsic(NamedTuple):
    """A faster body for one of the portable C helpers, used where a preprocessor test holds.

    `$name` in the body calls another helper. A body that is costly to write can be a function.
    """

    condition: str
    body: str | Callable[[], str]


type Intrinsics = Mapping[str, tuple[Intrinsic, ...]]  # by helper, the best first


def given(condition: str, **bodies: str) -> Intrinsics:
    """Intrinsics that share one preprocessor test."""
    return {name: (Intrinsic(condition, body),) for name, body in bodies.items()}


def opaque(condition: str, constraint: str) -> tuple[Intrinsic, ...]:
    """The body of a helper that returns `x` from a register, hiding where it came from."""
    return (Intrinsic(condition, f'__asm__("" : "+{constraint}"(x));\nreturn x;'),)


def by_lane(pattern: str, lanes: int) -> str:
    """A C initializer list in which {0} is each lane's number."""
    return "{" + ", ".join(map(pattern.format, range(lanes))) + "}"
