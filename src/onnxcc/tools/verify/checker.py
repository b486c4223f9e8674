"""Checks one engine's results against a reference, so that a near tie passes and a bug fails.

Two correct engines differ in their last bits, and a discontinuous node (TopK, Round, ...) can turn
that into a different box or label. So if the outputs differ, or reveal too little, the tested
engine also outputs the tensors around each such node, and those are injected into the reference.
Each continuous segment and each discontinuous node is then compared on equal inputs.
"""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxcc.base.arrays import Port, kind_of
from onnxcc.base.dtypes import Array
from onnxcc.base.errors import Error, UnsupportedError, quote
from onnxcc.base.labels import without_maps
from onnxcc.base.sources import Source
from onnxcc.tools.data.files import Feed
from onnxcc.tools.verify.compare import (
    Comparison,
    compare,
    compare_values,
    tensors_in,
)
from onnxcc.tools.verify.control_flow import Unroller, first_scan_input, scan_setting
from onnxcc.tools.verify.discontinuities import Discontinuity, Kind, find_discontinuities
from onnxcc.tools.verify.injection import InjectedModel
from onnxcc.tools.verify.peers import Run
from onnxcc.tools.verify.probe import Probe
from onnxcc.tools.verify.ties import VALIDATORS

Load = Callable[[Source], Run]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    """True if the results are accepted.

    `fault` is the first tensor that differs on equal inputs, if one was found. It is a tensor of
    `checker.probe`, whose model may be a copy with control flow inlined.
    """

    checker: Checker
    outputs: list[Comparison]
    fault: Comparison | None = None

    def __bool__(self) -> bool:
        return self.fault is None and all(output.agrees for output in self.outputs)


