"""Translates the Scatter operators, and other routines that only store at computed indices."""

from onnxcc.base.dtypes import FLOAT32, INT32
from onnxcc.loops import Routine, Scalar
from onnxcc.loops.rewrite import loads
from onnxcc.loops.routine import For, Statement, Store
from onnxcc.loops.scalar import as_dim
from onnxcc.symbolic import Dim
from onnxcc.tools.convert.litert import arrays
from onnxcc.tools.convert.litert.arithmetic import apply, where
from onnxcc.tools.convert.litert.indexing import position
from onnxcc.tools.convert.litert.labeled import Label, Labeled, combined
from onnxcc.tools.convert.litert.network import Node, compute_type, constant, operator
from onnxcc.tools.convert.litert.values import Values

_SEGMENTS = {"add": "SUM", "mul": "PROD", "max": "MAX", "min": "MIN"}
Nest = tuple[dict[Label, Dim], Store]


def translate(values: Values, routine: Routine) -> None:
    """Translate a routine, if it is a series of loop nests around one store each."""
    nests = [nest for statement in routine.body if (nest := _nest(statement, routine))]
    if len(nests) == len(routine.body):
        for trips, store in nests:
            values.known[store.tensor] = _stored(values, trips, store)


def _nest(statement: Statement, routine: Routine) -> Nest | None:
    trips: dict[Label, Dim] = {}
    while isinstance(statement, For) and len(statement.body) == 1:
        if (count := as_dim(statement.value)) is None:
            return None
        trips[statement.counter], statement = count, statement.body[0]
    if not isinstance(statement, Store):
        return None
    primitive, update = _split(statement)
    independent = all(load.detail not in routine.tensors for load in loads(update))
    computable = primitive is None or compute_type(update.dtype) in (FLOAT32, INT32)
    return (trips, statement) if independent and computable else None


def _split(store: Store) -> tuple[str | None, Scalar]:
    """The reduction with which a store updates its target, if any, and the update."""
    value = store.value
    if value.op in _SEGMENTS and value.args[0] is store.tensor[store.index]:
        return value.op, value.args[1]
    return None, value


def _stored(values: Values, trips: dict[Label, Dim], store: Store) -> Labeled:
    extents = dict(zip(trips, values.sizes.extents(list(trips.values())).values()))
    elements, target = values.elements(extents), values.extents(store.tensor)
    primitive, update = _split(store)
    if store.tensor not in values.known:  # The first store fills it, in order.
        return elements.value(update).renamed(dict(zip(trips, target)))
    indices = {axis: elements.index(dim) for axis, dim in zip(target, store.index)}
    places = position(target, list(target), indices)
    if real := elements.in_range(trips):
        places = combined(lambda mask, node: where(mask, node, -1), real, places)
    segments, updates = (
        f.arranged([list(trips)], extents) for f in (places, elements.value(update))
    )
    old = values[store.tensor].arranged([list(target)], target)
    if primitive:
        new = apply(primitive, old, _by_segment(primitive, updates, segments, old.size))
    else:  # The last store to each position wins.
        last = _by_segment("max", Labeled.iota(0, updates.size).node, segments, old.size)
        new = where(apply("le", 0, last), arrays.gather(updates, 0, apply("max", last, 0)), old)
    return Labeled.plain(arrays.reshape(new, list(target.values())))


def _by_segment(primitive: str, x: Node, segments: Node, count: int) -> Node:
    """Reduce the elements by segment id. Those with negative ids are left out."""
    op = f"UNSORTED_SEGMENT_{_SEGMENTS[primitive]}"
    return operator(op, x, segments, constant(count), shape=[count])
