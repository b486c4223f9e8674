"""Renders a report as one self-contained HTML page."""

from collections.abc import Sequence
from typing import Any

import jinja2
from markupsafe import Markup

from onnxcc.base.errors import printable
from onnxcc.tools import units
from onnxcc.tools.inspect import summary
from onnxcc.tools.inspect.diagram import Box, boxes
from onnxcc.tools.inspect.graph_layout import Position, arrange
from onnxcc.tools.inspect.report import Report

_WIDTH, _HEIGHT = 274, 46  # of a box, in pixels
_COLUMN, _ROW = 288, 66  # the same with margins
_LETTERS = 43  # characters that fit across a box


def page(report: Report) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("onnxcc.tools.inspect"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    templates.filters["fitted"] = _fitted
    drawn = boxes(report)
    return templates.get_template("page.html").render(
        report=report,
        summary=summary,
        units=units,
        boxes=drawn,
        drawing=_drawing(drawn),
        details=_details(report, drawn),
    )


def _shown(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _fitted(text: str) -> str:
    """Shortened with an ellipsis in the middle, since names differ at both ends."""
    text, half = printable(text), _LETTERS // 2
    return text if len(text) <= _LETTERS else f"{text[:half]}…{text[-half:]}"


def _drawing(drawn: Sequence[Box]) -> dict[str, Any]:
    """The picture's size, each box's corner, and the path of each box's outgoing arrows."""
    places = arrange([box.sources for box in drawn])
    spread = [x for place in places for x in (place.x, *place.lane)] or [0]
    left = min(spread) - 0.6

    def pixel(x: float) -> int:
        return round((x - left) * _COLUMN)

    def top(row: int) -> int:
        return row * _ROW + _ROW - _HEIGHT

    def bend(start: float, end: float, row: int) -> str:
        """An SVG path from the bottom of the row above to the top of this one."""
        a, b, y = pixel(start), pixel(end), top(row)
        middle = y - (_ROW - _HEIGHT) // 2
        return f"V{y}" if a == b else f"V{y - _ROW + _HEIGHT}C{a} {middle} {b} {middle} {b} {y}"

    def trunk(place: Position) -> str:
        track = [place.x, *place.lane]
        moves = [(a, b, place.row + 1 + k) for k, (a, b) in enumerate(zip(track, place.lane))]
        bends = "".join(bend(*move) for move in moves if pixel(move[0]) != pixel(move[1]))
        foot = top(place.row + len(place.lane)) + _HEIGHT
        return f"M{pixel(place.x)} {top(place.row) + _HEIGHT}{bends}V{foot}"

    paths = list(map(trunk, places))
    for box, place in zip(drawn, places):
        for source in box.sources:
            origin = places[source]
            x = [origin.x, *origin.lane][place.row - 1 - origin.row]
            paths[source] += (
                f"M{pixel(x)} {top(place.row - 1) + _HEIGHT}{bend(x, place.x, place.row)}"
            )
    return {
        "width": pixel(max(spread) + 0.6),
        "height": top(max((place.row for place in places), default=0) + 1),
        "box": (_WIDTH, _HEIGHT),
        "corners": [(pixel(place.x) - _WIDTH // 2, top(place.row)) for place in places],
        "paths": paths,
    }


def _details(report: Report, drawn: Sequence[Box]) -> dict[str, Any]:
    """The data that the page's script shows for a box. Repeated lines are stored once."""
    lines: dict[str, int] = {}
    described = [
        {
            "title": printable(box.title),
            "name": printable(box.name),
            "kind": box.kind,
            "tensors": list(map(printable, box.tensors)),
            "inner": list(map(printable, box.inner)),
            "sources": box.sources,
            "why": [
                lines.setdefault(line, len(lines))
                for name in box.tensors
                for line in report.why(name).split("\n")
            ],
        }
        for box in drawn
    ]
    return {"boxes": described, "lines": list(map(printable, lines))}
