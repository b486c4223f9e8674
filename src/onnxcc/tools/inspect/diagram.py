"""Turns a report into the boxes of a graph diagram, and those into a Mermaid flowchart."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from onnxcc.base.errors import printable
from onnxcc.tools.inspect.report import Report

# Characters that could end a label, or be read as HTML, Markdown, an icon or a directive.
_SPECIAL = re.compile(r"[^\w /.,+()\[\]-]|(?<!\w)-|(?<!,) |(?<=\])\(|(?<![^\W_])_|_(?![^\W_])")
_MARKED = {
    "unsupported": "fill:#fdd,stroke:#c00",
    "fails": "fill:#fdd,stroke:#c00",
    "dead": "stroke-dasharray:4",
}


class Box(NamedTuple):
    """`kind` is "input", "output" or a node's status. `sources` are indices of earlier boxes."""

    title: str
    name: str
    kind: str
    tensors: list[str]
    shape: str
    sources: list[int]
    inner: Sequence[str] = ()


def boxes(report: Report) -> list[Box]:
    """The inputs, nodes and outputs in order, without the nodes that are constants."""
    found = [Box("input", x.name, "input", [x.name], x.type_text(), []) for x in report.inputs]
    makers = {box.name: position for position, box in enumerate(found)}

    def sources(names: list[str]) -> list[int]:
        return list(dict.fromkeys(makers[name] for name in names if name in makers))

    for node in report.nodes:
        if not node.constant:
            known = [report.tensors[name] for name in node.outputs if name in report.tensors]
            shape = known[0].type_text() if known else ""
            read = sources(node.inputs)
            box = Box(node.op_type, node.name, node.status, node.outputs, shape, read, node.inner)
            makers |= dict.fromkeys(node.outputs, len(found))
            found.append(box)
    return found + [
        Box("output", x.name, "output", [x.name], x.type_text(), sources([x.name]))
        for x in report.outputs
    ]


def mermaid(report: Report) -> str:
    lines = ["flowchart TD"]
    for position, box in enumerate(boxes(report)):
        label = "<br>".join(map(_escaped, filter(None, (box.title, box.name, box.shape))))
        outline = f'(["{label}"])' if box.kind in ("input", "output") else f'["{label}"]'
        lines.append(f"  n{position}{outline}" + (f":::{box.kind}" if box.kind in _MARKED else ""))
        lines += [f"  n{source} --> n{position}" for source in box.sources]
    lines += [f"  classDef {kind} {style}" for kind, style in _MARKED.items()]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    return _SPECIAL.sub(lambda match: f"#{ord(match[0])};", printable(text))
