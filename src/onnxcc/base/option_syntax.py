"""Parsers for the values of model options, which follow OpenVINO Model Optimizer's syntax."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from onnxcc.base.errors import UsageError, nearest, quote
from onnxcc.base.limits import MAX_RANK

_TYPES = {
    "boolean": "bool",
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_INPUT = re.compile(
    r"(?P<name>.*?)(?:\{(?P<early_type>[^{}]*)\})?(?P<shape>\[[^\[\]]*\])?"
    r"(?:\{(?P<type>[^{}]*)\})?\s*(?:->(?P<value>.*))?",
    re.DOTALL,
)


class Bound(NamedTuple):
    """The sizes that an axis may take. A highest size of None is no limit."""

    lowest: int
    highest: int | None


Size = int | Bound | None
"""An axis that is fixed, bounded or free."""


class InputSpec(NamedTuple):
    """One entry of --input. An empty name stands for the input at the entry's position."""

    text: str
    name: str
    shape: tuple[Size, ...] | None = None
    dtype: str | None = None
    value: tuple[int | float, ...] | None = None


class ChannelValues(NamedTuple):
    """One entry of --mean_values or --scale_values."""

    name: str
    values: tuple[float, ...]


class LayoutSpec(NamedTuple):
    """A tensor's layout in the model and for the caller: a letter an axis, "*" for "..."."""

    name: str
    source: str | None
    target: str | None


def syntax_error(flag: str, text: object, remedy: str) -> UsageError:
    """The error for a part of an option's value that cannot be read."""
    return UsageError(f"{flag}: cannot read {quote(text)}. {remedy}")


def as_text(value: object) -> object:
    """The text for an option that Python gives as a list, or as a dict by tensor name."""
    if isinstance(value, Mapping):
        return ",".join(
            f"{name}({entry})" if isinstance(entry, str) else f"{name}{as_text(entry)}"
            for name, entry in value.items()
        )
    if not isinstance(value, list | tuple):
        return value
    if value and all(isinstance(entry, str | list | tuple) for entry in value):
        return ",".join(str(as_text(entry)) for entry in value)
    return f"[{','.join('?' if item is None else str(item) for item in value)}]"


def split_entries(flag: str, text: str) -> list[str]:
    """Split at the commas that are outside all brackets."""
    entries, depth, start = [], 0, 0
    for position, character in enumerate(text):
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            entries.append(text[start:position].strip())
            start = position + 1
    entries.append(text[start:].strip())
    if depth:
        raise syntax_error(flag, text, "Its brackets do not match.")
    if "" in entries:
        raise syntax_error(flag, text, "An entry is empty.")
    return entries


def _items(text: str) -> list[str]:
    """The items of a list, which commas or spaces divide, without its brackets."""
    inner = (text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text).strip()
    return re.split(r"\s*,\s*|\s+", inner) if inner else []


def parse_size(flag: str, text: str) -> Size:
    """Read 224, ? or -1, or a range such as 32..1280, 32.. or ..1280."""
    if text in ("?", "-1", ".."):
        return None
    if re.fullmatch(r"[0-9]{1,18}", text):
        return int(text)
    if match := re.fullmatch(r"([0-9]{0,18})\.\.([0-9]{0,18})", text):
        lowest, highest = int(match[1] or 0), int(match[2]) if match[2] else None
        if highest is not None and highest < lowest:
            raise syntax_error(flag, text, "Write the lowest size first.")
        return lowest if lowest == highest else Bound(lowest, highest)
    raise syntax_error(flag, text, "A size is a whole number, ? or a range such as 32..1280.")


def _parse_shape(flag: str, text: str) -> tuple[Size, ...]:
    shape = tuple(parse_size(flag, item) for item in _items(text))
    if len(shape) > MAX_RANK:
        raise syntax_error(flag, text, f"A shape has at most {MAX_RANK} axes.")
    return shape


def parse_shapes(text: str) -> list[tuple[Size, ...]]:
    """Read --input_shape."""
    entries = split_entries("--input_shape", text)
    if any(entry[0] not in "[(" for entry in entries):
        raise syntax_error("--input_shape", text, "Write shapes as [1,3,640,640],[1,2].")
    return [_parse_shape("--input_shape", entry) for entry in entries]


def _parse_type(text: str) -> str:
    name = _TYPES.get(text.strip().lower(), text.strip().lower())
    if name not in _TYPES.values():
        remedy = "A type is f16, bf16, f32, f64, i8 to i64, u8 to u64 or boolean."
        raise syntax_error("--input", text, remedy + nearest(name, _TYPES))
    return name


def _parse_number(flag: str, text: str) -> int | float:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return int(text) if re.fullmatch(r"[-+]?[0-9]{1,20}", text) else float(text)
    except ValueError:
        raise syntax_error(flag, text, "A value is a number, true or false.") from None


def parse_inputs(flag: str, text: str) -> list[InputSpec]:
    """Read entries of the form name[shape]{type}->value, of which every part is optional."""
    specs = []
    for entry in split_entries(flag, text):
        match = _INPUT.fullmatch(entry)
        assert match  # The name alone matches any text.
        dtype, value = match["type"] or match["early_type"], match["value"]
        spec = InputSpec(
            entry,
            match["name"].strip(),
            _parse_shape(flag, match["shape"]) if match["shape"] else None,
            _parse_type(dtype) if dtype else None,
        )
        if value is not None:
            if not value.strip():
                raise syntax_error(flag, entry, "Write a value after the arrow.")
            numbers = tuple(_parse_number(flag, item) for item in _items(value.strip()))
            spec = spec._replace(value=numbers)
        specs.append(spec)
    return specs


def parse_channel_values(flag: str, text: str) -> list[ChannelValues]:
    """Read [R,G,B] or name[R,G,B],... with square or round brackets."""
    entries = []
    for entry in split_entries(flag, text):
        match = re.fullmatch(r"(.*?)(\[[^\[\]]+\]|\([^()]+\))", entry, re.DOTALL)
        values = tuple(float(_parse_number(flag, x)) for x in _items(match[2])) if match else ()
        if not match or not values or not all(map(math.isfinite, values)):
            raise syntax_error(flag, text, "Write finite numbers as [R,G,B] or name[R,G,B],...")
        entries.append(ChannelValues(match[1].strip(), values))
    return entries


def _parse_layout(flag: str, text: str) -> str:
    if "*" in text:
        raise syntax_error(flag, text, "A layout can reorder axes, but not merge them.")
    letters = re.sub(r"[\[\],\s]", "", text).lower().replace("...", "*")
    named = letters.replace("?", "")
    if not re.fullmatch(r"[a-z?*]+", letters) or len(set(named)) != len(named):
        raise syntax_error(flag, text, "A layout has its own letter for each axis, as in nchw.")
    return letters


def parse_layouts(flag: str, text: str) -> list[LayoutSpec]:
    """Read name(source->target),... where the name and the target are optional."""
    specs = []
    for entry in split_entries(flag, text):
        match = re.fullmatch(r"(.*)\(([^()]*)\)", entry, re.DOTALL)
        name, layouts = (match[1].strip(), match[2]) if match else ("", entry)
        source, arrow, target = layouts.partition("->")
        if arrow and flag != "--layout":
            raise syntax_error(flag, entry, "Only --layout takes an arrow.")
        first, second = _parse_layout(flag, source), _parse_layout(flag, target) if arrow else None
        if flag == "--target_layout":
            specs.append(LayoutSpec(name, None, first))
        else:
            specs.append(LayoutSpec(name, first, second))
    return specs
