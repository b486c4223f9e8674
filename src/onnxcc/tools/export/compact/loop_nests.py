"""Folds a long list of (target, key) pairs into a few nests of loops that visit the same pairs."""

from typing import NamedTuple

import numpy as np

from onnxcc.base.dtypes import Array

DEEPEST = 8  # loops in a nest


class Stride(NamedTuple):
    """One loop: how many times it runs, and how far each turn moves the target and the key."""

    turns: int
    target: int
    key: int


class Nest(NamedTuple):
    target: int
    key: int
    loops: tuple[Stride, ...]  # the innermost first


def fold(targets: Array, keys: Array) -> list[Nest]:
    """Each round makes a loop of every run of like nests that are equally far apart."""
    forms, known = np.zeros(len(targets), np.int32), [tuple[Stride, ...]()]
    for _ in range(DEEPEST):
        if len(targets) < 2:
            break
        moves = np.diff(targets, append=targets[-1]), np.diff(keys, append=keys[-1])
        starts = _run_starts(forms, *moves)
        if len(starts) == len(targets):
            break
        turns = np.diff(starts, append=len(targets))
        rows = np.stack([forms[starts], turns, *(move[starts] * (turns > 1) for move in moves)], 1)
        firsts = np.flatnonzero(np.r_[True, (rows[1:] != rows[:-1]).any(1)])
        distinct, numbers = np.unique(rows[firsts], axis=0, return_inverse=True)
        known = [
            known[form] + (Stride(*loop),) * (loop[0] > 1) for form, *loop in distinct.tolist()
        ]
        forms = np.repeat(numbers.ravel(), np.diff(firsts, append=len(rows)))
        order = np.argsort(forms, kind="stable")
        forms, targets, keys = forms[order], targets[starts][order], keys[starts][order]
    found = zip(targets.tolist(), keys.tolist(), forms.tolist())
    return [Nest(target, key, known[form]) for target, key, form in found]


def _run_starts(forms: Array, target_moves: Array, key_moves: Array) -> Array:
    """Move k leads from item k to the next, and a stretch is a series of equal moves.

    Two stretches that meet share an item, which goes to the first unless that is a lone move
    before a longer stretch. Along a series of lone moves, every other one makes a pair.
    """
    joins = np.r_[forms[1:] == forms[:-1], False]
    changes = [array[1:] != array[:-1] for array in (joins, target_moves, key_moves)]
    firsts = np.flatnonzero(np.r_[True, changes[0] | changes[1] | changes[2]])
    lengths = np.diff(firsts, append=len(forms))
    long = joins[firsts] & (lengths > 1)
    settled = long | ~joins[firsts] | np.r_[long[1:], False]
    places = np.arange(len(firsts))
    last = np.maximum.accumulate(np.where(settled, places, -1))
    takes = (long[last] & (last >= 0)) ^ ((places - last) % 2 == 1)
    linked = np.repeat(takes, lengths)
    linked[firsts[1:][takes[:-1]]] = False
    return np.flatnonzero(np.r_[True, ~linked[:-1]])
