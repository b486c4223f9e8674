"""Translates branches and loops into IF and WHILE.

What crosses their borders has a fixed shape: a tensor is padded to the bounds of its sizes, and
each size that can change crosses beside it. So does a flag for the checks that failed inside.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

from onnxcc.base.dtypes import BOOL
from onnxcc.loops import Tensor
from onnxcc.loops.control import Assign, Branch, Repeat, items_of
from onnxcc.loops.scope import Block, Define, Size
from onnxcc.symbolic import Dim, bounds
from onnxcc.tools.convert.litert import arrays, quantizers, subgraphs
from onnxcc.tools.convert.litert.arithmetic import apply, where
from onnxcc.tools.convert.litert.encoding import Encoding
from onnxcc.tools.convert.litert.indexing import read
from onnxcc.tools.convert.litert.int8 import quantized
from onnxcc.tools.convert.litert.labeled import Extents, Label, Labeled, combined, common_axes
from onnxcc.tools.convert.litert.network import Node, compute_type, constant, operator
from onnxcc.tools.convert.litert.steps import Steps
from onnxcc.tools.convert.litert.values import Values
from onnxcc.tools.convert.litert.vectorizer import pointwise


class _Layout(NamedTuple):
    """The form in which a tensor crosses a border: quantized, if it has an `encoding`."""

    values: Values
    axes: list[Label]
    extents: Extents
    encoding: Encoding | None

    def packed(self, value: Labeled) -> Node:
        node = value.fitted(self.extents).in_layout(self.axes, self.extents)
        return quantizers.as_quantized(self.values, node, self.encoding) if self.encoding else node

    def unpacked(self, node: Node) -> Labeled:
        if self.encoding:
            node = quantizers.integers_of(self.values, node, self.encoding)
        return Labeled(node, self.axes)


def _scalar(value: Labeled) -> Node:
    return value.in_layout([])


def _sizes_defined(block: Block) -> Iterator[Size]:
    return (item.size for item in block.items if isinstance(item, Define))


def _targets(block: Block) -> list[Tensor]:
    """The tensors outside a block that it assigns to."""
    assigns = (item for item in block.items if isinstance(item, Assign))
    return list(dict.fromkeys(item.target for item in assigns if item.target.block is not block))


class Structured(Steps):
    """Writes IF and WHILE, but for a condition that is known and a loop of at most one trip."""

    def __init__(self, values: Values, root: Block, encodings: dict[Tensor, Encoding]) -> None:
        """`encodings` are those of the model's inputs."""
        super().__init__(values)
        self._encodings = dict(encodings)
        self._buffers: dict[Tensor, tuple[_Layout, Node]] = {}  # of the loops being translated
        assigns = [item for item in items_of(root) if isinstance(item, Assign)]
        for item in assigns * 2:  # A loop's state may get its encoding only from the last trip.
            if encoding := self._encoding(item.source):
                self._encodings.setdefault(item.target, encoding)

    def _encoding(self, tensor: Tensor) -> Encoding | None:
        """That of the QuantizeLinear whose elements a tensor holds."""
        while tensor.body is not None and tensor.body.op == "load":
            tensor = tensor.body.detail
        call = self._values.calls.get(tensor)
        found = quantizers.encoding_of(call) if call and call.op_type == "QuantizeLinear" else None
        return found if found and quantizers.can_cross(found) else self._encodings.get(tensor)

    def _layout(self, tensor: Tensor, like: Sequence[Labeled], extents: Extents) -> _Layout:
        axes = common_axes(like, list(extents)) if like else list(extents)
        return _Layout(self._values, axes, extents, self._encodings.get(tensor))

    def _failed_in(self, block: Block) -> Node:
        """Translate a block that is a subgraph, and give whether one of its checks fails."""
        outer, self.failures = self.failures, []
        self._run(block, Labeled.plain(constant(True, BOOL)))
        failures, self.failures = self.failures, outer
        return (
            reduce(partial(apply, "or"), map(_scalar, failures)) if failures else constant(0, BOOL)
        )

    def _branch(self, item: Branch, active: Labeled | None) -> None:
        values, condition = self._values, self._values.elements().condition(item.condition)
        first, second = item.arms
        sizes = [size for size in _sizes_defined(first) if size in _sizes_defined(second)]
        targets = _targets(first)
        if condition.node.number is not None or not targets:
            return super()._branch(item, active)
        known = [x.node for x in values.known.values() if isinstance(x, Labeled)]
        earlier = [condition.node, *known, *self._sizes.nodes()]
        tensors, scalars, highs = [], [], []
        for arm in item.arms:
            with self._sizes.local():
                failed = self._failed_in(arm)
                tensors.append([values[target] for target in targets])
                scalars.append([*(_scalar(values.elements().index(x.expr)) for x in sizes), failed])
                highs.append([bounds(self._sizes.simplified(x.expr))[1] for x in sizes])
            for target in targets:
                del values.known[target]
        layouts = [
            self._layout(
                x, pair, {a: max(y.extents.get(a, 1) for y in pair) for a in range(x.rank)}
            )
            for x, pair in zip(targets, zip(*tensors))
        ]
        if not (may_fail := any(each[-1].number != 0 for each in scalars)):
            scalars = [each[:-1] for each in scalars]
        arms = [[*map(_Layout.packed, layouts, own), *more] for own, more in zip(tensors, scalars)]
        results = subgraphs.if_else(_scalar(condition), arms, earlier)
        for size, node, *high in zip(sizes, results[len(targets) :], *highs):
            self._sizes.define(size, Labeled.plain(node), int(max(high)))
        values.known.update(zip(targets, map(_Layout.unpacked, layouts, results)))
        if may_fail:
            self._fail_if(Labeled.plain(results[-1]), active)
        return None

    def _repeat(self, item: Repeat, active: Labeled | None) -> None:
        values, sizes = self._values, self._sizes
        if item.trips is not None and bounds(sizes.simplified(item.trips))[1] <= 1:
            return super()._repeat(item, active)
        targets = _targets(item.body)
        stacks = {x.target for x in item.body.items if isinstance(x, Assign) and x.row is not None}
        starts = {target: values[target] for target in targets if target not in stacks}
        changing = [
            size for size in dict.fromkeys(_sizes_defined(item.body)) if sizes.is_defined(size)
        ]
        initial = [constant(0), *(_scalar(values.elements().index(x.expr)) for x in changing)]
        state = [subgraphs.parameter(node) for node in initial]
        with sizes.local():
            for size, node in zip((item.counter, *changing), state):
                sizes.define(size, Labeled.plain(node))
            layouts = {}
            for target in targets:
                like = [starts[target]] if target in starts else []
                layout = layouts[target] = self._layout(target, like, values.extents(target))
                initial.append(layout.packed(like[0]) if like else _zeros(target, layout))
                state.append(subgraphs.parameter(initial[-1]))
                values.known[target] = layout.unpacked(state[-1])
                if target in stacks:
                    self._buffers[target] = layout, state[-1]
            going = self._going(item, state[0], active)
            failed = self._failed_in(item.body)
            following = [apply("add", state[0], 1)]
            following += [_scalar(values.elements().index(size.expr)) for size in changing]
            following += [
                self._buffers.pop(x)[1] if x in stacks else layout.packed(values[x])
                for x, layout in layouts.items()
            ]
        if failed.number != 0:  # The loop stops at once.
            initial.append(constant(False, BOOL))
            state.append(subgraphs.parameter(initial[-1]))
            following.append(failed)
            going = apply("and", going, apply("xor", state[-1], True))
        _, *results = subgraphs.while_loop(initial, state, going, following)
        for size, node in zip(changing, results):
            sizes.define(size, Labeled.plain(node))
        for (target, layout), node in zip(layouts.items(), results[len(changing) :]):
            values.known[target] = layout.unpacked(node)
        if failed.number != 0:
            self._fail_if(Labeled.plain(results[-1]), active)
        return None

    def _going(self, item: Repeat, counter: Node, active: Labeled | None) -> Node:
        """Whether there is another trip."""
        elements, tests = self._values.elements(), [active] if active else []
        if item.trips is not None:
            tests.append(pointwise("lt", Labeled.plain(counter), elements.index(item.trips)))
        if item.condition is not None:
            tests.append(elements.value(item.condition))
        return _scalar(reduce(partial(pointwise, "and"), tests))

    def _assign(self, item: Assign, active: Labeled | None) -> None:
        if item.row is None or item.target not in self._buffers:
            return super()._assign(item, active)
        layout, buffer = self._buffers[item.target]
        if item.source.rank == item.target.rank:
            buffer = layout.packed(self._with_rows(item, item.row, layout.unpacked(buffer)))
        else:
            row = self._values[item.source].renamed({a: a + 1 for a in range(item.source.rank)})
            update = layout._replace(extents={**layout.extents, 0: 1}).packed(row)
            first = arrays.reshape(_scalar(self._values.elements().index(item.row)), [1])
            start = arrays.pad(first, {0: (0, item.source.rank)})
            updated = operator("DYNAMIC_UPDATE_SLICE", buffer, update, start, shape=buffer.shape)
            updated.qparams, buffer = buffer.qparams, updated
        self._buffers[item.target] = layout, buffer
        self._values.known[item.target] = layout.unpacked(buffer)
        return None

    def _with_rows(self, item: Assign, first: Dim, old: Labeled) -> Labeled:
        """A tensor with any number of rows replaced, and its padding after them."""
        rows = self._values[item.source].fitted({**old.extents, 0: old.extents.get(0, 1)})
        places = Labeled.iota(0, old.extents.get(0, 1))
        places = pointwise("sub", places, self._values.elements().index(first))
        indices = {a: places if a == 0 else Labeled.iota(a, n) for a, n in rows.extents.items()}
        return combined(where, places.map(partial(apply, "le", 0)), read(rows, indices), old)


def _zeros(tensor: Tensor, layout: _Layout) -> Node:
    """The buffer for a loop's rows."""
    zero = constant(0, compute_type(tensor.dtype))
    if layout.encoding:
        zero = quantized(layout.encoding.real(layout.encoding.qparams.zero), layout.encoding.format)
    return arrays.filled(tuple(layout.extents[axis] for axis in layout.axes), zero)
