"""Breaks the long lines of C that people will read. Only white space changes."""

import re
import textwrap
from collections.abc import Iterator

WIDTH = 100
_CONTINUED = " " * 8
_STRING_PIECE = 44  # characters in each part of a long string literal
_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|\'(?:\\.|[^\'\\])*\'|/\*.*?\*/|[^ ()\[\]{}"\']+|.')
_STRING_UNIT = re.compile(r"\\[0-7]{1,3}|\\x[0-9a-fA-F]+|\\.|.")
_BEFORE = frozenset(("+", "-", "*", "/", "%", "&&", "||", "?", ":", "&", "|", "^", "<<", ">>"))


def wrapped(code: str) -> str:
    return "\n".join(part for line in code.split("\n") for part in _parts(line))


def _parts(line: str) -> Iterator[str]:
    text = line.lstrip()
    indent = line[: len(line) - len(text)]
    if len(line) <= WIDTH or text.startswith("#") or text.endswith("\\"):
        yield line
    elif text.startswith(("/*", "* ")) and "*/" not in text[:-2]:
        body, closing = text.removesuffix(" */"), " */" * text.endswith(" */")
        continued = f"{indent[: len(indent) // 4 * 4]} * "
        *lines, last = textwrap.wrap(
            body,
            WIDTH - 3,
            initial_indent=indent,
            subsequent_indent=continued,
            break_on_hyphens=False,
        )
        yield from (*lines, last + closing)
    else:
        yield from _statement(indent, [t for token in _TOKEN.findall(text) for t in _cut(token)])


def _cut(token: str) -> list[str]:
    """A long string literal as adjacent short ones, with spaces between them."""
    if token[0] != '"' or len(token) <= _STRING_PIECE + 12:
        return [token]
    pieces = [""]
    for unit in _STRING_UNIT.findall(token[1:-1]):
        full = len(pieces[-1]) >= _STRING_PIECE - 12 * pieces[-1].endswith(" ")
        pieces += [""] * full
        pieces[-1] += unit
    return [part for piece in pieces for part in (" ", f'"{piece}"')][1:]


def _statement(indent: str, tokens: list[str]) -> Iterator[str]:
    """Each line ends at the least deeply nested space that leaves it well filled."""
    depths, depth = [], 0
    for token in tokens:
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        depths.append(depth)
    start, lead = 0, indent
    while True:
        column, end = len(lead), start
        choices: list[tuple[bool, int, bool, int]] = []
        while end < len(tokens) and (column <= WIDTH or not choices):
            if tokens[end] == " " and start < end < len(tokens) - 2:
                natural = tokens[end - 1][-1] in ",;=" or tokens[end + 1] in _BEFORE
                rank = -depths[end] - 2 * (not natural) - 2 * (column < WIDTH // 2)
                choices.append((column <= WIDTH, rank, natural, end))
            column, end = column + len(tokens[end]), end + 1
        if not choices or (end == len(tokens) and column <= WIDTH):
            yield lead + "".join(tokens[start:])
            return
        end = max(choices)[-1]
        yield lead + "".join(tokens[start:end])
        start, lead = end + 1, indent + _CONTINUED
