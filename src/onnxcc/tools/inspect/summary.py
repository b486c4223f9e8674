"""The text of a report that both the terminal and the HTML page show."""

from collections import Counter
from collections.abc import Iterable, Iterator

from onnxcc.base.errors import quote
from onnxcc.tools.inspect.report import Report, Status, TensorFact
from onnxcc.tools.inspect.requirements import Requirement
from onnxcc.tools.units import byte_count, byte_size, counted, operations

_STATUSES: dict[Status, str] = {
    "compiles": "compile",
    "delegated": "in other backends",
    "unsupported": "unsupported",
    "fails": "in error",
    "unchecked": "not checked",
    "dead": "dead",
}


def headlines(report: Report) -> Iterator[tuple[str, str]]:
    """The main figures, as (label, text) rows."""
    counts = Counter(node.status for node in report.nodes)
    nodes = ", ".join(f"{counts[s]:,} {word}" for s, word in _STATUSES.items() if counts[s])
    share = "not compiled" if report.coverage is None else f"{report.coverage}%"
    total = counted(len(report.nodes), "node")
    yield "Coverage", f"{share} ({total}: {nodes})" if nodes else f"{share} ({total})"
    yield "Opset", str(report.opset or "none")
    yield "Parameters", f"{report.parameters:,}"
    if (memory := report.memory) is None:
        return
    yield "Target", report.target
    given = (s for s in report.symbols.items() if s[1].origin.startswith("axis"))
    if sizes := ", ".join(f"{name}={symbol.value}" for name, symbol in given):
        yield "At the sizes", sizes
    yield "Work", f"{operations(report.flops or 0)} in {counted(len(report.schedule), 'step')}"
    arena = f"{byte_count(memory.arena)}; at most {byte_size(memory.lower_bound)} is live at once"
    if memory.arena_at_most > memory.arena:
        arena += f"; the data could raise it to {byte_size(memory.arena_at_most)}"
    yield "Arena", arena
    yield "Caller's arrays", f"{byte_size(memory.inputs)} in, {byte_size(memory.outputs)} out"
    yield "Weights", byte_count(memory.weights)
    if report.measured_code_bytes is not None:
        yield "Code", byte_count(report.measured_code_bytes)
        yield (
            "Flash",
            f"{byte_count(memory.weights + report.measured_code_bytes)}: weights and code",
        )
    yield "Stack", f"at most {byte_count(memory.stack)}"
    ram = memory.arena_at_most + memory.inputs + memory.outputs + memory.stack
    yield "RAM", f"at most {byte_count(ram)}: arena, caller's arrays and stack"


def ports(tensors: Iterable[TensorFact]) -> list[tuple[str, str]]:
    return [(tensor.name, tensor.type_text()) for tensor in tensors]


def inner_sizes(report: Report) -> list[tuple[str, str]]:
    """The symbols that are not axes of the inputs, each with its origin."""
    return [(n, s.text()) for n, s in report.symbols.items() if not s.origin.startswith("axis")]


def requirements(report: Report) -> list[tuple[str, str]]:
    return [(each.text, _imposed_by(each)) for each in report.requirements]


def _first_of(names: list[str]) -> str:
    return f"{names[0]} and {counted(len(names) - 1, 'other')}" if names[1:] else names[0]


def _imposed_by(requirement: Requirement) -> str:
    source = _first_of(requirement.nodes[::-1] or ["the options"])
    return f"assumed for {source}; otherwise it is built again" if requirement.assumed else source


def pieces(report: Report) -> Iterator[tuple[str, str]]:
    """A row for each partition, then rows that say why preferred backends refused its nodes."""
    for number, piece in enumerate(report.pieces, 1):
        span = f", from {quote(piece.nodes[0])}" if piece.nodes else ""
        yield f"{number} {piece.backend}", counted(len(piece.nodes), "node") + span
        by_reason: dict[str, list[str]] = {}
        for node, refusals in piece.refusals.items():
            reason = "; ".join(f"not {name}: {why}" for name, why in refusals.items())
            by_reason.setdefault(reason, []).append(node)
        for reason, nodes in by_reason.items():
            yield "", f"{_first_of(nodes)}, {reason}"


def operator_counts(report: Report) -> str:
    counts = Counter(node.op_type for node in report.nodes)
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common())
