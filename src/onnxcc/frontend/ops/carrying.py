"""Carries sequences and optional values through branches and loops, which know only tensors.

A *packing* says which tensors stand for a value. It has to suit every value that can arrive at one
place: those of both arms of a branch, or those of all the trips of a loop.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.dtypes import BOOL, FLOAT32, DType
from onnxcc.base.errors import ModelError, UnsupportedError
from onnxcc.frontend.ops.containers import (
    Form,
    Maybe,
    Nothing,
    Packed,
    Segment,
    TensorSequence,
    Value,
    form_of,
    pack,
    presence,
)
from onnxcc.loops import Tensor, choose, repeat, to_size
from onnxcc.loops.control import (
    Arm,
    Arms,
    Growth,
    largest,
    made_before,
    merge,
    new_mark,
    trace_arms,
)
from onnxcc.loops.scope import current_scope
from onnxcc.symbolic import Atom, Dim

type Step = Callable[[Dim, list[Value]], tuple[Sequence[Value], Sequence[Tensor]]]

_KINDS = (Tensor, TensorSequence, Nothing, Maybe)
_PATIENCE = 4  # a bound that still rises after so many traces of a loop is given up
_MOST_TRACES = 64


@dataclass(frozen=True)
class _AsTensor:
    def pack(self, value: Value) -> list[Tensor]:
        assert isinstance(value, Tensor)
        return [value]

    def unpack(self, tensors: Iterator[Tensor]) -> Value:
        return next(tensors)


@dataclass(frozen=True)
class _AsSequence:
    """All the sequences start with the `shared` segments, which need not be carried.

    What follows is one run of some `form`, or else `count` tensors that are carried one by one.
    """

    dtype: DType
    shared: tuple[Segment, ...]
    form: Form | None
    count: int = 0

    def pack(self, value: Value) -> list[Tensor]:
        assert isinstance(value, TensorSequence)
        rest = TensorSequence(self.dtype, value.segments[len(self.shared) :])
        return pack(rest.segments, self.form).tensors if self.form else rest.listed or []

    def unpack(self, tensors: Iterator[Tensor]) -> TensorSequence:
        if self.form:
            return TensorSequence.of(*self.shared, Packed.from_tensors(self.form, tensors))
        return TensorSequence(self.dtype, [*self.shared, *itertools.islice(tensors, self.count)])


@dataclass(frozen=True)
class _AsOptional:
    """A flag, and then the items of a `Maybe`. Without `items`, every value is empty."""

    items: _AsSequence | None
    single: bool = False

    def pack(self, value: Value) -> list[Tensor]:
        if self.items is None:
            return []
        flag = Tensor((), BOOL, lambda _: presence(value))
        return [flag, *self.items.pack(_items(value))]

    def unpack(self, tensors: Iterator[Tensor]) -> Value:
        if self.items is None:
            return Nothing()
        present = to_size(next(tensors).item(), "present")
        return Maybe(present, self.items.unpack(tensors), self.single)


type _Packing = _AsTensor | _AsSequence | _AsOptional


def _items(value: Value) -> TensorSequence:
    match value:
        case Maybe():
            return value.items
        case TensorSequence():
            return value
    return TensorSequence.of(value) if isinstance(value, Tensor) else TensorSequence(FLOAT32)


def _packing(values: Sequence[Value], mark: Atom, bounded: bool = True) -> _Packing:
    """The packing for some values, in sizes that were made before `mark`."""
    if all(isinstance(value, Tensor) for value in values):
        return _AsTensor()
    if not all(isinstance(value, _KINDS) for value in values):
        raise UnsupportedError("carries strings or maps, which onnxcc does not support")
    filled = [value for value in values if not isinstance(value, Nothing)]
    if not filled:
        return _AsOptional(None)
    single, *others = {v.single if isinstance(v, Maybe) else isinstance(v, Tensor) for v in filled}
    if others:
        raise ModelError("gives a tensor in one case and a sequence in another")
    items = _sequence_packing([_items(value) for value in values], mark, bounded)
    certain = all(isinstance(value, TensorSequence) for value in values)
    return items if certain else _AsOptional(items, single)


def _sequence_packing(values: Sequence[TensorSequence], mark: Atom, bounded: bool) -> _AsSequence:
    columns = zip(*(value.segments for value in values))
    shared = tuple(column[0] for column in itertools.takewhile(lambda c: len(set(c)) == 1, columns))
    dtype = next((value for value in values if value.segments), values[0]).dtype
    rests = [value.segments[len(shared) :] for value in values]
    ranks = {tuple(s.rank if isinstance(s, Tensor) else None for s in rest) for rest in rests}
    if len(ranks) == 1 and None not in ranks.pop():
        return _AsSequence(dtype, shared, None, len(rests[0]))
    return _AsSequence(dtype, shared, _covering(list(itertools.chain(*rests)), mark, bounded))


def _covering(segments: Sequence[Segment], mark: Atom, bounded: bool) -> Form:
    form = Form.covering(list(map(form_of, segments)), mark)
    return form if bounded else form.unbounded()


def _packed(packings: Sequence[_Packing], values: Sequence[Value]) -> list[Tensor]:
    return [tensor for packing, value in zip(packings, values) for tensor in packing.pack(value)]


def branch_values(condition: Dim, if_true: Arm[Value], if_false: Arm[Value]) -> list[Value]:
    """Like `branch`, for values of any kind."""
    arms = trace_arms(condition, if_true, if_false)
    if not isinstance(arms, Arms):
        return list(arms)
    if not all(isinstance(value, _KINDS) for values in arms.results for value in values):
        return list(if_true() if choose(condition, "its condition") else if_false())
    packings, packed = [_packing(pair, arms.mark) for pair in zip(*arms.results)], []
    for block, values in zip(arms.blocks, arms.results):
        with current_scope().nested(block):
            packed.append(_packed(packings, values))
    merged = iter(merge(Arms(condition, arms.blocks, (packed[0], packed[1]), arms.mark)))
    return [packing.unpack(merged) for packing in packings]


class _Retrace(Exception):
    """The body of a loop gave a value that the packing for which it was traced does not suit."""


class _Carried:
    """One value of a loop's state, and what the traces of the body have shown of it so far.

    A sequence is taken to be only appended to, until a trace shows otherwise. While that holds,
    `packing` is for what the loop has appended, which grows in place as `growths` says.
    """

    def __init__(self, initial: Value, mark: Atom) -> None:
        self._initial, self._mark = initial, mark
        self._values, self._added = [initial], list[Segment]()
        self._appends, self._changes = isinstance(initial, TensorSequence), 0
        self.packing = _packing(self._values, mark)
        self.growths: list[Growth] = []

    def initial(self) -> list[Tensor]:
        return [] if self._appends else self.packing.pack(self._initial)

    def unpack(self, state: Iterator[Tensor], grown: Iterator[Tensor]) -> Value:
        return self.packing.unpack(grown if self._appends else state)

    def following(self, before: Value, after: Value) -> tuple[list[Tensor], list[Tensor]] | None:
        """The next state and the rows to append, or None if the body has to be traced again."""
        assumed = self._appends, self.packing, self.growths
        self._values.append(after)
        tensors: tuple[list[Tensor], list[Tensor]]
        if self._appends and (added := _appended(before, after)) is not None:
            tensors = [], self._new_rows(before, added)
        else:
            self._appends, self.growths = False, []
            self.packing = _packing(self._values, self._mark, self._changes < _PATIENCE)
            tensors = self.packing.pack(after), []
        if assumed == (self._appends, self.packing, self.growths):
            return tensors
        self._changes += 1
        return None

    def _new_rows(self, before: Value, added: Sequence[Segment]) -> list[Tensor]:
        assert isinstance(before, TensorSequence) and isinstance(self.packing, _AsSequence)
        self._added += added
        if not self._added:
            return []
        form, bounded = self.packing.form, self._changes < _PATIENCE
        wider = _covering(self._added, self._mark, bounded)
        self.packing = replace(self.packing, form=wider)
        earlier = before.segments[len(self.packing.shared) :]
        shift = sum(run.values.shape[0] for run in earlier if isinstance(run, Packed))
        tensors = pack(added, wider, shift).tensors
        # What was found under another form counted other rows.
        known = self.growths if form == wider else [None] * len(tensors)
        self.growths = [self._growth(*pair, bounded) for pair in zip(tensors, known)]
        return tensors

    def _growth(self, rows: Tensor, known: Growth | None, bounded: bool) -> Growth:
        count = rows.shape[0]
        exact = made_before(count, self._mark)
        found = Growth(rows.dtype, rows.shape[1:], largest(count, self._mark), exact)
        if known in (None, found):
            return found
        most = symbolic.maximum(found.most, known.most) if bounded else limits.MAX_SIZE
        return found._replace(most=most, exact=False)


def _appended(before: Value, after: Value) -> Sequence[Segment] | None:
    """The segments that one sequence has after those of another, if it starts with those."""
    if not isinstance(before, TensorSequence) or not isinstance(after, TensorSequence):
        return None
    count = len(before.segments)
    return after.segments[count:] if after.segments[:count] == before.segments else None


def repeat_values(
    trips: Dim | None, initial: Sequence[Value], step: Step, conditional: bool = False
) -> tuple[list[Value], list[Tensor]]:
    """Like `repeat`, for a state of values of any kind. The body is traced to a fixed point."""
    restore, mark = current_scope().checkpoint(), new_mark()
    carried = [_Carried(value, mark) for value in initial]

    def unpacked(tensors: list[Tensor]) -> list[Value]:
        first = len(tensors) - sum(len(each.growths) for each in carried)
        state, grown = iter(tensors[:first]), iter(tensors[first:])
        return [each.unpack(state, grown) for each in carried]

    def packed_step(i: Dim, tensors: list[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        before = unpacked(tensors)
        after, rows = step(i, list(before))
        state, added = list[Tensor](), list[Tensor]()
        for following in list(map(_Carried.following, carried, before, after)):
            if following is None:
                raise _Retrace
            state, added = state + following[0], added + following[1]
        return state + added, rows

    for _ in range(_MOST_TRACES):
        start = [tensor for each in carried for tensor in each.initial()]
        growths = [growth for each in carried for growth in each.growths]
        try:
            final, stacks = repeat(trips, start, packed_step, conditional, growths)
        except _Retrace:
            restore()
        else:
            return unpacked(final), stacks
    raise UnsupportedError("carries a sequence whose tensors change their rank from trip to trip")
