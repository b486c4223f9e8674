"""Judges one engine's results by another's, so that a tie passes and a fault does not.

Two right engines differ in their last bits, and a node that selects or rounds can turn that into
another box, label or step. So where the outputs differ, or show too little, the engine is asked for
the tensors around each such decision as well, and the reference goes on from those. Every stretch
of arithmetic and every decision is then compared on equal inputs.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxcc.base.arrays import Port, kind_of
from onnxcc.base.dtypes import Array
from onnxcc.base.errors import Error
from onnxcc.base.sources import Source
from onnxcc.tools.data.files import Feed
from onnxcc.tools.verify.compare import Comparison, compare, compare_by_norm
from onnxcc.tools.verify.discontinuities import Decision, Kind, find_decisions
from onnxcc.tools.verify.injection import Guided
from onnxcc.tools.verify.peers import Run
from onnxcc.tools.verify.probe import Probe
from onnxcc.tools.verify.ties import IS_RIGHT

Load = Callable[[Source], Run]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    """`fault` is the first tensor that differs on equal inputs, if that could be found out.

    `judge` gave the verdict, and its probe has that tensor.
    """

    judge: Judge
    outputs: list[Comparison]
    fault: Comparison | None = None

    def __bool__(self) -> bool:
        return self.fault is None and all(output.agrees for output in self.outputs)


class Judge:
    """`tested` and `reference` each load a copy of the probe's model into their engine.

    With `by_norm`, quantizers are not judged one by one, and their noise is allowed for by
    measuring each tensor's error as a norm. That is for engines whose integer arithmetic is only
    near to ONNX's.
    """

    def __init__(
        self, probe: Probe, tested: Load, reference: Load, tolerance: float, by_norm: bool = False
    ) -> None:
        self.probe, self._tested = probe, tested
        self._reference, self._tolerance, self._by_norm = reference, tolerance, by_norm
        self._all: list[Decision] | None = None
        self._dtypes: dict[str, np.dtype] = {}
        # Most samples ask for the copies that the last one did.
        self._giving = functools.lru_cache(1)(lambda names: tested(probe.giving(names)))
        self._guided = functools.lru_cache(1)(self._load_guided)
        self._in_branch = functools.cache(self._judge_of_branch)

    def verdict(self, feed: Feed, actual: Feed, expected: Feed) -> Verdict:
        """On the outputs that the two engines gave for `feed`."""
        plain = [self._compare(name, actual.get(name), x) for name, x in expected.items()]
        if Verdict(self, plain) and _shows_arithmetic(expected):
            return Verdict(self, plain)
        if not (decisions := self._decisions(feed, list(expected))):
            if all(map(_is_void, expected.values())):
                _log.warning("Every output is empty or NaN, which shows little. Give other data.")
            return Verdict(self, plain)
        try:
            if node := next((each.node for each in decisions if each.node.op_type == "If"), None):
                return self._in_branch(node, self._condition(node, feed)).verdict(
                    feed, actual, expected
                )
            probed, found = self.stepwise(feed, list(expected))
        except Error as error:
            _log.info("The inner tensors cannot be compared: %s", error)
            return Verdict(self, plain)
        if fault := next((each for each in found.values() if not each.agrees), None):
            return Verdict(self, plain, fault)
        outputs = []
        for each in plain:
            # Only the build with more outputs has been judged, and it speaks for the real one only
            # as far as the two agree.
            same = self._compare(each.name, actual.get(each.name), probed[each.name])
            tied = not each.agrees and same.agrees
            largest = max(same.error, found[each.name].error)
            outputs.append(Comparison(each.name, largest, True, tied=True) if tied else each)
        return Verdict(self, outputs)

    def stepwise(self, feed: Feed, names: Sequence[str]) -> tuple[Feed, dict[str, Comparison]]:
        """These tensors and those around the decisions before them, and a comparison of each.

        The comparisons are in the order of the nodes.
        """
        decisions = self._decisions(feed, names)
        around = [name for each in decisions for name in (*each.operands, *each.results)]
        wanted = {*around, *names}
        ordered = tuple(name for name in self.probe.values if name in wanted)
        actual = self._giving(ordered)(feed)
        if missing := [name for name in ordered if name not in actual]:
            return actual, {name: self._compare(name, None, np.empty(0)) for name in missing}
        given = tuple(Port(n, actual[n].dtype, actual[n].shape) for n in dict.fromkeys(around))
        guided, reference = self._guided(ordered, decisions, given)
        expected = reference(feed | {new: actual[name] for name, new in guided.inputs.items()})
        found = {name: self._compare(name, actual[name], expected[name]) for name in ordered}
        for decision in decisions:
            evidence = [expected[n] if n else None for n in guided.evidence[decision.node]]
            found |= self._judged(decision, actual, expected, evidence)
        return actual, found

    def _decisions(self, feed: Feed, names: Sequence[str]) -> tuple[Decision, ...]:
        """Those that these tensors depend on."""
        if self._all is None:
            self._dtypes = self.probe.dtypes(feed)
            graph = self.probe.prepared.model.graph
            self._all = find_decisions(graph, self._dtypes, quantizers=not self._by_norm)
        behind = self.probe.behind(*names)
        return tuple(each for each in self._all if any(v.name in behind for v in each.node.outputs))

    def _condition(self, node: ir.Node, feed: Feed) -> bool:
        """Which way an If goes in the tested engine."""
        value = node.inputs[0]
        assert value is not None and value.name
        if value.const_value is not None:
            return bool(value.const_value.numpy())
        return bool((feed if value.name in feed else self._giving((value.name,))(feed))[value.name])

    def _judge_of_branch(self, node: ir.Node, condition: bool) -> Judge:
        probe = self.probe.in_branch(node, condition)
        return Judge(probe, self._tested, self._reference, self._tolerance, self._by_norm)

    def _load_guided(
        self, outputs: Sequence[str], decisions: Sequence[Decision], given: Sequence[Port]
    ) -> tuple[Guided, Run]:
        model = self.probe.prepared.model
        guided = Guided(model, outputs, decisions, given, self._dtypes, self._tolerance)
        return guided, self._reference(self.probe.saved(guided.model, "guided"))

    def _compare(self, name: str, actual: Array | None, expected: Array) -> Comparison:
        measure = compare_by_norm if self._by_norm else compare
        return measure(name, actual, expected, self._tolerance)

    def _judged(
        self,
        decision: Decision,
        actual: Mapping[str, Array],
        expected: Mapping[str, Array],
        evidence: Sequence[Array | None],
    ) -> dict[str, Comparison]:
        """The comparisons that the decision's own rule overturns."""
        node, names = decision.node, decision.results
        ours, theirs = ([each[name] for name in names] for each in (actual, expected))
        if not evidence or not names or [x.dtype for x in ours] != [x.dtype for x in theirs]:
            return {}
        if decision.kind is Kind.SELECTION:
            same = all(map(np.array_equal, ours, theirs))
            if same or not IS_RIGHT[node.op_type](node, evidence, ours, theirs):
                return {}
            return {name: Comparison(name, 0.0, True) for name in names}
        if ours[0].shape != theirs[0].shape:
            return {}
        if decision.kind is Kind.QUANTIZER:
            bounds = np.sort([theirs[0], *(x for x in evidence if x is not None)], axis=0)
            within = (bounds[0] <= ours[0]) & (ours[0] <= bounds[-1])
            return {names[0]: compare(names[0], ours[0], np.where(within, ours[0], theirs[0]), 0)}
        # Whole numbers throughout show that the arithmetic is exact, so a miss is no tie.
        assert evidence[0] is not None
        exact = all(_is_whole(expected[name]) for name in decision.operands)
        if exact and not (step := compare(names[0], ours[0], evidence[0], 0)).agrees:
            return {names[0]: replace(step, detail=f"{step.detail}, from whole numbers")}
        return {}


def _shows_arithmetic(outputs: Feed) -> bool:
    """Labels alone, or a detector's empty or blank list, can be right after a wrong network."""
    floats = (x[np.isfinite(x)] for x in outputs.values() if kind_of(x.dtype) == "float")
    return all(x.size for x in outputs.values()) and any((x != x[:1]).any() for x in floats)


def _is_void(array: Array) -> bool:
    return not array.size or (kind_of(array.dtype) == "float" and bool(np.isnan(array).all()))


def _is_whole(array: Array) -> bool:
    """Large floats are all whole, and show nothing."""
    small = np.abs(array) < 2.0 ** (np.finfo(array.dtype).nmant - 7)
    return bool((small & (array == np.rint(array))).all())
