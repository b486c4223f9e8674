"""Translates the steps of a traced model, in the form that needs no control flow.

Loops are unrolled, and branches are if-converted: both arms are computed, and a select keeps one's
results. `control.Structured` writes WHILE and IF instead.
"""

import itertools
from contextlib import suppress

from onnxcc import symbolic
from onnxcc.base.dtypes import INT32
from onnxcc.base.errors import ModelError, UnsupportedError
from onnxcc.frontend.simplify.analysis import SAFE_ASSUMPTIONS
from onnxcc.loops import Routine, Tensor
from onnxcc.loops.control import Assign, Branch, Repeat, items_of
from onnxcc.loops.scalar import as_dim
from onnxcc.loops.scope import Block, Check, Define, Origin
from onnxcc.symbolic import Dim
from onnxcc.tools.convert.litert import arrays, scatter, selections
from onnxcc.tools.convert.litert.arithmetic import where
from onnxcc.tools.convert.litert.labeled import Extents, Labeled, combined, joined
from onnxcc.tools.convert.litert.network import compute_type, constant
from onnxcc.tools.convert.litert.values import Values
from onnxcc.tools.convert.litert.vectorizer import pointwise

MAX_TRIPS = 2048


def _is_uncertain(active: Labeled | None) -> bool:
    return active is not None and active.node.number is None


class Steps:
    """In each method, `active` is the predicate under which a step runs, or None for always.

    In a subgraph it starts as a constant true: a check that must fail is then left to the run.
    """

    def __init__(self, values: Values) -> None:
        self._values, self._sizes = values, values.sizes
        self._rows: dict[Tensor, list[Labeled]] = {}
        self._origin = Origin("Model", "inputs")
        self.failures: list[Labeled] = []  # for each requirement, whether this run breaks it

    def step(self, item: object, active: Labeled | None) -> None:
        match item:
            case Tensor():
                self._origin = item.origin
                self._node_result(item)
            case Define():
                self._define(item, active)
            case Check():
                self._check(item, active)
            case Assign():
                self._assign(item, active)
            case Branch():
                self._branch(item, active)
            case Repeat():
                self._repeat(item, active)
            case Routine() if item.origin.op_type == "Compress":
                selections.translate_compress(self._values, item)
            case Routine():
                with suppress(UnsupportedError):  # Its tensors then raise one when they are read.
                    scatter.translate(self._values, item)

    def _node_result(self, tensor: Tensor) -> None:
        """Translate a node's result now, so that recursion stays within one node."""
        defined = tensor.body is not None or tensor in self._values.calls
        if tensor.name and defined and not tensor.is_constant:
            with suppress(UnsupportedError):  # It is raised again if the tensor is needed.
                node = self._values[tensor].node
                node.name = node.name or tensor.name

    def _define(self, item: Define, active: Labeled | None) -> None:
        elements = self._values.elements()
        try:
            bound = as_dim(item.value)
            value = elements.value(item.value) if bound is None else elements.index(bound)
            unless = None
            if active and _is_uncertain(active) and self._sizes.is_defined(item.size):
                unless = active, elements.index(item.size.expr)
            self._sizes.define(item.size, value.map(lambda x: arrays.cast(x, INT32)), bound, unless)
        except UnsupportedError as error:
            self._sizes.fail(item.size, self._values.located(error, self._origin))

    def _check(self, item: Check, active: Labeled | None) -> None:
        condition = self._sizes.unchecked(item.condition)
        broken = self._within(active, self._values.elements().condition(1 - condition))
        if broken is not None and broken.node.number == 0:
            return
        if item.choice and not any(text in item.message for text in SAFE_ASSUMPTIONS):
            raise UnsupportedError(
                f"{item.origin} gives a result whose number of axes or of tensors depends on the "
                "data, and a LiteRT file can hold only one case"
            )
        if broken is None:
            values = (self._values.elements().index(value).node.number for value in item.values)
            shown = ("?" if value is None else value for value in values)
            raise ModelError(f"{item.origin} {item.message.format(*shown)}")
        self.failures.append(broken)

    def _fail_if(self, condition: Labeled, active: Labeled | None) -> None:
        self.failures.append(self._within(active, condition) or condition)

    def _assign(self, item: Assign, active: Labeled | None) -> None:
        known, value = self._values.known, self._values[item.source]
        if item.row is not None and item.source.rank == item.target.rank:
            raise UnsupportedError(
                f"{item.target.origin} appends a varying amount to a sequence in each trip, and "
                "LiteRT has no sequences"
            )
        if item.row is not None:
            self._rows.setdefault(item.target, []).append(value)
            return
        if active and _is_uncertain(active) and isinstance(old := known.get(item.target), Labeled):
            extents: Extents = {
                axis: max(value.extents.get(axis, 1), old.extents.get(axis, 1))
                for axis in range(item.target.rank)
            }
            value = combined(where, active, value.fitted(extents), old.fitted(extents))
        known[item.target] = value

    def _within(self, active: Labeled | None, condition: Labeled) -> Labeled | None:
        if active and active.node.number == 0:
            return active
        if condition.node.number is not None:
            return active if condition.node.number else condition
        return (
            pointwise("and", active, condition) if active and _is_uncertain(active) else condition
        )

    def _run(self, block: Block, active: Labeled | None) -> bool:
        """Translate a block. Returns False if it is certain not to run."""
        if active and active.node.number == 0:
            return False
        for item in items_of(block):  # Forget the values of a loop's previous iteration.
            if isinstance(item, Tensor) and not item.is_constant:
                self._values.known.pop(item, None)
        for item in block.items:
            self.step(item, active)
        return True

    def _branch(self, item: Branch, active: Labeled | None) -> None:
        for arm, condition in zip(item.arms, (item.condition, 1 - item.condition)):
            self._run(arm, self._within(active, self._values.elements().condition(condition)))

    def _repeat(self, item: Repeat, active: Labeled | None) -> None:
        assigns = [step for step in item.body.items if isinstance(step, Assign)]
        origin = assigns[-1].target.origin if assigns else self._origin
        trips: Dim = MAX_TRIPS + 1 if item.trips is None else self._sizes.simplified(item.trips)
        most = symbolic.bounds(trips)[1]
        for trip in itertools.count():
            elements = self._values.elements()
            active = self._within(active, elements.condition(trip < trips))
            if item.condition is not None:
                active = self._within(active, elements.value(item.condition))
            if most > MAX_TRIPS and (_is_uncertain(active) or trip == MAX_TRIPS):
                raise UnsupportedError(
                    f"{origin} may run more than {MAX_TRIPS:,} times, and loops are unrolled for "
                    "Arm NN. Bound its count with --input or --capacity"
                )
            self._sizes.define(item.counter, Labeled.plain(constant(trip)))
            if trip >= most or not self._run(item.body, active):
                break
        for step in assigns:
            if step.row is not None:
                self._stack(step.target)

    def _stack(self, stack: Tensor) -> None:
        rows = self._rows.pop(stack, [Labeled.plain(constant(0, compute_type(stack.dtype)))])
        extents = self._values.extents(stack) | {0: 1}
        moved = [row.renamed({a: a + 1 for a in range(stack.rank)}).fitted(extents) for row in rows]
        self._values.known[stack] = joined(moved, [extents] * len(rows), 0)
