"""Memoisation of the costly simplification rules, for the length of one compile."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

_MOST_RESULTS = 1 << 14  # repeats come close together, so a small table catches nearly all
_RESULTS: ContextVar[dict[object, Any] | None] = ContextVar("results", default=None)


@contextmanager
def memoizing() -> Iterator[None]:
    """Within this block, and in this thread only, `memoized` rules remember their results."""
    token = _RESULTS.set({})
    try:
        yield
    finally:
        _RESULTS.reset(token)


def forget() -> None:
    """Drop the remembered results, because tighter bounds may now give simpler ones."""
    if results := _RESULTS.get():
        results.clear()


def memoized[Rule: Callable[..., Any]](rule: Rule) -> Rule:
    """Decorate a pure function of hashable, positional arguments that never returns None."""

    @functools.wraps(rule)
    def lookup(*args: Any) -> Any:
        if (results := _RESULTS.get()) is None:
            return rule(*args)
        if (result := results.get(key := (rule, args))) is None:
            if len(results) >= _MOST_RESULTS:
                results.clear()
            result = results[key] = rule(*args)
        return result

    return cast(Rule, lookup)