class Checker:
    """Compares two engines. `tested` and `reference` each load a model file into theirs.

    With `by_norm`, quantizers are not checked one by one: errors are measured by their norm, which
    allows for quantization noise. That suits engines whose integer arithmetic only approximates
    ONNX's.
    """

    def __init__(
        self, probe: Probe, tested: Load, reference: Load, tolerance: float, by_norm: bool = False
    ) -> None:
        self.probe, self._tested = probe, tested
        self._reference, self._tolerance, self._by_norm = reference, tolerance, by_norm
        self._all: list[Discontinuity] | None = None
        self._dtypes: dict[str, np.dtype] = {}
        # Consecutive samples usually need the same models.
        self._instrumented = functools.lru_cache(1)(lambda names: tested(probe.with_outputs(names)))
        self._injected = functools.lru_cache(1)(self._load_injected)
        self._inlined = functools.cache(self._load_inlined)
        self._counter = functools.cache(self._load_counter)

    def verdict(
        self,
        feed: Feed,
        actual: Feed,
        expected: Feed,
    ) -> Verdict:
        """Check the outputs that the two engines gave for `feed`."""
        actual, expected = ({k: without_maps(x) for k, x in y.items()} for y in (actual, expected))
        return self._verdict(feed, actual, expected, {})

    def _verdict(self, feed: Feed, actual: Feed, expected: Feed, known: Feed) -> Verdict:
        """`known` has values that the tested engine must repeat with control flow inlined."""
        plain = [self._compare(name, actual.get(name), x) for name, x in expected.items()]
        if Verdict(self, plain) and _has_varied_floats(expected):
            return Verdict(self, plain)
        names = [*expected, *(name for name in known if name in self.probe.values)]
        discontinuities = self._discontinuities(feed, names)
        if not (discontinuities or known):
            if all(map(_is_empty_or_nan, _arrays(expected))):
                _log.warning("Every output is empty or NaN, which shows little. Give other data.")
            return Verdict(self, plain)
        try:
            for node in (each.node for each in discontinuities if each.node.op_type == "If"):
                condition = self._input(node, 0, feed)
                branch, _ = self._inlined(node, int(condition.item()))
                return branch._verdict(
                    feed, actual, expected, known | _first_input(node, condition)
                )
            probed, found = self.stepwise(feed, names)
        except Error as error:
            _log.info("The inner tensors cannot be compared: %s", error)
            return Verdict(self, plain)
        if fault := next((each for each in found.values() if not each.agrees), None):
            # A loop was compared as a whole, so the cause may be a near tie inside it.
            loops = (each for each in discontinuities if each.node.op_type in ("Loop", "Scan"))
            if loop := next((each for each in loops if fault.name in each.results), None):
                known = known | {name: probed[name] for name in loop.results}
                if (closer := self._unrolled(loop.node, feed, actual, expected, known)) is not None:
                    return closer
            return Verdict(self, plain, fault)
        for name in (name for name in known if name in probed):
            if not (again := self._compare(name, known[name], probed[name])).agrees:
                return Verdict(self, plain, again)
        outputs = []
        for each in plain:
            # Only the instrumented build was checked, so the real one must agree with it.
            same = self._compare(each.name, actual.get(each.name), probed[each.name])
            tied = not each.agrees and same.agrees
            largest = max(same.error, found[each.name].error)
            outputs.append(Comparison(each.name, largest, True, tied=True) if tied else each)
        return Verdict(self, outputs)

    def stepwise(self, feed: Feed, names: Sequence[str]) -> tuple[Feed, dict[str, Comparison]]:
        """Compare these tensors, and those around each discontinuity before them, on equal inputs.

        Returns the tested engine's values, and the comparisons in topological order.
        """
        discontinuities = self._discontinuities(feed, names)
        around = [name for each in discontinuities for name in (*each.operands, *each.results)]
        wanted = {*around, *names}
        ordered = tuple(name for name in self.probe.values if name in wanted)
        actual = self._instrumented(ordered)(feed)
        if missing := [name for name in ordered if name not in actual]:
            return actual, {name: self._compare(name, None, np.empty(0)) for name in missing}
        for name in (name for name in around if not isinstance(actual[name], np.ndarray)):
            raise UnsupportedError(f"{quote(name)} is no tensor")
        given = tuple(Port(n, actual[n].dtype, actual[n].shape) for n in dict.fromkeys(around))
        injected, reference = self._injected(ordered, discontinuities, given)
        expected = reference(feed | {new: actual[name] for name, new in injected.inputs.items()})
        found = {name: self._compare(name, actual[name], expected[name]) for name in ordered}
        for discontinuity in discontinuities:
            evidence = [expected[n] if n else None for n in injected.evidence[discontinuity.node]]
            found |= self._apply_rule(discontinuity, actual, expected, evidence)
        return actual, found

    def _discontinuities(self, feed: Feed, names: Sequence[str]) -> tuple[Discontinuity, ...]:
        """The discontinuities that these tensors depend on."""
        if self._all is None:
            self._dtypes = self.probe.dtypes(feed)
            graph = self.probe.prepared.model.graph
            self._all = find_discontinuities(graph, self._dtypes, quantizers=not self._by_norm)
        ancestors = self.probe.ancestors(*names)
        return tuple(
            each for each in self._all if any(v.name in ancestors for v in each.node.outputs)
        )

    def _unrolled(
        self, node: ir.Node, feed: Feed, actual: Feed, expected: Feed, known: Feed
    ) -> Verdict | None:
        """The verdict with a loop unrolled. None if the fault is the loop's, and not its body's."""
        try:
            if node.op_type == "Scan":
                sequence = self._input(node, first_scan_input(node), feed)
                count, limit = sequence.shape[scan_setting(node, "input_axes", 0)], math.inf
            else:
                (rows,) = self._counter(node)(feed).values()
                count, limit = len(rows), math.inf
                if node.inputs[0]:
                    trips = self._input(node, 0, feed)
                    limit, known = trips.item(), known | _first_input(node, trips)
            if not 0 < count <= limit:
                return None
            checker, conditions = self._inlined(node, count)
        except Error as error:
            _log.info("The loop cannot be unrolled: %s", error)
            return None
        # Each pass needs a true condition, and stopping before the limit needs a false one.
        known = known | {n: np.array([k < count]) for k, n in enumerate(conditions) if k < limit}
        verdict = checker._verdict(feed, actual, expected, known)
        return verdict if verdict or (verdict.fault and verdict.fault.name not in known) else None

    def _input(self, node: ir.Node, position: int, feed: Feed) -> Array:
        """The value of a node's input in the tested engine."""
        value = node.inputs[position]
        assert value is not None and value.name
        if value.const_value is not None:
            return value.const_value.numpy()
        return (feed if value.name in feed else self._instrumented((value.name,))(feed))[value.name]

    def _load_inlined(self, node: ir.Node, count: int) -> tuple[Checker, list[str]]:
        """A checker for a copy without the node, and a Loop's conditions. An If counts 0 or 1."""
        copy, conditions = Unroller(self.probe.prepared.model, node), []
        if node.op_type == "If":
            copy.inline_branch(bool(count))
        elif node.op_type == "Scan":
            copy.unroll_scan(count)
        else:
            conditions = copy.unroll_loop(count)
        settings = self._tested, self._reference, self._tolerance, self._by_norm
        return Checker(self.probe.of_copy(copy.model), *settings), conditions

    def _load_counter(self, loop: ir.Node) -> Run:
        copy = Unroller(self.probe.prepared.model, loop)
        name = copy.count_iterations()
        return self._tested(self.probe.of_copy(copy.model).with_outputs([name]))

    def _load_injected(
        self,
        outputs: Sequence[str],
        discontinuities: Sequence[Discontinuity],
        given: Sequence[Port],
    ) -> tuple[InjectedModel, Run]:
        model = self.probe.prepared.model
        injected = InjectedModel(
            model, outputs, discontinuities, given, self._dtypes, self._tolerance
        )
        return injected, self._reference(self.probe.saved(injected.model, "injected"))

    def _compare(self, name: str, actual: Array | None, expected: Array) -> Comparison:
        return compare_values(name, actual, expected, self._tolerance, self._by_norm)

    def _apply_rule(
        self,
        discontinuity: Discontinuity,
        actual: Mapping[str, Array],
        expected: Mapping[str, Array],
        evidence: Sequence[Array | None],
    ) -> dict[str, Comparison]:
        """The comparisons that change when the node is checked by the rule for its kind."""
        node, names = discontinuity.node, discontinuity.results
        ours, theirs = ([each[name] for name in names] for each in (actual, expected))
        if not evidence or not names or [x.dtype for x in ours] != [x.dtype for x in theirs]:
            return {}
        if discontinuity.kind is Kind.SELECTION:
            same = all(map(np.array_equal, ours, theirs))
            if same or not VALIDATORS[node.op_type](node, evidence, ours, theirs):
                return {}
            return {name: Comparison(name, 0.0, True) for name in names}
        if ours[0].shape != theirs[0].shape:
            return {}
        if discontinuity.kind is Kind.QUANTIZER:
            bounds = np.sort([theirs[0], *(x for x in evidence if x is not None)], axis=0)
            within = (bounds[0] <= ours[0]) & (ours[0] <= bounds[-1])
            return {names[0]: compare(names[0], ours[0], np.where(within, ours[0], theirs[0]), 0)}
        # If the operands are all whole numbers the arithmetic is exact, so a mismatch is no tie.
        assert evidence[0] is not None
        exact = all(_is_whole(expected[name]) for name in discontinuity.operands)
        if exact and not (step := compare(names[0], ours[0], evidence[0], 0)).agrees:
            return {names[0]: replace(step, detail=f"{step.detail}, from whole numbers")}
        return {}


def _first_input(node: ir.Node, value: Array) -> Feed:
    return {str(each.name): value for each in node.inputs[:1] if each}


def _arrays(outputs: Feed) -> list[Array]:
    return [array for value in outputs.values() for array in tensors_in(value)]


def _has_varied_floats(outputs: Feed) -> bool:
    """Whether the outputs hold varied floats. Labels or empty lists can be right by luck."""
    floats = (x[np.isfinite(x)] for x in _arrays(outputs) if kind_of(x.dtype) == "float")
    return all(x.size for x in _arrays(outputs)) and any((x != x[:1]).any() for x in floats)


def _is_empty_or_nan(array: Array) -> bool:
    return not array.size or (kind_of(array.dtype) == "float" and bool(np.isnan(array).all()))


def _is_whole(array: Array) -> bool:
    """Whether all values are small whole numbers. Large floats are always whole."""
    small = np.abs(array) < 2.0 ** (np.finfo(array.dtype).nmant - 7)
    return bool((small & (array == np.rint(array))).all())
